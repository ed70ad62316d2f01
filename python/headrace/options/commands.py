"""The options of every command, by its name."""

from headrace.options.common import Common, Out
from headrace.options.converting import (
    ComposeOptions,
    ExportOptions,
    MergeOptions,
    QuantizeOptions,
)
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
from headrace.options.speech import TranscribeOptions
from headrace.options.training import DataOptions, GraphOptions, Tensorboard, TrainOptions
from headrace.options.values import as_path

__all__ = ["COMMANDS", "USES", "DoctorOptions", "ReportOptions"]


class FolderArgument(Options, kw_only=False):
    run: File = option(None, as_path, "RUN", "a run, finished or not")


class ReportOptions(Tensorboard, Out, Common, FolderArgument, command="report"):
    pass


class DoctorOptions(Common, command="doctor"):
    pass


# What follows each command's name, and what it does.
USES: dict[type[Options], tuple[str, str]] = {
    TrainOptions: ("MODEL DATA... --out RUN", "fine-tune a model or an adapter, or resume"),
    DataOptions: ("MODEL DATA...", "show which tokens of a data file are trained"),
    EvalOptions: ("MODEL DATA...", "score a model on held-out data"),
    ServeOptions: ("MODEL", "serve a model over the OpenAI API"),
    ChatOptions: ("MODEL", "talk to a model"),
    BenchOptions: ("MODEL", "measure latency, throughput, memory and energy"),
    GenerateOptions: ("MODEL PROMPT", "print a model's answer to one prompt"),
    BatchOptions: ("MODEL DATA --out OUT.jsonl", "answer a file of prompts, or resume"),
    TranscribeOptions: ("MODEL AUDIO...", "write down what is said, with Whisper"),
    PlanOptions: ("MODEL [DATA...]", "predict a run, a server, or a cluster of servers"),
    ExportOptions: (
        "RUN|MODEL [--gguf] --out PATH",
        "turn a checkpoint into a model folder, or a model into GGUF",
    ),
    MergeOptions: ("MODEL ADAPTER --out DIR", "write a model with its adapter merged in"),
    QuantizeOptions: ("MODEL --weights fp6 --out DIR", "write a model in int8, FP6 or int4"),
    ComposeOptions: (
        "--llm MODEL --audio-encoder MODEL --out DIR",
        "join encoders of speech or images to a language model",
    ),
    ReportOptions: ("RUN", "write a run's charts and figures as one HTML page"),
    GraphOptions: ("DIR", "classify the nodes of a graph, or resume"),
    RouteOptions: ("--worker URL...", "put many servers behind one OpenAI endpoint"),
    DoctorOptions: ("", "probe this machine, and say what holds it back"),
}
COMMANDS |= {each.command: each for each in USES}
