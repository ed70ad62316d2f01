"""The options in the engine's forms."""

import importlib

from headrace import _engine
from headrace.cluster.pool_address import pool_address
from headrace.errors import InputError
from headrace.options.common import Common, Computing, Trace
from headrace.options.inference import Engine
from headrace.options.serving import ServeOptions
from headrace.options.training import GraphOptions, Run, TrainOptions
from headrace.training.ranks.launch import Place


def _fill(options: Common, machine: _engine.MachineOptions) -> None:
    if options.device.startswith("npu"):
        # That backend is a Python package, which torch loads as it is imported.
        importlib.import_module("torch")
    machine.device = options.device
    machine.threads = options.threads
    machine.ram_bytes = options.ram
    machine.vram_bytes = options.vram
    machine.disk_bytes = options.disk_size
    machine.disk = options.disk
    if isinstance(options, Trace):
        machine.trace = options.trace
    if isinstance(options, Computing) and options.weights:
        machine.weights = getattr(_engine.WeightFormat, options.weights)


def doctor_options(options: Common) -> _engine.RunOptions:
    run = _engine.RunOptions()
    _fill(options, run)
    return run


def serving_options(
    options: Engine, shape: _engine.ModelShape, server: ServeOptions | None
) -> _engine.ServingOptions:
    """All but the model."""
    serving = _engine.ServingOptions()
    _fill(options, serving)
    serving.job.precision = getattr(_engine.Precision, options.precision)
    serving.job.context_tokens = options.max_length
    serving.job.step_tokens = options.micro_batch_tokens
    serving.job.sequences = options.max_sequences
    serving.job.cache_tokens = options.kv_tokens
    serving.job.has_int8_cache = options.kv_type == "int8"
    if options.draft and options.speculate in ("auto", "mtp"):
        serving.speculation = _engine.Speculation.model
    elif options.speculate != "auto":
        serving.speculation = getattr(_engine.Speculation, options.speculate)
    serving.kv_dir = options.kv_dir
    serving.kv_bytes = options.kv_size
    role = server.role if server else "both"
    if options.kv_pool is not None:
        _engine.use_pool(serving, pool_address(options.kv_pool))
    serving.always_loads = options.kv_load == "always" or role == "decode"
    serving.writes_through, serving.takes_fingerprint = role == "prefill", bool(server)
    # Tokenizing one prompt, and for a server parsing one body.
    serving.front_bytes = 8 * 2**20 + 512 * (options.max_length or shape.max_positions)
    if server:
        serving.front_bytes += server.limits(shape).reserved_bytes
        serving.job.takes_media = False if server.text_only else None
    return serving


def _fill_run(options: Run, run: _engine.RunOptions, usual_rate: float) -> None:
    """What every kind of training has."""
    _fill(options, run)
    run.steps = options.steps
    run.epochs = options.epochs
    run.shuffle = not options.no_shuffle
    run.learning_rate = usual_rate if options.lr is None else options.lr
    run.decay = getattr(_engine.Decay, options.schedule)
    run.warmup_steps = options.warmup
    run.hyperparameters.weight_decay = options.weight_decay
    run.hyperparameters.clip = options.clip
    run.hyperparameters.seed = options.seed or 0
    run.eval_every = options.eval_every
    run.save_every = options.save_every
    run.keep_checkpoints = options.keep_checkpoints


def training_options(options: TrainOptions, adapts: bool = False) -> _engine.TrainingOptions:
    """All but the model and its adapter."""
    run = _engine.TrainingOptions()
    _fill_run(options, run, ((2e-5, 2e-4) if options.objective == "sft" else (1e-6, 1e-5))[adapts])
    if options.out is not None:
        run.out = options.out
    run.format.precision = getattr(_engine.Precision, options.precision)
    run.format.optimizer = getattr(_engine.Optimizer, options.optimizer.replace("-", "_"))
    run.micro_batch_tokens = options.micro_batch_tokens
    run.overflow = getattr(_engine.Overflow, options.activations)
    run.batch_tokens = options.batch_tokens
    run.objective = _engine.ObjectiveOptions(
        options.objective, options.beta, options.desirable_weight, options.undesirable_weight
    )
    run.max_length = options.max_length or run.max_length
    run.ranks.sequence = options.sequence_parallel
    run.ranks.splits_experts = options.expert_parallel
    if options.keep_if_better:
        run.rounds = _engine.Rounds(options.round_examples, options.min_gain)
    return run


def spread(run: _engine.TrainingOptions, place: Place) -> None:
    """The ranks of a host share its cores and its memory."""
    run.ranks.count, run.ranks.own, run.ranks.on_this_host = (
        place.count,
        place.rank,
        place.local_count,
    )
    run.threads = run.threads or max(_engine.usable_cores() // place.local_count, 1)


def graph_options(options: GraphOptions) -> _engine.GraphOptions:
    """All but the folders and files."""
    run = _engine.GraphOptions()
    _fill_run(options, run, 0.01)
    run.has_usual_rate = options.lr is None
    for name in ("layer", "layers", "hidden", "heads", "dropout", "l2", "full_graph", "directed"):
        setattr(run, name, getattr(options, name))
    if options.full_graph and (options.fanout or options.batch_nodes):
        raise InputError("--full-graph samples nothing, so it takes no --fanout or --batch-nodes")
    if options.fanout and len(options.fanout) > options.layers:
        raise InputError(f"--fanout has {len(options.fanout)} values for {options.layers} --layers")
    run.fanouts = options.fanout or run.fanouts
    run.batch_nodes = options.batch_nodes or run.batch_nodes
    return run
