"""The options of every command, by its name."""

from headrace.options.common import Common, Out
from headrace.options.converting import ExportOptions, MergeOptions, QuantizeOptions
from headrace.options.declaring import COMMANDS, File, Options, option
from headrace.options.inference import (
    BatchOptions,
    BenchOptions,
    ChatOptions,
    EvalOptions,
    GenerateOptions,
)
from headrace.options.planning import PlanOptions
from headrace.options.serving import RouteOptions, ServeOptions
from headrace.options.training import DataOptions, GraphOptions, Tensorboard, TrainOptions
from headrace.options.values import as_path

__all__ = ["COMMANDS", "DoctorOptions", "ReportOptions"]


class FolderArgument(Options, kw_only=False):
    run: File = option(None, as_path, "RUN", "a run, finished or not")


class ReportOptions(Tensorboard, Out, Common, FolderArgument, command="report"):
    pass


class DoctorOptions(Common, command="doctor"):
    pass


COMMANDS |= {
    each.command: each
    for each in (
        TrainOptions,
        DataOptions,
        EvalOptions,
        ServeOptions,
        ChatOptions,
        BenchOptions,
        GenerateOptions,
        BatchOptions,
        PlanOptions,
        ExportOptions,
        MergeOptions,
        QuantizeOptions,
        ReportOptions,
        GraphOptions,
        RouteOptions,
        DoctorOptions,
    )
}
