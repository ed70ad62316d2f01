"""The engine's graph layers as PyTorch modules."""

from typing import Any

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack

from headrace import _engine
from headrace.table import capsule_of


class Edges:
    """A graph's edges, which are sorted once and then serve any number of layers and steps.

    `edge_index` and `edge_type` are as in PyG. If only the first few of the `nodes` are `targets`,
    as in a sampled batch, a layer computes only their rows.
    """

    def __init__(
        self,
        edge_index: Tensor,
        edge_type: Tensor | None = None,
        *,
        nodes: int,
        targets: int | None = None,
    ) -> None:
        types = None if edge_type is None else capsule_of(edge_type)
        targets = nodes if targets is None else targets
        self.sorted = _engine.GraphEdges(capsule_of(edge_index), types, nodes, targets)


def _run(layer: "Layer", edges: Edges, inputs: tuple[Tensor, ...], trains: bool) -> Any:
    x, *parameters = map(capsule_of, inputs)
    return layer.program.forward(x, edges.sorted, parameters, trains)


class _Function(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: "Layer", edges: Edges, trains: bool, *inputs: Tensor) -> Tensor:
        result, ctx.waiting = _run(layer, edges, inputs, trains)
        ctx.layer, ctx.edges = layer, edges
        ctx.save_for_backward(*inputs)
        return from_dlpack(result)

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, gradient: Tensor) -> tuple[Tensor | None, ...]:
        inputs = ctx.saved_tensors  # This raises if one has been changed in place.
        # A backward pass frees what it reads, so a second one starts from the inputs.
        waiting, ctx.waiting = ctx.waiting or _run(ctx.layer, ctx.edges, inputs, True)[1], None
        gradients = waiting.backward(capsule_of(gradient), ctx.needs_input_grad[3])
        return None, None, None, *(None if g is None else from_dlpack(g) for g in gradients)


class Layer(torch.nn.Module):
    """One of "sage", "gat", "rgcn", "rgat" and "hgt", in float32.

    `out_width` is that of all heads together. `compact` and `reorder` switch the two passes off,
    which changes only speed, memory and rounding.
    """

    def __init__(
        self,
        kind: str,
        in_width: int,
        out_width: int,
        *,
        relations: int = 1,
        heads: int = 1,
        compact: bool = True,
        reorder: bool = True,
    ) -> None:
        super().__init__()
        self._made_with = (kind, (in_width, out_width, heads, relations), compact, reorder)
        self.program = _engine.GraphLayer(*self._made_with)
        self._names = []
        for name, shape, _, _ in self.program.parameters():
            owner, _, own = name.rpartition(".")
            if owner and not hasattr(self, owner):
                self.add_module(owner, torch.nn.Module())
            self.get_submodule(owner).register_parameter(
                own, torch.nn.Parameter(torch.empty(shape))
            )
            self._names.append((owner, own))
        self.reset_parameters()

    def reset_parameters(self) -> None:
        for name, _, spread, centre in self.program.parameters():
            torch.nn.init.uniform_(self.get_parameter(name), centre - spread, centre + spread)

    def forward(self, x: Tensor, edges: Edges | Tensor, edge_type: Tensor | None = None) -> Tensor:
        """An `edge_index` in place of `Edges` is sorted again at every call."""
        if not isinstance(edges, Edges):
            edges = Edges(edges, edge_type, nodes=len(x))
        inputs = [x, *(getattr(self.get_submodule(owner), own) for owner, own in self._names)]
        trains = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in inputs)
        return _Function.apply(self, edges, trains, *inputs)  # type: ignore[no-any-return, no-untyped-call]

    def describe(self, edges: Edges) -> str:
        """The program that the passes choose for these edges."""
        return self.program.describe(edges.sorted)

    def extra_repr(self) -> str:
        return "{!r}, {}, {}, heads={}, relations={}".format(
            self._made_with[0], *self._made_with[1]
        )

    def __getstate__(self) -> dict[str, Any]:
        return self.__dict__ | {"program": None}

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state | {"program": _engine.GraphLayer(*state["_made_with"])})  # type: ignore[no-untyped-call]
