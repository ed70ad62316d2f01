"""What a run's folder says about it, whether the run is finished, under way or dead."""

import json
from pathlib import Path
from typing import Any

from headrace._engine import CHECKPOINT_VERSION
from headrace.errors import InputError
from headrace.files import as_text, open_bytes, parse_object, read_object
from headrace.report.history import History, Row, speed_of, split_time, unit_in

SAMPLES_NAME = "samples.jsonl"


def _read(path: Path, *keys: str) -> Row:
    content = read_object(path)
    latest = CHECKPOINT_VERSION if path.name == "checkpoint.json" else 1
    if (version := content.get("version", 1)) not in range(1, latest + 1):
        raise InputError(f"{path}: this release reads version {latest}, not {version!r}")
    if content and (missing := [key for key in keys if key not in content]):
        raise InputError(f"{path}: not written by headrace, as it has no {missing[0]!r}")
    return content


def read_samples(path: Path) -> list[Row]:
    """Empty if there is no such file. Raises InputError for one that no run wrote."""
    if not path.exists():
        return []
    with as_text(open_bytes(path)) as file:
        lines = [parse_object(text, path) for text in file if text.strip()]
    for line in lines:
        has_keys = isinstance(line.get("step"), int) and {"prompt", "text"} <= line.keys()
        if line.get("version") != 1 or not has_keys:
            raise InputError(f"{path}: not the samples of a run of this release")
    return lines


def _as_shown(value: Any) -> str:
    if isinstance(value, list) and all(isinstance(turn, dict) and "role" in turn for turn in value):
        return "\n".join(f"{turn['role']}: {turn.get('content') or ''}" for turn in value)
    return value if isinstance(value, str) else json.dumps(value, ensure_ascii=False)


def _untuned_first(item: tuple[str, Row]) -> tuple[bool, bool, str]:
    name, scores = item
    is_tuned = scores["adapter"] is not None or Path(scores["model"]).name == "model"
    return "before" not in name, is_tuned or "after" in name, name


class RunRecord:
    def __init__(self, folder: Path) -> None:
        self.folder = folder
        self.is_graph = read_object(folder / "plan.json").get("task") == "graph"
        self.unit = "nodes" if self.is_graph else "tokens"
        self.unit_key = "labelled_nodes" if self.is_graph else "tokens"
        own_keys = ["largest_batch"] if self.is_graph else ["busy_seconds", "advice"]
        self.plan = _read(folder / "plan.json", own_keys[0], "placement", *own_keys[1:])
        self.history = History(folder / "metrics.jsonl")
        if not self.plan and not self.history.last:
            cause = "it has no plan.json and no steps" if folder.is_dir() else "no such folder"
            raise InputError(f"{folder}: not a run: {cause}\n  Name the --out of `headrace train`.")
        self.left_out: list[str] = []
        result = _read(folder / "result.json", "summary")
        self.summary = losses = result.get("summary", {})
        if not result and (saves := sorted(folder.glob("checkpoints/step-*/checkpoint.json"))):
            result = self._read_extra(saves[-1], "progress")
            losses = result.get("progress", {}).get("losses", {})
        self.recipe, self.first_score = result.get("recipe", {}), losses.get("eval_loss_before")
        self.data = self._read_extra(folder / "data.json", "files", "examples", "tokens", "labels")
        self.answers = self._read_answers()
        keys = ("model", "adapter", "data", "examples", "metrics")
        found = {p.name: s for p in folder.glob("eval*.json") if (s := self._read_extra(p, *keys))}
        self.comparisons: dict[tuple[Any, ...], dict[str, Row]] = {}  # By the examples scored.
        for name, scores in sorted(found.items(), key=_untuned_first):
            self.comparisons.setdefault((*scores["data"], scores["examples"]), {})[name] = scores

    def _read_answers(self) -> dict[str, list[Row]]:
        """By prompt. Each has `last_step`, and stands for the steps that gave the same answer."""
        answers: dict[str, list[Row]] = {}
        try:
            lines = read_samples(self.folder / SAMPLES_NAME)
        except InputError as error:
            self.left_out.append(str(error).removeprefix(f"{self.folder}/"))
            lines = []
        for line in lines:
            own = answers.setdefault(_as_shown(line["prompt"]), [])
            parts = (line.get(key) for key in ("reasoning", "text", "tool_calls", "error"))
            text = "\n\n".join(map(_as_shown, filter(None, parts)))
            if not own or own[-1]["text"] != text:
                own.append({"step": line["step"], "text": text})
            own[-1]["last_step"] = line["step"]
        return answers

    def _read_extra(self, path: Path, *keys: str) -> Row:
        """The page can do without these files, so a bad one only earns a warning."""
        try:
            return _read(path, *keys)
        except InputError as error:
            self.left_out.append(str(error).removeprefix(f"{self.folder}/"))
            return {}

    def figures(self) -> Row:
        """The headline, with None for what the run does not have."""
        history, last, counts = self.history, self.history.last, self.history.counts
        speed = f"{self.unit_key}_per_second"
        figures = {
            "finished": bool(self.summary),
            "steps": last.get("step", 0),
            "planned_steps": self.plan.get("updates"),
            **{key: last.get(key) for key in ("loss", "reward_accuracy", "eval_reward_accuracy")},
            "eval_loss": last.get("eval_loss", self.first_score if counts["rounds"] else None),
            "eval_loss_before": self.first_score,
            **{key: value for key, value in self.summary.items() if key.endswith("_accuracy")},
            self.unit_key: history.totals["items"],
            "seconds": history.totals["seconds"],
            speed: self.summary.get(
                f"{unit_in(self.summary)}_per_second", speed_of(history.totals)
            ),
            f"planned_{speed}": self.plan.get(speed),
            "wait_share": split_time(history.totals)["wait"][1],
            **{key: counts[key] for key in ("skipped_steps", "warnings", "rounds", "kept_rounds")},
        }
        # The summary also counts loading and the export, and is what `train` printed.
        for key in ("seconds", "rounds", "kept_rounds"):
            figures[key] = self.summary.get(key, figures[key])
        for key in ("peak_ram_bytes", "peak_vram_bytes", "peak_disk_bytes"):
            figures[key] = max(history.peak(key) or 0, self.summary.get(key, 0)) or None
        return figures
