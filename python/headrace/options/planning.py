"""The options of `plan`: those of the command that it predicts, and a few of its own."""

from collections.abc import Mapping
from typing import Any, ClassVar

from headrace.options.common import DataArgument, Files
from headrace.options.declaring import File, Option, Options, choice, option, switch
from headrace.options.serving import Routing, ServeOptions
from headrace.options.training import TrainOptions
from headrace.options.values import as_number, as_path


class Planning(Options):
    task: Option[str] = choice(["train", "serve", "cluster"], "what to plan for")
    hardware: File = option(
        None, as_path, "FILE", "plan for another machine: a file, rtx4090, h100 or gh200"
    )


class TrainingPlan(TrainOptions, Planning, command="plan --task train"):
    ranks: Option[int | None] = option(
        None, as_number(int, 1, 4096), "N", "plan for so many under torchrun"
    )
    sweep: Option[bool] = switch("show speed against --ram")


class ServingPlan(ServeOptions, Planning, command="plan --task serve"):
    pass


class ClusterPlan(Routing, ServingPlan, Files, DataArgument, command="plan --task cluster"):
    workers: Option[int] = option(1, as_number(int, 1, 1024), "N", "of a simulated cluster")
    prefill_workers: Option[int] = option(
        0, as_number(int, 0, 1024), "N", "of those, with --role prefill"
    )
    rate: Option[float] = option(
        1.0, as_number(float, 1e-6, 1e6), "X", "replay at X times the trace's pace"
    )
    block_tokens: Option[int] = option(
        512, as_number(int, 1, 2**20), "N", "that one of its hash_ids stands for"
    )


class PlanOptions(ClusterPlan, TrainingPlan, command="plan"):
    helps: ClassVar[dict[str, str]] = {
        "model": "a Hugging Face folder or Hub id, or a config.json",
        "data": "what `train` would read. For a cluster, a trace of requests",
    }

    @classmethod
    def _variant(cls, values: Mapping[str, Any]) -> type[Options]:
        tasks = {"train": TrainingPlan, "serve": ServingPlan, "cluster": ClusterPlan}
        return tasks[values.get("task", "train")]
