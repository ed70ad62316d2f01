"""Pages that need no other file. The words and the layout are in templates/."""

import os
from pathlib import Path
from typing import Any

from jinja2 import Environment, PackageLoader, StrictUndefined

from headrace import __version__
from headrace._engine import format_size
from headrace.errors import InputError
from headrace.files import write_whole
from headrace.report import plan
from headrace.report.chart import Chart
from headrace.report.console import format_duration, printable
from headrace.report.history import Point, is_finite, split_time
from headrace.report.run_record import RunRecord

_MARK = b"<!DOCTYPE html>\n<!-- headrace report -->"


def format_number(value: Any, form: str = "") -> str:
    if not is_finite(value):
        return "n/a"
    return format(value, form or (",.0f" if abs(value) >= 1000 else "#.4g" if value else ".0f"))


def _clip(value: Any, limit: int = 1200) -> str:
    text, half = str(value), limit // 2
    if len(text) <= limit + 40:
        return text
    return f"{text[:half]} [… {len(text) - limit:,} characters …] {text[-half:]}"


def fill(template: str, **values: Any) -> str:
    loader = PackageLoader("headrace.report")
    jinja = Environment(loader=loader, autoescape=True, undefined=StrictUndefined, trim_blocks=True)
    jinja.filters.update(number=format_number, clip=_clip, duration=format_duration)
    jinja.filters.update(size=lambda size: format_size(int(size)))
    jinja.globals.update(Chart=Chart, Point=Point, words=plan, version=__version__, **values)
    # Autoescape disarms markup. This spells out what cannot be seen or encoded.
    return printable(jinja.get_template(template).render())


def render(run: RunRecord) -> str:
    return fill("page.html", run=run, figures=run.figures(), phases=split_time(run.history.totals))


def check_replaceable(path: Path, mark: bytes, kind: str, remedy: str) -> None:
    """Only a file that begins with `mark` may be replaced."""
    if os.path.lexists(path) and not (path.is_file() and _begins_with(path, mark)):
        raise InputError(f"{path}: exists and is not {kind}, so it is kept\n  Choose {remedy}.")
    if not os.access(path.parent, os.W_OK) or not path.parent.is_dir():
        raise InputError(f"{path.parent}: not a folder that can be written\n  Choose {remedy}.")


def write_page(run: RunRecord, path: Path) -> None:
    check_replaceable(path, _MARK, "a report", "an --out")
    write_whole(path, render(run))


def _begins_with(path: Path, mark: bytes) -> bool:
    with path.open("rb") as file:
        return file.read(len(mark)) == mark
