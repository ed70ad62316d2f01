"""Shows a graph's run on standard error."""

from typing import Any

from headrace._engine import format_size
from headrace.report.plan import graph_lines
from headrace.report.training import TrainingReport


class GraphReport(TrainingReport):
    unit, unit_key = "nodes", "labelled_nodes"

    def _on_graph(self, event: dict[str, Any]) -> None:
        kinds = [kind for kind in ("nodes", "edges", "relations", "features") if event[kind]]
        self.line("graph", ", ".join(f"{event[kind]:,} {kind}" for kind in kinds))
        splits = (f"{event[f'{name}_nodes']:,} {name}" for name in ("train", "valid", "test"))
        self.line("labels", f"{event['classes']:,} classes; nodes: {', '.join(splits)}")

    def _plan_lines(self, event: dict[str, Any]) -> list[tuple[str, str]]:
        return graph_lines(event["plan"], event["scratch"])

    def _on_tuned(self, event: dict[str, Any]) -> None:
        self._steps = event["steps"]
        settings = f"--l2 {event['l2']:.3g} and --lr {event['lr']:.3g}"
        self.line("tuned", f"the valid loss is lowest after step {self._steps}, with {settings}")

    def _on_save(self, event: dict[str, Any]) -> None:
        self.line("checkpoint", f"step {event['step']:,}: {format_size(event['bytes'])}")

    def _results(self, summary: dict[str, Any]) -> list[tuple[str, str]]:
        scores = (
            f"{summary[key]:.1%} {name}"
            for name in ("train", "valid", "test")
            if (key := f"{name}_accuracy") in summary
        )
        saved = [("saved", summary[key]) for key in ("predictions", "embeddings")]
        return [("accuracy", ", ".join(scores)), *saved]
