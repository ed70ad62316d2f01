"""Fine-tune and serve models bigger than your memory, on the machine you have."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace import _libtorch  # noqa: F401  (loads what the engine links against)
from headrace.errors import Error, InputError, TransientError
from headrace.exporting import export
from headrace.merging import merge
from headrace.planning import plan
from headrace.quantising import quantize
from headrace.training import train

if TYPE_CHECKING:
    from headrace.batching.running import batch
    from headrace.evaluation.running import evaluate
    from headrace.inference.llm import LLM

__version__ = "0.1.0"
__all__ = [
    "LLM",
    "Error",
    "InputError",
    "TransientError",
    "batch",
    "evaluate",
    "export",
    "merge",
    "plan",
    "quantize",
    "train",
]
_LATE = {
    "LLM": "headrace.inference.llm",
    "batch": "headrace.batching.running",
    "evaluate": "headrace.evaluation.running",
}


def __getattr__(name: str) -> Any:
    """Training does not pay for the libraries of inference."""
    if name not in _LATE:
        raise AttributeError(f"module 'headrace' has no attribute {name!r}")
    return getattr(importlib.import_module(_LATE[name]), name)
