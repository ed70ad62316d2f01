"""Graph networks: `train` for a folder of files, and `Layer` and `Edges` for PyTorch programs."""

import importlib
from typing import TYPE_CHECKING, Any

from headrace.graph.training import train

if TYPE_CHECKING:
    from headrace.graph.layers import Edges, Layer

__all__ = ["Edges", "Layer", "train"]


def __getattr__(name: str) -> Any:
    """The command does not pay for `import torch`."""
    if name not in __all__:
        raise AttributeError(f"module 'headrace.graph' has no attribute {name!r}")
    return getattr(importlib.import_module("headrace.graph.layers"), name)
