"""The options of `train`, `data` and `graph train`."""

from typing import ClassVar

from headrace.errors import InputError
from headrace.options.common import (
    COUNT,
    Adapted,
    ChatRows,
    Common,
    Computing,
    DataArgument,
    Files,
    Out,
    Seed,
    Show,
    Trace,
)
from headrace.options.declaring import File, Listed, Option, Options, choice, option, switch
from headrace.options.values import as_fanouts, as_number, as_path, as_word, as_words


class Tensorboard(Options):
    tensorboard: Option[bool] = switch("log to RUN/tensorboard")


class Run(Common, Tensorboard, Trace, Seed, Out):
    """What every kind of training has."""

    steps: Option[int | None] = option(None, COUNT, "N", "stop after this many steps")
    epochs: Option[float | None] = option(
        None,
        as_number(float, 1e-6, 10**6),
        "E",
        "stop after this many passes over the data (default: 1, unless --steps is given)",
    )
    no_shuffle: Option[bool] = switch("take examples in file order")
    lr: Option[float | None] = option(
        None,
        as_number(float, 0, 10),
        "RATE",
        "peak learning rate (default: 2e-5, or 1e-6 for DPO and KTO; tenfold for an adapter)",
    )
    schedule: Option[str] = choice(["linear", "cosine", "constant"], "the rate after warm-up")
    warmup: Option[int] = option(0, as_number(int, 0), "N", "steps over which the rate rises")
    weight_decay: Option[float] = option(
        0.0, as_number(float, 0, 100), "RATE", "spares norms and biases"
    )
    clip: Option[float] = option(
        1.0, as_number(float, 0), "NORM", "largest gradient norm, or 0 for any"
    )
    eval_every: Option[int | None] = option(None, COUNT, "N", "also evaluate every N steps")
    save_every: Option[int | None] = option(
        None,
        as_number(int, 0),
        "N",
        "steps between checkpoints, or 0 for none (default: from the time that a save takes)",
    )
    keep_checkpoints: Option[int | None] = option(
        None, as_number(int, 1, 10**4), "N", "how many of them to keep (default: as before, or 2)"
    )
    retries: Option[int] = option(
        0, as_number(int, 0, 10**4), "N", "restarts after a crash or a disk error"
    )
    metrics_port: Option[int | None] = option(
        None, as_number(int, 0, 65535), "PORT", "serve Prometheus metrics here"
    )
    metrics_host: Option[str] = option("127.0.0.1", as_word, "HOST", "and on this address")

    def check(self) -> None:
        self.only_with(self.metrics_port is not None, "--metrics-port", "metrics_host")


class Examples(ChatRows, Adapted):
    """For rows that become what is trained."""

    split_turns: Option[bool] = switch("make an example of each assistant turn")
    objective: Option[str] = choice(
        ["sft", "dpo", "kto"], "learn answers, preferences in pairs, or answers marked good and bad"
    )
    language: Option[str | None] = option(
        None, as_word, "CODE", "for Whisper, what is spoken in rows that do not say, such as en"
    )

    def check(self) -> None:
        self.only_with(self.objective == "sft", "--objective sft", "split_turns", is_shared=True)


def _as_parts(value: object) -> list[str]:
    words = as_words(value)
    parts = [word.removesuffix(":full").removesuffix(":lora") for word in words]
    if len(parts) != len({"projector", "encoder", "llm"}.intersection(parts)):
        raise InputError(
            "expected projector, encoder or llm, each once, and with :full or :lora if need be, "
            f"got {','.join(words)!r}"
        )
    return words


class Lora(Options):
    lora: Option[int | None] = option(
        None, as_number(int, 1, 512), "RANK", "train an adapter of this rank, and freeze the model"
    )
    lora_alpha: Option[float | None] = option(
        None, as_number(float, 1e-6, 10**6), "A", "its scale is A / RANK (default: 2 x RANK)"
    )
    lora_dropout: Option[float | None] = option(
        None, as_number(float, 0, 0.99), "P", "of its inputs (default: 0)"
    )
    lora_modules: Listed[str] = option(
        None, as_words, "LIST", "such as q_proj,v_proj (default: every projection of the layers)"
    )
    lora_tokens: Listed[str] = option(
        None,
        as_words,
        "LIST",
        "also train these tokens' rows: their text, ids, `template` or `none` "
        "(default: `template` if the model has yet to learn to end its turns)",
    )


class Ranks(Options):
    sequence_parallel: Option[int] = option(
        1, as_number(int, 1, 4096), "N", "under torchrun, so many ranks share each sequence"
    )
    expert_parallel: Option[bool] = switch("under torchrun, each rank computes its own experts")
    rank_timeout: Option[float] = option(
        60, as_number(float, 2, 86400), "SECONDS", "after which a silent rank ends the run"
    )


