"""Fine-tune and serve models bigger than your memory, on the machine you have."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace import _libtorch  # noqa: F401  (loads what the engine links against)
from headrace.convert.composing import compose
from headrace.convert.exporting import export
from headrace.convert.merging import merge
from headrace.convert.quantising import quantize
from headrace.errors import Error, InputError, TransientError
from headrace.training.planning import plan
from headrace.training.running import train

if TYPE_CHECKING:
    from headrace import graph
    from headrace.embedding.embedder import Embedder
    from headrace.evaluation.running import evaluate
    from headrace.infer.batch.running import batch
    from headrace.infer.llm import LLM
    from headrace.row_adam import RowAdam
    from headrace.speech.running import transcribe
    from headrace.table import Table

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Embedder",
    "Error",
    "InputError",
    "RowAdam",
    "Table",
    "TransientError",
    "batch",
    "compose",
    "evaluate",
    "export",
    "graph",
    "merge",
    "plan",
    "quantize",
    "train",
    "transcribe",
]
_LATE = {
    "Embedder": "headrace.embedding.embedder",
    "LLM": "headrace.infer.llm",
    "RowAdam": "headrace.row_adam",
    "Table": "headrace.table",
    "batch": "headrace.infer.batch.running",
    "evaluate": "headrace.evaluation.running",
    "transcribe": "headrace.speech.running",
}


def __getattr__(name: str) -> Any:
    """Training does not pay for the libraries of inference, nor either for `import torch`."""
    if name == "graph":
        return importlib.import_module("headrace.graph")
    if name not in _LATE:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)
