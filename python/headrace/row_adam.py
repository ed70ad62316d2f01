"""`headrace.RowAdam`: the optimizer of a trainable table."""

from collections.abc import Callable, Iterable
from typing import Any

import torch

from headrace.errors import InputError
from headrace.table import Table, capsule_of


class RowAdam(torch.optim.Optimizer):
    """Updates the rows that were looked up since `zero_grad`, as `torch.optim.SparseAdam` does.

    From now on, lookups in these tables take part in autograd. Each table's moments are a table of
    twice its size, which is made with `ram` and `disk`. Weight decay is as in AdamW, of those rows.
    """

    def __init__(
        self,
        tables: Table | Iterable[Table],
        lr: float = 1e-3,
        betas: tuple[float, float] = (0.9, 0.999),
        eps: float = 1e-8,
        weight_decay: float = 0.0,
        *,
        ram: int | str | None = None,
        disk: Any = None,
    ) -> None:
        if not (min(lr, weight_decay, *betas) >= 0 and max(betas) < 1 and eps > 0):
            raise InputError("expected lr and weight_decay from 0, betas under 1, and eps over 0")
        self._homes = {"ram": ram, "disk": disk}
        defaults = {"lr": lr, "betas": betas, "eps": eps, "weight_decay": weight_decay}
        super().__init__([tables] if isinstance(tables, torch.Tensor) else tables, defaults)

    def add_param_group(self, param_group: dict[str, Any]) -> None:
        super().add_param_group(param_group)
        for table in self.param_groups[-1]["params"]:
            if not isinstance(table, Table) or table.dtype != torch.float32:
                kind = type(table).__name__
                raise InputError(f"RowAdam trains a float32 Table, not a {table.dtype} {kind}")
            shape = (table.capacity, 2, table.shape[1:].numel())
            self.state[table] = {"step": 0, "moments": Table.zeros(shape, **self._homes)}
            table.gradients = []

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """The moments are copied, into this optimizer's `ram` and `disk`."""
        super().load_state_dict(state_dict)
        for state in self.state.values():
            state["moments"] = state["moments"].clone(**self._homes)

    def zero_grad(self, set_to_none: bool = True) -> None:
        for group in self.param_groups:
            for table in group["params"]:
                table.gradients = []

    def step(self, closure: Callable[[], float] | None = None) -> float | None:  # type: ignore[override]
        loss = closure() if closure else None
        for group in self.param_groups:
            rates = (float(group["lr"]), group["weight_decay"], *group["betas"], group["eps"])
            for table in (table for table in group["params"] if table.gradients):
                state = self.state[table]
                indices, gradients = (
                    capsule_of(torch.cat([part.cpu().reshape(-1) for part in parts]))
                    for parts in zip(*table.gradients, strict=True)
                )
                moments = state["moments"].rows
                table.rows.update(moments, indices, gradients, state["step"] + 1, rates)
                state["step"] += 1
        return loss
