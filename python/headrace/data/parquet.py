"""Parquet, a few rows at a time. Only such a file pays for importing pyarrow."""

import json
import os
from collections.abc import Iterator
from typing import Any

import pyarrow  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]
from thrift.protocol.TCompactProtocol import TCompactProtocol  # type: ignore[import-untyped]
from thrift.Thrift import TType  # type: ignore[import-untyped]
from thrift.transport.TTransport import TFileObjectTransport  # type: ignore[import-untyped]

from headrace._engine import resident_bytes
from headrace.data.columns import is_medium, is_named, is_used
from headrace.data.data_file import DataFile, Records
from headrace.data.forms import MEDIA_COLUMNS, VIDEO_COLUMNS
from headrace.errors import InputError
from headrace.text.messages import show

_BATCH_BYTES = 2**18
_MOST_BYTES = 2**26  # Of a batch whose rows all turn out as large as they can be.
_DICTIONARY_PAGE = 2
_BINARY_KEYS = {"bytes", *MEDIA_COLUMNS}


def _plain(value: Any, kind: Any, is_binary: bool) -> Any:
    """A struct has the fields of all rows, which would show as nulls in a tool's schema."""
    if isinstance(value, dict) and isinstance(kind, pyarrow.StructType):
        own = ((key, item) for key, item in value.items() if item is not None)
        return {k: _plain(v, kind.field(k).type, is_binary or k in _BINARY_KEYS) for k, v in own}
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return [_plain(item, kind.value_type, is_binary) for item in value]
    if isinstance(value, str):
        return json.loads(value) if isinstance(kind, pyarrow.JsonType) else value
    if isinstance(value, float) and kind == pyarrow.float32():
        return float(pyarrow.scalar(value, kind).cast(pyarrow.string()).as_py())  # 0.1 stays 0.1.
    if isinstance(value, bytes):
        return value if is_binary else value.decode(errors="surrogateescape")
    return value if isinstance(value, int | float | list | dict | None) else str(value)


def _pages(raw: Any, chunk: Any) -> Iterator[tuple[bool, int]]:
    """Whether each is the dictionary, and its size once unpacked. Only its header tells that."""
    start = min(filter(None, (chunk.dictionary_page_offset, chunk.data_page_offset)))
    header = TCompactProtocol(TFileObjectTransport(raw), string_length_limit=2**24)
    header.readString = header.readBinary  # `skip` would decode statistics, which are not text.
    raw.seek(start)
    while raw.tell() < start + chunk.total_compressed_size:
        fields = {}
        header.readStructBegin()
        while (field := header.readFieldBegin())[1] != TType.STOP:
            fields[field[2]] = header.readI32() if field[1] == TType.I32 else header.skip(field[1])
            header.readFieldEnd()
        header.readStructEnd()
        yield fields[1] == _DICTIONARY_PAGE, fields[2]
        raw.seek(max(fields[3], 0), os.SEEK_CUR)


def _batch_rows(file: DataFile, raw: Any, rows: int, chunks: list[Any]) -> int:
    """How many rows of a group to decode at once. It refuses one whose pages do not fit."""
    held: dict[str, int] = {}  # A column's dictionary and one page of it are in RAM at a time.
    for chunk in chunks:
        largest = {False: 0, True: 0}
        for is_dictionary, size in _pages(raw, chunk):
            largest[is_dictionary] = max(largest[is_dictionary], size)
        held[chunk.path_in_schema] = sum(largest.values()) + 16 * chunk.num_values // rows
    # Packed, unpacked and decoded. A row can be as large as they are, and is copied as it grows.
    row_bytes = 2 * sum(held.values()) + 1
    name = max(held, key=held.__getitem__, default="")
    what = f"the pages of {show(name)}, of {held.get(name, 0):,} bytes at once,"
    file.check_room(file.line, 2 * row_bytes, what, "Write smaller pages, drop it with --columns")
    spare = file.ram_bytes - resident_bytes() - row_bytes
    usual = _BATCH_BYTES * rows // (sum(chunk.total_uncompressed_size for chunk in chunks) + 1)
    return int(max(min(usual, min(spare, _MOST_BYTES) // row_bytes, 256), 1))


def _read(file: DataFile, raw: Any) -> Records:
    size = raw.seek(0, os.SEEK_END)
    raw.seek(max(size - 8, 0))
    if _BATCH_BYTES < (footer_bytes := int.from_bytes(raw.read(4), "little")) < size:
        file.check_room(1, 16 * footer_bytes, "its index", "Write fewer row groups")
    table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**16, pre_buffer=False)
    kinds = {column.name: column.type for column in table.schema_arrow}
    used = [name for name in kinds if is_used(file, name)]
    owners = {at: path[0] for at, path in enumerate(table.reader.column_paths) if path[0] in used}
    videos = [
        at for at, n in owners.items() if n.lower() in VIDEO_COLUMNS and not is_named(file, n)
    ]
    media = [name for name in used if is_medium(file, name)]
    unread = [name for name in kinds if name not in used and name.lower() not in file.columns]
    if unread := [name for name in unread if "string" in str(kinds[name])]:
        file.notes.append(f"columns that are not used: {show(unread)}")
    for index in range(table.num_row_groups):
        if not (group := table.metadata.row_group(index)).num_rows:
            continue
        # A row with a video is refused, so all that matters of much of it is that it is there.
        heavy = {
            owners[at]: True for at in videos if group.column(at).total_uncompressed_size > 2**20
        }
        leaves = [at for at, name in owners.items() if name not in heavy]
        size = _batch_rows(file, raw, group.num_rows, list(map(group.column, leaves)))
        for batch in table.reader.iter_batches(size, [index], leaves, use_threads=False):
            step = len(batch) if batch.nbytes < 4 * _BATCH_BYTES else 1
            for part in (batch.slice(at, step) for at in range(0, len(batch), step)):
                media_bytes = sum(part[name].nbytes for name in media)  # Weighed with its pages.
                file.weigh(file.line, (part.nbytes - media_bytes) // step)
                for row in part.to_pylist(maps_as_pydicts="strict"):
                    fields = {n: _plain(row.get(n), kind, n in media) for n, kind in kinds.items()}
                    yield file.line, fields | heavy
                    file.line += 1


def read_parquet(file: DataFile) -> Records:
    """A column that no command uses is never decoded, and its values are None."""
    with file.open_seekable() as raw:
        try:
            yield from _read(file, raw)
        except InputError:
            raise
        except Exception as error:  # The two libraries' failures share no narrower base.
            raise file.error(file.line, f"cannot be read as Parquet: {error}") from None
