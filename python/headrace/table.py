"""`headrace.Table`: a tensor's face for the engine's tables."""

import os
import warnings
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from typing import Any, NoReturn

import torch
from torch import Tensor
from torch.utils.dlpack import from_dlpack, to_dlpack  # type: ignore[attr-defined]

from headrace import _engine
from headrace.errors import InputError, RowIndexError
from headrace.options.declaring import PathLike
from headrace.options.values import Parser, as_number, as_path, as_size, parse_named

_COPIED_BYTES = 2**24
_ONLY_ROW_ADAM = "a table has no grad to clip, scale or apply\n  headrace.RowAdam trains it."


def capsule_of(tensor: Tensor) -> Any:
    is_plain = isinstance(tensor, Tensor) and not isinstance(tensor, Table)
    if not is_plain or tensor.layout != torch.strided:
        kind = tensor.layout if is_plain else type(tensor).__name__
        raise InputError(f"expected a plain dense tensor, got {kind}")
    return to_dlpack(tensor.detach().resolve_conj().resolve_neg())


def _as_tensor(values: Any, dtype: torch.dtype | None = None) -> Tensor:
    if isinstance(values, Tensor):
        return values
    try:
        with warnings.catch_warnings():  # That an array is read-only, which does no harm.
            warnings.simplefilter("ignore")
            return torch.as_tensor(values, dtype=dtype)
    except (TypeError, ValueError, RuntimeError) as error:
        raise InputError(f"expected numbers, got {type(values).__name__}: {error}") from None


def _row_numbers(index: Tensor) -> Tensor:
    """Outside brackets, PyTorch takes no masks and does not count from the end."""
    if not isinstance(index, Tensor) or index.dtype not in (torch.int32, torch.int64):
        kind = getattr(index, "dtype", type(index).__name__)
        raise InputError(f"indices must be a tensor of int32 or int64, not {kind}")
    if index.numel() and index.min() < 0:
        position = int(index.argmin())
        raise RowIndexError(f"index {int(index.min())} (at position {position}) is negative")
    return index


def _stamp(path: Path) -> tuple[int, ...] | None:
    try:
        status = path.stat()
    except OSError:
        return None
    return status.st_ino, status.st_size, status.st_mtime_ns


def _engine_options(ram: Any, capacity: Any, disk: Any) -> _engine.TableOptions:
    def parse(name: str, parser: Parser, value: Any) -> Any:
        return None if value is None else parse_named(name, parser, value)

    return _engine.TableOptions(
        parse("ram", as_size, ram),
        parse("capacity", as_number(int, 0, 2**46), capacity),
        parse("disk", as_path, disk),
    )


class _Lookup(torch.autograd.Function):
    """Hands the gradient of gathered rows to the table's optimizer."""

    @staticmethod
    def forward(ctx: Any, _anchor: Tensor, table: "Table", indices: Tensor) -> Tensor:
        ctx.table, ctx.indices = table, indices.clone()
        return from_dlpack(table.rows.gather(capsule_of(indices)))

    @staticmethod
    def backward(ctx: Any, gradient: Tensor) -> tuple[None, None, None]:
        ctx.table.gradients.append((ctx.indices, gradient.detach().clone()))
        return None, None, None


