"""Parquet, a few rows at a time. Only such a file pays for importing pyarrow."""

import io
import json
import shutil
import tempfile
from contextlib import ExitStack
from typing import Any

import pyarrow  # type: ignore[import-untyped]
import pyarrow.parquet  # type: ignore[import-untyped]

from headrace.data.data_file import DataFile, Records

_BATCH_BYTES = 2**18


def _plain(value: Any, kind: Any) -> Any:
    """A struct has the fields of all rows, which would show as nulls in a tool's schema."""
    if isinstance(value, dict) and isinstance(kind, pyarrow.StructType):
        return {k: _plain(v, kind.field(k).type) for k, v in value.items() if v is not None}
    if isinstance(value, list) and value and isinstance(value[0], dict | str):
        return [_plain(item, kind.value_type) for item in value]
    if isinstance(value, str):
        return json.loads(value) if isinstance(kind, pyarrow.JsonType) else value
    if isinstance(value, float) and kind == pyarrow.float32():
        return float(pyarrow.scalar(value, kind).cast(pyarrow.string()).as_py())  # 0.1 stays 0.1.
    if isinstance(value, bytes):
        return value.decode(errors="surrogateescape")
    return value if isinstance(value, int | float | list | dict | None) else str(value)


def read_parquet(file: DataFile) -> Records:
    with ExitStack() as stack:
        raw = stack.enter_context(file.open())
        if not (isinstance(raw, io.BufferedReader) and raw.seekable()):
            # The index is at the end of the file.
            packed, raw = raw, stack.enter_context(tempfile.TemporaryFile())
            shutil.copyfileobj(packed, raw)
        try:
            table = pyarrow.parquet.ParquetFile(raw, buffer_size=2**16, pre_buffer=False)
            kinds = {column.name: column.type for column in table.schema_arrow}
            for index in range(table.num_row_groups):
                group = table.metadata.row_group(index)
                size = min(_BATCH_BYTES * group.num_rows // (group.total_byte_size + 1) + 1, 256)
                for batch in table.iter_batches(size, [index], use_threads=False):
                    file.weigh(file.line, batch.nbytes // max(batch.num_rows, 1))
                    for row in batch.to_pylist(maps_as_pydicts="strict"):
                        yield file.line, {k: _plain(v, kinds[k]) for k, v in row.items()}
                        file.line += 1
        except (pyarrow.ArrowException, ValueError, KeyError, OverflowError) as error:
            raise file.error(file.line, f"cannot be read as Parquet: {error}") from None
