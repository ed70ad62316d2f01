"""Energy from RAPL and NVML, and a card's memory. They cover whole chips, and not one process."""

import ctypes
import threading
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

POWERCAP = Path("/sys/class/powercap")
_SAMPLE_SECONDS = 0.1

# The joules since it was last called. Raises OSError or ValueError.
Gauge = Callable[[], float]


def counter_gauge(read: Callable[[], int], unit_joules: float, wraps_at: int = 0) -> Gauge:
    last = read()

    def gauge() -> float:
        nonlocal last
        before, last = last, read()
        if last < before and not wraps_at:
            raise ValueError("its counter went back")
        return (last - before + wraps_at * (last < before)) * unit_joules

    return gauge


def power_gauge(read_watts: Callable[[], float]) -> Gauge:
    last = (read_watts(), time.monotonic())

    def gauge() -> float:
        nonlocal last
        before, last = last, (read_watts(), time.monotonic())
        return (before[0] + last[0]) / 2 * (last[1] - before[1])

    return gauge


def _zone_gauge(zone: Path) -> Gauge:
    most = int((zone / "max_energy_range_uj").read_text())
    return counter_gauge(lambda: int((zone / "energy_uj").read_text()), 1e-6, most)


def rapl_gauges() -> list[tuple[str, Gauge]]:
    """All or none, as one socket of two would look thrifty. AMD's zones have Intel's name too.

    A package holds its `core` and `uncore`, `psys` holds all, and intel-rapl-mmio repeats it.
    """
    kinds, gauges = {"package": "cpu", "dram": "dram"}, []
    for zone in sorted(POWERCAP.glob("intel-rapl:*")):
        if kind := kinds.get((zone / "name").read_text().strip().partition("-")[0]):
            gauges.append((kind, _zone_gauge(zone)))
    if not gauges:
        raise OSError(f"{POWERCAP} has no RAPL counters")
    return gauges


def _call(library: ctypes.CDLL, name: str, *arguments: Any) -> None:
    if not hasattr(library, name):
        raise OSError(f"the driver has no {name}")
    if status := getattr(library, name)(*arguments):
        raise OSError(f"{name} failed with status {status}")


class Card:
    """NVML numbers cards its own way, so CUDA says where on the bus its `index` is."""

    def __init__(self, index: int) -> None:
        cuda, self._nvml = ctypes.CDLL("libcuda.so.1"), ctypes.CDLL("libnvidia-ml.so.1")
        device, bus, self._handle = (
            ctypes.c_int(),
            ctypes.create_string_buffer(32),
            ctypes.c_void_p(),
        )
        _call(cuda, "cuInit", 0)
        _call(cuda, "cuDeviceGet", ctypes.byref(device), index)
        _call(cuda, "cuDeviceGetPCIBusId", bus, len(bus), device)
        _call(self._nvml, "nvmlInit_v2")
        _call(self._nvml, "nvmlDeviceGetHandleByPciBusId_v2", bus, ctypes.byref(self._handle))

    def _read(self, name: str, fields: Any) -> int:
        """The last of the fields."""
        values = fields()
        _call(self._nvml, f"nvmlDeviceGet{name}", self._handle, values)
        return int(values[-1])

    def used_bytes(self) -> int:
        return self._read("MemoryInfo", ctypes.c_ulonglong * 3)  # Total, free and used.

    def gauge(self) -> Gauge:
        """Cards before Volta have no counter. Both count in thousandths."""
        wide, narrow = ctypes.c_ulonglong * 1, ctypes.c_uint * 1
        try:
            return counter_gauge(lambda: self._read("TotalEnergyConsumption", wide), 1e-3)
        except OSError:
            return power_gauge(lambda: self._read("PowerUsage", narrow) / 1e3)


class Meters:
    """`notes` says what cannot be measured, and why."""

    def __init__(self, card_index: int | None) -> None:
        self.notes: list[str] = []
        self._gauges: list[tuple[str, Gauge]] = []
        self._card: Card | None = None
        with self._noting("the processor's energy is not measured"):
            self._gauges += rapl_gauges()
        if card_index is not None:
            with self._noting("the card's energy is not measured"):
                self._card = Card(card_index)
                self._gauges.append(("gpu", self._card.gauge()))

    @contextmanager
    def _noting(self, loss: str) -> Iterator[None]:
        try:
            yield
        except (OSError, ValueError) as error:
            hint = ". Most kernels let only root read it" * isinstance(error, PermissionError)
            if (note := f"{loss}: {error}{hint}") not in self.notes:
                self.notes.append(note)

    def _sample(self, reading: dict[str, Any]) -> None:
        with self._noting("the card's memory is not measured"):
            if self._card:
                used = self._card.used_bytes()
                reading["peak_vram_bytes"] = max(used, reading["peak_vram_bytes"] or 0)
        joules, reading["joules"] = reading["joules"], None  # A part must not pass for the whole.
        with self._noting("the energy of a point is left out"):
            for kind, gauge in self._gauges if joules is not None else ():
                joules[kind] = joules.get(kind, 0) + gauge()
            reading["joules"] = joules

    @contextmanager
    def measuring(self) -> Iterator[dict[str, Any]]:
        """After the block, the reading has `joules` by source and `peak_vram_bytes`, or None."""
        reading: dict[str, Any] = {"joules": {}, "peak_vram_bytes": None}
        done = threading.Event()

        def watch() -> None:
            while not done.wait(_SAMPLE_SECONDS):
                self._sample(reading)

        self._sample(reading)
        reading["joules"] = None if reading["joules"] is None else {}  # That was before the block.
        watcher = threading.Thread(target=watch)  # A slow driver must not delay a token's time.
        watcher.start()
        try:
            yield reading
        finally:
            done.set()
            watcher.join()
        self._sample(reading)
        with self._noting("the energy of a point is left out"):
            joules, reading["joules"] = reading["joules"] or {}, None
            if still := [kind for kind in joules if not joules[kind] and kind != "dram"]:
                raise ValueError(f"the {still[0]}'s counter stood still")
            reading["joules"] = joules or None
