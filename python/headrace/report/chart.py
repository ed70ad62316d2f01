"""The geometry of a chart. Places are percentages of the plot, so the page can stretch it."""

import math
from collections.abc import Sequence
from itertools import groupby
from statistics import median

from headrace.report.history import Point

Series = Sequence[Point | None]

# Past this many times the median, a spike would flatten the rest of a linear chart.
_SPIKE = 20


def _round_stride(span: float) -> float:
    """Cuts `span` into at most six parts."""
    power = 10.0 ** math.floor(math.log10(span / 6))
    return next(power * factor for factor in (1, 2, 5, 10) if span <= 6 * power * factor)


def _short(value: float) -> str:
    if value and not 1e-2 <= abs(value) < 1e7:
        digits, exponent = f"{value:.3e}".split("e")
        return f"{float(digits):g}e{int(exponent)}"
    unit, size = ("M", 1e6) if value >= 1e6 else ("k", 1e3) if value >= 1e3 else ("", 1)
    return f"{value / size:,.5g}{unit}"


class Chart:
    """`scale` is "bytes", "share", "zero" for an axis that includes 0, or "fit".

    In place of a number of `steps` it takes names, and puts them at 0.5, 1.5 and so on.
    """

    def __init__(
        self, steps: int | list[str], lines: list[Series], levels: list[float], scale: str
    ) -> None:
        self._steps = len(steps) if isinstance(steps, list) else max(steps, 1)
        stride = max(round(_round_stride(self._steps)), 1)
        self.x_ticks = [(self.x(step), _short(step)) for step in range(0, self._steps + 1, stride)]
        if isinstance(steps, list):
            self.x_ticks = [(self.x(at + 0.5), name) for at, name in enumerate(steps)]
        points = [point for line in lines for point in line if point]
        values = [value for point in points for value in (point.low, point.high)] + levels or [0]
        low, high = (0, 1) if scale == "share" else (min(values), max(values))
        self.is_log = scale == "fit" and low >= 0 and high > _SPIKE * median(values) > 0
        unit, suffix = (0.01, "%") if scale == "share" else (1.0, "")
        if self.is_log:
            low, high = math.log10(min(filter(None, values))), math.log10(high)
        elif scale != "fit" or high - low <= 1e-3 * abs(high):
            low, high = min(low, 0), max(high, 0) if low or high else 1
        if scale == "bytes":
            power = min(int(math.log(max(high, 1), 1024)), 4)
            unit, suffix = 1024**power, " " + ("B", "KiB", "MiB", "GiB", "TiB")[power]
        gap = _round_stride((high - low) / unit) * unit
        gap = max(gap, 1) if self.is_log else gap
        ticks = [gap * i for i in range(math.floor(low / gap), math.ceil(high / gap - 1e-9) + 1)]
        self._low, self._high = ticks[0], ticks[-1]
        ticks = [10**tick for tick in ticks] if self.is_log else ticks
        self.y_ticks = [(self.y(tick), _short(tick / unit) + suffix) for tick in ticks]

    def x(self, step: float) -> float:
        return round(100 * step / self._steps, 2)

    def y(self, value: float) -> float:
        if self.is_log:
            value = math.log10(value) if value > 0 else self._low
        return round(100 * (self._high - value) / (self._high - self._low), 2)

    def line(self, series: Series) -> str:
        """The closing `h0` makes a dot of a point that stands alone."""
        return "".join(f"M{self._trace(piece, 'mean')}h0" for piece in _unbroken(series))

    def band(self, series: Series) -> str:
        pieces = _unbroken(series)
        return "".join(f"M{self._trace(p, 'high')} {self._trace(p[::-1], 'low')}z" for p in pieces)

    def _trace(self, points: list[Point], field: str) -> str:
        return " ".join(f"{self.x(p.step):g},{self.y(getattr(p, field)):g}" for p in points)


def _unbroken(series: Series) -> list[list[Point]]:
    return [list(filter(None, piece)) for is_line, piece in groupby(series, bool) if is_line]
