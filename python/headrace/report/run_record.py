"""What a run's folder says about it, whether the run is finished, under way or dead."""

from pathlib import Path
from typing import Any, Literal, TypeVar

from pydantic import BaseModel, ValidationError

from headrace.errors import InputError
from headrace.files import read_object
from headrace.report.history import History, Row, speed_of, split_time


class _File(BaseModel):
    version: Literal[1]


class _Data(_File):
    files: list[str]
    examples: int
    tokens: int
    labels: int
    warnings: list[str] = []
    samples: list[list[tuple[str, bool]]] = []


class _Scores(_File):
    model: str
    adapter: str | None = None
    data: list[str]
    examples: int
    metrics: dict[str, float | None]
    samples: list[dict[str, Any]] = []


class _Manifest(_File):
    recipe: dict[str, Any]
    progress: dict[str, Any]


_Kind = TypeVar("_Kind", bound=_File)


def _read_own(path: Path, key: str) -> Row:
    content = read_object(path)
    if (version := content.get("version", 1)) != 1:
        raise InputError(f"{path}: this release reads version 1, not {version!r}")
    if content and key not in content:
        raise InputError(f"{path}: not written by `headrace train`, as it has no {key!r}")
    return content


class RunRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.plan = _read_own(folder / "plan.json", "busy_seconds")
        self.history = History(folder / "metrics.jsonl")
        if not self.plan and not self.history.last:
            cause = "it has no plan.json and no steps" if folder.is_dir() else "no such folder"
            raise InputError(f"{folder}: not a run: {cause}\n  Name the --out of `headrace train`.")
        self.left_out: list[str] = []
        result = _read_own(folder / "result.json", "summary")
        self.summary, self.recipe = result.get("summary", {}), result.get("recipe", {})
        self.first_score = self.summary.get("eval_loss_before")
        saves = [] if result else sorted(folder.glob("checkpoints/step-*/checkpoint.json"))
        if saves and (manifest := self._read(saves[-1], _Manifest)):
            self.recipe = manifest.recipe
            self.first_score = manifest.progress.get("losses", {}).get("eval_loss_before")
        self.data = self._read(folder / "data.json", _Data)
        # Scores of the same examples are compared with each other, the untuned model's first.
        self.comparisons: dict[tuple[Any, ...], dict[str, _Scores]] = {}
        found = [(p.name, s) for p in folder.glob("eval*.json") if (s := self._read(p, _Scores))]
        for name, scores in sorted(found, key=lambda item: _order(*item)):
            self.comparisons.setdefault((*scores.data, scores.examples), {})[name] = scores

    def _read(self, path: Path, kind: type[_Kind]) -> _Kind | None:
        """The page can do without these files, so a bad one only earns a warning."""
        try:
            return kind.model_validate(read_object(path)) if path.is_file() else None
        except InputError as error:
            self.left_out.append(str(error).removeprefix(f"{self.folder}/"))
        except ValidationError as error:
            fault = error.errors()[0]
            self.left_out.append(f"{path.name}: {fault['loc'][0]}: {fault['msg']}")
        return None

    def figures(self) -> Row:
        """The headline, with None for what the run does not have."""
        history, last, counts = self.history, self.history.last, self.history.counts
        latest = ("loss", "eval_loss", "reward_accuracy", "eval_reward_accuracy")
        peaks = ("peak_ram_bytes", "peak_vram_bytes", "peak_disk_bytes")
        figures = {
            "finished": bool(self.summary),
            "steps": int(last.get("step", 0)),
            "planned_steps": self.plan.get("updates"),
            **{key: last.get(key) for key in latest},
            "eval_loss_before": self.first_score,
            "tokens": history.totals["tokens"],
            "seconds": history.totals["seconds"],
            "tokens_per_second": speed_of(history.totals),
            "planned_tokens_per_second": self.plan.get("tokens_per_second"),
            "wait_share": split_time(history.totals)["wait"][1],
            **{key: history.peak(key) for key in peaks},
            "skipped_steps": counts["skipped"],
            "warnings": counts["warnings"],
            **{key: counts[key] if counts["rounds"] else None for key in ("rounds", "kept_rounds")},
        }
        if counts["rounds"] and not counts["kept_rounds"]:
            figures["eval_loss"] = self.first_score
        # The summary also counts loading and the export, and is what `train` printed.
        for key in ("seconds", "tokens_per_second", "rounds", "kept_rounds"):
            figures[key] = self.summary.get(key, figures[key])
        for key in peaks:
            figures[key] = max(figures[key] or 0, self.summary.get(key, 0)) or None
        return figures


def _order(name: str, scores: _Scores) -> tuple[bool, bool, str]:
    is_tuned = scores.adapter is not None or Path(scores.model).name == "model"
    return "before" not in name, is_tuned or "after" in name, name