class TrainOptions(Ranks, Lora, Run, Examples, DataArgument, Computing, command="train"):
    helps: ClassVar[dict[str, str]] = {"out": "the folder for the run and its trained model"}

    tune: Listed[str] = option(
        None,
        _as_parts,
        "LIST",
        "the parts that learn, of projector, encoder and llm. With an adapter, PART:full trains "
        "one in full and PART:lora adapts it",
    )
    batch_tokens: Option[int | None] = option(
        None,
        as_number(int, 1, 2**26),
        "N",
        "a step takes whole examples up to this many tokens (default: planned, from 4096 up)",
    )
    optimizer: Option[str] = choice(
        ["adamw", "adamw-bf16", "adamw-8bit"], "with 10, 4 or 2 bytes of state a weight"
    )
    activations: Option[str] = choice(
        ["auto", "keep", "spill", "recompute"], "what becomes of them when memory is short"
    )
    beta: Option[float] = option(
        0.1, as_number(float, 1e-6, 100), "B", "how closely DPO and KTO stay to the start"
    )
    desirable_weight: Option[float] = option(
        1.0, as_number(float, 1e-6, 1000), "W", "of the loss of KTO's good answers"
    )
    undesirable_weight: Option[float] = option(
        1.0, as_number(float, 1e-6, 1000), "W", "and of its bad ones"
    )
    eval_data: File = option(
        None, as_path, "FILE", "held-out examples, scored before and after training"
    )
    sample_prompts: File = option(
        None, as_path, "FILE", "answer these at each evaluation, into RUN/samples.jsonl"
    )
    sample_tokens: Option[int] = option(128, COUNT, "N", "the most in such an answer")
    keep_if_better: Option[bool] = switch(
        "train in rounds, and undo each that does not lower the held-out loss"
    )
    round_examples: Option[int] = option(200, COUNT, "N", "the examples of such a round")
    min_gain: Option[float] = option(
        0.0, as_number(float, -100, 100), "LOSS", "by which it must lower it"
    )

    def check(self) -> None:
        self.only_with(self.objective != "sft", "--objective dpo or kto", "beta")
        self.only_with(
            self.objective == "kto", "--objective kto", "desirable_weight undesirable_weight"
        )
        self.only_with(self.keep_if_better, "--keep-if-better", "round_examples min_gain")
        self.only_with(self.eval_data, "--eval-data", "keep_if_better")
        self.only_with(self.sample_prompts, "--sample-prompts", "sample_tokens")
        evaluates = self.eval_data or self.sample_prompts
        self.only_with(evaluates, "--eval-data or --sample-prompts", "eval_every")


class DataOptions(Show, Examples, DataArgument, command="data"):
    pass


class GraphArgument(Options, kw_only=False):
    folder: File = option(
        None,
        as_path,
        "DIR",
        "a folder with edges.csv, labels.csv and, if there are any, features.npy",
    )


class GraphOptions(Run, Files, GraphArgument, command="graph train"):
    helps: ClassVar[dict[str, str]] = {
        "out": "where to write (default: runs/ and the name of DIR)",
        "epochs": "passes over the labels (default: 5, or up to 200 steps by the valid split)",
        "no_shuffle": "take the labelled nodes in their order",
        "lr": "peak learning rate (default: 0.01, or 0.002 by the valid split)",
        "eval_every": "steps between scores of the valid split (default: an epoch, or a tenth)",
    }

    layer: Option[str | None] = choice(
        ["sage", "gat", "rgcn", "rgat", "hgt"],
        "the kind of layer (default: rgcn if edges name relations, else sage)",
        has_default=False,
    )
    layers: Option[int] = option(2, as_number(int, 1, 16), "N", "how many of them")
    hidden: Option[int] = option(64, as_number(int, 1, 2**13), "N", "their width")
    heads: Option[int] = option(1, as_number(int, 1, 256), "N", "of gat, rgat and hgt")
    dropout: Option[float] = option(0.5, as_number(float, 0, 0.99), "P", "before each layer")
    l2: Option[float | None] = option(
        None,
        as_number(float, 0, 100),
        "RATE",
        "on encoder and head (default: 1 / labels, or more by the valid split)",
    )
    fanout: Listed[int] = option(
        None, as_fanouts, "LIST", "neighbours drawn for a node, hop by hop (default: 25,10)"
    )
    batch_nodes: Option[int | None] = option(
        None, as_number(int, 1, 2**24), "N", "labelled nodes of a step (default: 512)"
    )
    full_graph: Option[bool] = switch("each step takes all labels and all neighbours")
    directed: Option[bool] = switch("add no inverse edges")
