from collections.abc import Callable, Mapping
from enum import Enum
from pathlib import Path

def parse_size(text: str) -> int: ...
def format_size(size_bytes: int) -> str: ...
def usable_cores() -> int: ...
def measure_peak(precision: Precision, threads: int) -> float: ...

class Precision(Enum):
    bf16 = ...
    fp32 = ...

class Overflow(Enum):
    auto = ...
    spill = ...
    recompute = ...

class Decay(Enum):
    constant = ...
    linear = ...
    cosine = ...

class ModelShape:
    vocabulary: int
    max_positions: int
    parameters: int
    def __init__(self, config: Path) -> None: ...

class Hyperparameters:
    weight_decay: float
    clip: float

class RunOptions:
    model: Path
    out: Path
    device: str
    threads: int | None
    ram_bytes: int | None
    vram_bytes: int | None
    disk_bytes: int | None
    disk: Path | None
    trace: Path | None
    precision: Precision
    micro_batch_tokens: int | None
    overflow: Overflow
    steps: int | None
    epochs: float | None
    batch_tokens: int
    shuffle_seed: int | None
    learning_rate: float
    decay: Decay
    warmup_steps: int
    hyperparameters: Hyperparameters
    eval_every: int | None

class TrainingRun:
    def __init__(self, options: RunOptions) -> None: ...
    def append(self, held_out: bool, ids: list[int], labels: list[int]) -> None: ...
    def run(self, side_files: Mapping[str, bytes], on_event: Callable[[str], None]) -> str: ...
    def logits(self, ids: list[int]) -> bytes: ...
    def close(self) -> None: ...