class Table(Tensor):
    """Rows in RAM or on disk, indexed like a tensor's: `table[indices]` is a plain tensor.

    `source` is a tensor or an array, which is copied, or a .npy or safetensors file, which is never
    changed. `name` picks one of several tensors in a file. A table that is larger than `ram` stays
    on disk behind a cache of that size, and its changes go to a scratch file in `disk`. With a
    `capacity` it can be appended to. docs/tables.md has the rest.
    """

    rows: _engine.Table
    gradients: list[tuple[Tensor, Tensor]] | None  # Kept once an optimizer asks for them.
    _options: dict[str, Any]
    _file: tuple[Path, str | None, tuple[int, ...] | None] | None

    def __new__(
        cls,
        source: Any,
        ram: int | str | None = None,
        *,
        name: str | None = None,
        capacity: int | None = None,
        disk: PathLike | None = None,
    ) -> "Table":
        options = _engine_options(ram, capacity, disk)
        file = None
        if isinstance(source, str | os.PathLike):
            path = parse_named("source", as_path, source)
            file = (path.absolute(), name, _stamp(path))
            rows = _engine.Table.of_file(path, name, options)
        elif isinstance(source, _engine.Table):
            rows = source
        else:
            rows = _engine.Table.of_tensor(capsule_of(_as_tensor(source)), options)
        table: Table = Tensor._make_wrapper_subclass(
            cls, rows.shape, dtype=getattr(torch, rows.type), device=torch.device("cpu")
        )
        table.rows, table.gradients, table._file = rows, None, file
        table._options = {"ram": ram, "capacity": capacity, "disk": disk}
        return table

    def __init__(self, *_: Any, **__: Any) -> None:
        pass

    @classmethod
    def zeros(
        cls, shape: Sequence[int], dtype: torch.dtype = torch.float32, **options: Any
    ) -> "Table":
        """No memory or disk is taken until rows are written."""
        given = _engine_options(*(options.get(key) for key in ("ram", "capacity", "disk")))
        try:
            sizes, like = list(torch.Size(shape)), capsule_of(torch.empty(0, dtype=dtype))
        except TypeError:
            raise InputError(f"expected sizes and a torch.dtype, got {shape}, {dtype}") from None
        return cls(_engine.Table.of_zeros(sizes, like, given), **options)

    @property
    def shape(self) -> torch.Size:  # type: ignore[override]
        return torch.Size(self.rows.shape)

    @property
    def capacity(self) -> int:
        return self.rows.capacity

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def numel(self) -> int:
        return self.shape.numel()

    nelement = numel

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.numel() * self.element_size()

    def __len__(self) -> int:
        return self.rows.shape[0]

    def _to_indices(self, key: Any) -> Tensor:
        if key is ... or key is None:
            raise InputError("index a table's rows first, as in table[rows][..., columns]")
        if isinstance(key, slice):
            numbers = range(len(self))[key]
            return torch.arange(len(numbers)) * numbers.step + numbers.start
        is_empty = isinstance(key, list | range) and not key
        indices = _as_tensor(key, torch.long if is_empty else None)
        if indices.dtype not in (torch.bool, torch.uint8):
            return indices
        if indices.shape != self.shape[:1]:
            raise RowIndexError(f"a mask of shape {list(indices.shape)} for {len(self)} rows")
        return indices.nonzero().flatten()

    def __getitem__(self, key: Any) -> Tensor:
        if isinstance(key, tuple):
            if not all(isinstance(part, int | slice) or part is ... for part in key[1:]):
                raise InputError("index a table's rows first, as in table[rows][:, columns]")
            indices = self._to_indices(key[0])
            return self[indices][(slice(None),) * indices.dim() + key[1:]]
        indices = key if type(key) is Tensor and key.dtype is torch.long else self._to_indices(key)
        if self.gradients is None or not torch.is_grad_enabled():
            return from_dlpack(self.rows.gather(capsule_of(indices)))
        anchor = torch.empty(0, requires_grad=True)
        return _Lookup.apply(anchor, self, indices)  # type: ignore[no-any-return, no-untyped-call]

    def __setitem__(self, key: Any, values: Any) -> None:
        if isinstance(key, tuple):
            raise InputError("a table is written in whole rows, as in table[rows] = values")
        self.rows.write(
            capsule_of(self._to_indices(key)), capsule_of(_as_tensor(values, self.dtype))
        )

    def __iter__(self) -> Iterator[Tensor]:
        for rows in self._parts():
            yield from self[rows]

    def _parts(self) -> Iterator[slice]:
        step = _COPIED_BYTES // (self.shape[1:].numel() * self.element_size()) + 1
        return (slice(first, first + step) for first in range(0, len(self), step))

    def _expect_rows(self, dim: int) -> None:
        if dim not in (0, -self.dim()):
            raise InputError(f"a table is indexed along dimension 0, not {dim}")

    def index_select(self, dim: int, index: Tensor, out: Tensor | None = None) -> Tensor:  # type: ignore[override]
        self._expect_rows(dim)
        rows = self[_row_numbers(index).reshape(-1)]
        return rows if out is None else out.resize_(rows.shape).copy_(rows)

    def index_copy_(self, dim: int, index: Tensor, source: Tensor) -> "Table":  # type: ignore[override]
        self._expect_rows(dim)
        self[_row_numbers(index)] = source
        return self

    def index_add_(self, dim: int, index: Tensor, source: Tensor, *, alpha: float = 1) -> "Table":  # type: ignore[override]
        self._expect_rows(dim)
        self.rows.add(capsule_of(_row_numbers(index)), capsule_of(source), alpha)
        return self

    def append(self, rows: Any) -> Tensor:
        """Once the table is full, each new row replaces the oldest. Returns where they went."""
        return from_dlpack(self.rows.append(capsule_of(_as_tensor(rows, self.dtype))))

    def prefetch(self, indices: Any) -> None:
        """Starts reading rows that will soon be asked for, and returns at once."""
        self.rows.prefetch(capsule_of(self._to_indices(indices)))

    def save(self, path: PathLike) -> None:
        """As .npy or .safetensors, from the oldest row to the newest, whole or not at all."""
        self.rows.save(parse_named("path", as_path, path))

    def flush(self) -> None:
        """Lets processes that are forked after this read the changes."""
        self.rows.flush()

    def stats(self) -> dict[str, int]:
        return self.rows.stats()

    def to(self, *args: Any, **kwargs: Any) -> "Table":
        """A table stays where it is, and its rows go to the device of their indices."""
        given = (*args, *kwargs.values())
        types = [item.dtype if isinstance(item, Tensor) else item for item in given]
        if any(isinstance(dtype, torch.dtype) and dtype != self.dtype for dtype in types):
            raise InputError("a table keeps its type\n  Convert its rows: table[rows].to(...)")
        return self

    def _stay(self, *_: Any, **__: Any) -> "Table":
        return self

    cpu = cuda = pin_memory = contiguous = share_memory_ = detach = _stay

    def requires_grad_(self, mode: bool = True) -> "Table":
        if mode:
            raise InputError(_ONLY_ROW_ADAM)
        return self

    @property
    def grad(self) -> NoReturn:  # type: ignore[override]
        """Other optimizers would take None for a gradient, and train nothing."""
        raise InputError(_ONLY_ROW_ADAM)

    def __dlpack__(self, **_: Any) -> NoReturn:
        self.__torch_dispatch__("DLPack")

    def new(self, *args: Any, **kwargs: Any) -> Any:
        return torch.empty(0, dtype=self.dtype).new(*args, **kwargs)

    def __repr__(self) -> str:  # type: ignore[override]
        home = "on disk" if self.stats()["disk_bytes"] else "in RAM"
        return f"Table({list(self.shape)}, {self.rows.type}, {home})"

    def __deepcopy__(self, _: Any) -> "Table":
        return self.clone()

    def clone(self, **options: Any) -> "Table":
        """It has this table's `ram`, `disk` and `capacity`, unless others are given."""
        copy = Table.zeros(self.shape, self.dtype, **self._options | options)
        with torch.no_grad():
            for rows in self._parts():
                copy[rows] = self[rows]
        copy.rows.oldest_row = self.rows.oldest_row
        return copy

    def __reduce_ex__(self, _: Any) -> Any:
        if self._file and not self.rows.has_changed and _stamp(self._file[0]) == self._file[2]:
            return _unpickle, (self._file[0], self._options | {"name": self._file[1]})
        if self.stats()["disk_bytes"]:
            raise InputError("a table on disk is not pickled\n  Write it with save(path) instead.")
        return _unpickle, (self[:].detach(), self._options, self.rows.oldest_row)

    @classmethod
    def __torch_function__(
        cls, func: Callable[..., Any], types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # By name, because importing PyG replaces torch.index_select with a wrapper.
        if func.__name__ in ("index_select", "numel") and args and isinstance(args[0], Table):
            return getattr(args[0], func.__name__)(*args[1:], **kwargs)
        if func is torch.nn.functional.embedding and isinstance(args[1], Table):
            if all(kwargs.get(key) is None for key in ("padding_idx", "max_norm")):
                return args[1][_row_numbers(args[0])]
            raise InputError("a table's embedding takes neither padding_idx nor max_norm")
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, func: Any, *_: Any, **__: Any) -> NoReturn:  # type: ignore[override]
        raise InputError(
            f"{func} needs a whole tensor, and a Table only gives rows\n"
            "  Index it first: table[rows], or table[:] for all of them."
        )


def _unpickle(source: Any, options: dict[str, Any], oldest_row: int = 0) -> Table:
    table = Table(source, **options)
    table.rows.oldest_row = oldest_row
    return table
