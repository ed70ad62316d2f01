from collections.abc import Callable, Iterator, Mapping, Sequence
from enum import Enum
from pathlib import Path
from typing import Any, TypeAlias

Capsule: TypeAlias = Any  # A tensor, by DLPack. It serves one call.
SideFiles: TypeAlias = Mapping[str, bytes]
Rows: TypeAlias = Iterator[list[str]]

CHECKPOINT_VERSION: int

def parse_size(text: str) -> int: ...
def format_size(size_bytes: int) -> str: ...
def unfinished_name(path: Path, /) -> Path: ...
def replace_file(path: Path, content: bytes, /) -> None: ...
def resident_bytes() -> int: ...
def peak_resident_bytes() -> int: ...
def usable_cores() -> int: ...
def check_ram(more_bytes: int, ram_bytes: int | None, /) -> int: ...
def forget_peak_ram() -> None: ...
def end_with_parent() -> None: ...
def run_doctor(options: RunOptions) -> str: ...
def take_fingerprints(
    options: ServingOptions, on_progress: Callable[[float], None]
) -> list[str]: ...
def measure_peak(precision: Precision, threads: int) -> float: ...

class Precision(Enum):
    bf16 = ...
    fp16 = ...
    fp32 = ...

class WeightFormat(Enum):
    """It also has the formats that the engine can quantise to."""

    bf16 = ...

class Overflow(Enum):
    auto = ...
    keep = ...
    spill = ...
    recompute = ...

class Decay(Enum):
    constant = ...
    linear = ...
    cosine = ...

class Optimizer(Enum):
    adamw = ...
    adamw_bf16 = ...
    adamw_8bit = ...

class ObjectiveOptions:
    def __init__(self, name: str, beta: float, desirable: float, undesirable: float, /) -> None: ...

class LoraOptions:
    stored: Path | None
    rank: int | None
    alpha: float | None
    dropout: float | None
    modules: list[str]
    tokens: list[int]
    base_name: str
    base_revision: str

class Rounds:
    def __init__(self, examples: int, least_gain: float) -> None: ...

class StateFormat:
    precision: Precision
    optimizer: Optimizer

class Modality(Enum):
    image = ...
    audio = ...
    text = ...

class Medium:
    first_token: int
    mean: list[float]
    deviation: list[float]
    content: bytes  # It cannot be read.
    number: int
    def __init__(self, modality: Modality, height: int, width: int, digest: bytes) -> None: ...
    @property
    def modality(self) -> Modality: ...
    @property
    def height(self) -> int: ...
    @property
    def width(self) -> int: ...
    @property
    def digest(self) -> bytes: ...

class EncoderShape:
    family: str
    size: int
    multiple: int
    max_samples: int
    def tokens(self, height: int, width: int) -> int: ...

class ModelShape:
    family: str
    task: str
    encoders: dict[Modality, EncoderShape]
    media_refusal: str
    vocabulary: int
    max_positions: int
    parameters: int
    active_parameters: int
    def __init__(self, config: Path) -> None: ...

class Conversion:
    def __init__(
        self, source: Path, out: Path, ram_bytes: int | None, on_progress: Callable[[float], None]
    ) -> None: ...

def compose_model(
    job: Conversion,
    encoders: Mapping[Modality, Path],
    projector_layers: int,
    seed: int,
    files: SideFiles,
) -> str: ...
def export_checkpoint(job: Conversion, step: int | None) -> str: ...
def merge_adapter(
    job: Conversion, adapter: Path, precision: Precision, files: SideFiles, threads: int | None
) -> None: ...
def quantise_model(
    job: Conversion, format: WeightFormat, files: SideFiles, threads: int | None
) -> str: ...

class StoredTensor:
    path: Path
    dtype: str
    size: int
    def read(self, offset: int, count: int) -> bytes: ...

def describe_model(model: ModelShape) -> str: ...
def find_tensors(model: ModelShape, folder: Path) -> dict[str, StoredTensor]: ...

class Hyperparameters:
    weight_decay: float
    clip: float
    seed: int

class MachineOptions:
    model: Path
    weights: WeightFormat | None
    device: str
    threads: int | None
    ram_bytes: int | None
    reserved_ram_bytes: int
    vram_bytes: int | None
    disk_bytes: int | None
    disk: Path | None
    trace: Path | None

class Ranks:
    count: int
    own: int
    sequence: int
    splits_experts: bool
    on_this_host: int

class Group:
    def __init__(self, name: str = ...) -> None: ...

class Team:
    def __init__(self, everyone: Group, sequence: Group, name: str, /) -> None: ...

class RunOptions(MachineOptions):
    team: Team
    out: Path
    steps: int | None
    epochs: float | None
    shuffle: bool
    learning_rate: float
    decay: Decay
    warmup_steps: int
    hyperparameters: Hyperparameters
    eval_every: int | None
    rounds: Rounds | None
    save_every: int | None
    keep_checkpoints: int | None

