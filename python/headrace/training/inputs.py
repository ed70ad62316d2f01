"""What a run takes from the clock and the Hub. Its recipe records that, and a resume reuses it."""

from contextlib import suppress
from dataclasses import dataclass
from datetime import datetime, timedelta
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.files import read_object
from headrace.options.training import TrainOptions
from headrace.report.console import printable

# As the templates of Llama 3, gpt-oss and Mistral, SmolLM3, and Granite write a day.
_DAY_FORMS = ("%d %b %Y", "%Y-%m-%d", "%d %B %Y", "%B %d, %Y")
_SHAPING = """revision system chat_template columns max_length split_turns encoding language
    max_image_pixels split_images"""


@dataclass
class RunInputs:
    now: datetime  # For chat templates.
    commits: dict[str, str]
    earlier_recipe: dict[str, Any]  # Empty for a new run.

    def record(self, options: TrainOptions) -> dict[str, Any]:
        given = {name.replace("_", "-"): getattr(options, name) for name in _SHAPING.split()}
        flags = {name: printable(str(value)) for name, value in given.items() if value}
        return {"date": self.now.isoformat(), "commits": self.commits, "options": flags}


def inputs_of(run: Path, now: datetime) -> RunInputs:
    """Those that the run in this folder began with, if there is one to go on with."""
    finished = [run / "result.json"] if (run / "model").exists() else []
    for path in finished + sorted(run.glob("checkpoints/step-*/checkpoint.json"), reverse=True):
        # The engine reports what is damaged, and goes on from the one before.
        with suppress(InputError, KeyError, TypeError, ValueError):
            recipe = read_object(path)["recipe"]
            if "inputs" not in recipe:
                return RunInputs(_day_of_samples(run / "data.json", now), {}, dict(recipe))
            stored = recipe["inputs"]
            return RunInputs(
                datetime.fromisoformat(stored["date"]), dict(stored["commits"]), recipe
            )
    return RunInputs(now, {}, {})


def _day_of_samples(account: Path, now: datetime) -> datetime:
    """For a recipe without a date: the day in the samples, which a copy or another zone keeps.

    If they show none, it is the time at which they were written.
    """
    with suppress(OSError, InputError):
        now = datetime.fromtimestamp(account.stat().st_mtime)
        samples = str(read_object(account).get("samples"))
        for day in (now - timedelta(days) for days in (0, -1, *range(1, 3653))):
            if any(day.strftime(form) in samples for form in _DAY_FORMS):
                return day
    return now