class Treatment(Enum):
    frozen = ...
    adapted = ...
    trained = ...

class Tuning:
    def __init__(self, encoder: Treatment, projector: Treatment, llm: Treatment) -> None: ...

class TrainingOptions(RunOptions):
    tuning: Tuning | None
    objective: ObjectiveOptions
    ranks: Ranks
    format: StateFormat
    micro_batch_tokens: int | None
    overflow: Overflow
    batch_tokens: int | None
    lora: LoraOptions
    max_length: int

class _Fed:
    scratch: Path
    def __init__(self, options: TrainingOptions) -> None: ...
    def append(
        self, held_out: bool, ids: list[int], labels: list[int], mark: float, media: list[Medium]
    ) -> None: ...
    def load_media(self, load: Callable[[int], bytes], ram_bytes: int) -> None: ...
    def ask(
        self, requests: list[Request], on_answers: Callable[[int, list[Output]], None]
    ) -> None: ...
    def adapt_tokens(self, tokens: list[int]) -> None: ...
    def close(self) -> None: ...

class DryRun(_Fed):
    def answer(
        self,
        example_tokens: int | None,
        hardware: Path | None,
        sweep: bool,
        before_probe: Callable[[], None],
    ) -> str: ...

class TrainingRun(_Fed):
    def run(self, files: SideFiles, on_event: Callable[[str], bool], inputs: str) -> str: ...

class ServingJob:
    takes_media: bool | None
    precision: Precision
    context_tokens: int | None
    step_tokens: int | None
    sequences: int | None
    cache_tokens: int | None
    has_int8_cache: bool

class Speculation(Enum):
    """It also has the other values of --speculate."""

    model = ...

class DraftHooks:
    is_eager: bool
    listener: Callable[..., None] | None

class ServingOptions(MachineOptions):
    speculation: Speculation | None
    draft: Path | None
    answers_are_short: bool
    advises: bool
    draft_hooks: DraftHooks
    job: ServingJob
    adapters: list[Path]
    kv_dir: Path | None
    kv_bytes: int | None
    always_loads: bool
    takes_fingerprint: bool
    writes_through: bool
    front_bytes: int

class Timestamps:
    def __init__(self, first_id: int, end_id: int, max_initial_index: int | None) -> None: ...

class Sampling:
    first_suppressed: list[int]
    timestamps: Timestamps | None
    logit_bias: list[tuple[int, float]]
    repetition_penalty: float
    presence_penalty: float
    frequency_penalty: float
    temperature: float
    top_k: int
    top_p: float
    min_p: float
    seed: int

class Request:
    media: list[Medium]
    scores_allowed: bool
    prompt: list[int]
    max_tokens: int
    sampling: Sampling
    end_ids: list[int]
    logprobs: int | None
    first_scored: int | None
    watched: list[int]
    kept_tokens: int | None
    adapter: int | None
    is_guided: bool
    cache_salt: str

class Token:
    id: int
    logprob: float
    likeliest: list[tuple[int, float]]

class Finish(Enum):
    not_yet = ...
    end_token = ...
    length = ...
    failed = ...

class Output:
    id: int
    tokens: list[Token]
    cached_tokens: int
    draft_tokens: int
    accepted_tokens: int
    finish: Finish
    error: str

class GuideQuery:
    id: int
    sampled: int | None

class GuideAnswer:
    def __init__(self, forced: list[int], allowed: bytes, error: str) -> None: ...

class Workload:
    sequences: int
    prompt_tokens: int
    unshared_tokens: int
    scored_tokens: int
    label_rows: int
    sequence_bytes: int

class BatchOrder:
    workload: Workload
    def __len__(self) -> int: ...
    def __getitem__(self, place: int) -> tuple[int, int]: ...

class BatchPlanner:
    def add(self, prompts: list[list[int]], scope: str, answers: int, max_tokens: int) -> None: ...
    def plan(self) -> BatchOrder: ...

class Pooling(Enum):
    mean = ...
    cls = ...
    max = ...
    last = ...

class Embedder:
    def __init__(self, options: ServingOptions, pooling: Pooling, normalises: bool) -> None: ...
    def plan(self) -> str: ...
    def statistics(self) -> str: ...
    def embed(self, texts: list[list[int]]) -> bytes: ...
    def close(self) -> None: ...

class Service:
    def __init__(
        self,
        options: ServingOptions,
        guide: Callable[[list[GuideQuery]], list[GuideAnswer]],
        on_progress: Callable[[float], None],
        workload: Workload | None,
    ) -> None: ...
    def close(self) -> None: ...
    def plan(self) -> str: ...
    def hold(self, holds: bool) -> None: ...
    def submit(self, requests: list[tuple[int, Request]]) -> None: ...
    def cancel(self, number: int) -> None: ...
    def fileno(self) -> int: ...
    def take(self) -> list[Output]: ...
    def statistics(self) -> str: ...

def dry_run_serving(
    options: ServingOptions, hardware: Path | None, before_probe: Callable[[], None]
) -> str: ...

class TableOptions:
    def __init__(self, ram_bytes: int | None, capacity: int | None, disk: Path | None) -> None: ...

class Table:
    shape: list[int]
    type: str
    capacity: int
    has_changed: bool
    oldest_row: int
    @staticmethod
    def of_tensor(rows: Capsule, options: TableOptions) -> Table: ...
    @staticmethod
    def of_file(path: Path, name: str | None, options: TableOptions) -> Table: ...
    @staticmethod
    def of_zeros(shape: list[int], like: Capsule, options: TableOptions) -> Table: ...
    def stats(self) -> dict[str, int]: ...
    def gather(self, indices: Capsule) -> Capsule: ...
    def prefetch(self, indices: Capsule) -> None: ...
    def write(self, indices: Capsule, values: Capsule) -> None: ...
    def add(self, indices: Capsule, values: Capsule, alpha: float) -> None: ...
    def append(self, values: Capsule) -> Capsule: ...
    def save(self, path: Path) -> None: ...
    def flush(self) -> None: ...
    def update(
        self,
        moments: Table,
        indices: Capsule,
        gradients: Capsule,
        step: int,
        rates: Sequence[float],
    ) -> None: ...

class GraphOptions(RunOptions):
    features: Path | None
    layer: str | None
    layers: int
    hidden: int
    heads: int
    dropout: float
    l2: float | None
    has_usual_rate: bool
    fanouts: list[int]
    batch_nodes: int
    full_graph: bool
    directed: bool

class Columns:
    def __init__(self, places: Sequence[int | None], count: int, header: list[str]) -> None: ...

def count_row_numbers(rows: Rows, columns: Columns, limit: int) -> tuple[int, int]: ...

class GraphRun:
    def __init__(self, options: GraphOptions) -> None: ...
    def feature_rows(self) -> int: ...
    def add_nodes(self, rows: Rows, columns: Columns, list_name: str) -> int: ...
    def check_list(self) -> None: ...
    def doubts(self) -> list[str]: ...
    def add_edges(self, rows: Rows, columns: Columns) -> int: ...
    def add_labels(self, rows: Rows, columns: Columns) -> int: ...
    def finish(self) -> None: ...
    def run(self, on_event: Callable[[str], bool]) -> str: ...
    def close(self) -> None: ...

class GraphEdges:
    def __init__(self, ends: Capsule, types: Capsule | None, nodes: int, targets: int) -> None: ...

class GraphPass:
    def backward(self, d_result: Capsule, wants_input: bool) -> list[Capsule | None]: ...

class GraphLayer:
    def __init__(self, kind: str, sizes: Sequence[int], compact: bool, reorder: bool) -> None: ...
    def parameters(self) -> list[tuple[str, list[int], float, float]]: ...
    def describe(self, edges: GraphEdges) -> str: ...
    def forward(
        self, x: Capsule, edges: GraphEdges, parameters: list[Capsule], trains: bool
    ) -> tuple[Capsule, GraphPass]: ...

BLOCK_TOKENS: int

class PoolAddress:
    def __init__(
        self,
        host: str,
        port: int,
        user: str,
        password: bytes,
        database: int,
        uses_tls: bool,
        authorities: str,
        certificate: str,
        key: str,
        /,
    ) -> None: ...

def use_pool(options: ServingOptions, address: PoolAddress, /) -> None: ...

class RoutingPolicy:
    def __init__(
        self,
        first_token_seconds: float,
        token_seconds: float,
        pool_bytes: int,
        block_tokens: int,
        /,
    ) -> None: ...

class Verdict(Enum):
    accepted = ...
    no_worker = ...
    late_first_token = ...
    slow_tokens = ...

class Assignment:
    verdict: Verdict
    ticket: int
    prefill: int | None
    worker: int
    first_token_seconds: float
    token_seconds: float

class Arrival:
    def __init__(
        self, prompt: list[int], scope: str, tokens: int, answers: int, context: int, /
    ) -> None: ...

class Dispatcher:
    def __init__(self, policy: RoutingPolicy, workers: int, /) -> None: ...
    def set_worker(self, index: int, status: str | None, is_new: bool, /) -> None: ...
    def assign(self, now: float, arrival: Arrival, excluded: set[int], /) -> Assignment: ...
    def note_handed_over(self, now: float, ticket: int, /) -> None: ...
    def note_first_token(self, now: float, ticket: int, /) -> None: ...
    def note_end(self, now: float, ticket: int, output_tokens: int, /) -> None: ...

class TracedRequest:
    def __init__(self, seconds: float, prompt: int, output: int, blocks: list[int], /) -> None: ...

def size_cluster(
    trace: list[TracedRequest],
    worker: str,
    workers: int,
    prefill_workers: int,
    policy: RoutingPolicy,
    rate: float,
    /,
) -> str: ...
