"""A graph's folder. Python finds each table's form, and the engine takes its rows."""

import csv
import io
import itertools
import os
import re
import unicodedata
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.data.data_file import BLOCK_CHARACTERS, DataFile
from headrace.data.sources import container_of
from headrace.data.tables import Start, read_head, sheet_table
from headrace.errors import InputError
from headrace.options.training import GraphOptions
from headrace.text.messages import show

_NODE = "node id node_id name entity"
# For each file, the names that each column may have. The first is its own.
_COLUMNS = {
    "nodes": [_NODE],
    "edges": ["source src from head subject", "relation rel edge_type predicate type"],
    "labels": [_NODE, "label class y category", "split set subset"],
}
_COLUMNS["edges"].append("target dst to tail object destination")
_OPTIONAL = ("relation", "split")
_TABLES = (".csv", ".tsv", ".csv.gz", ".tsv.gz")
_ARRAYS = (".npy", ".npz", ".pt", ".safetensors")
_NUMBER = re.compile(r"\s*[-+]?\d[\d.]*([eE][-+]?\d+)?\s*")
_composed = partial(unicodedata.normalize, "NFC")


@dataclass
class GraphFolder:
    edges: Path
    labels: Path
    nodes: Path | None
    features: Path | None


def find_graph(folder: Path) -> GraphFolder:
    if not folder.is_dir():
        cause = "not a folder" if folder.exists() else "no such folder"
        raise InputError(f"{folder}: {cause}\n  DIR holds edges.csv and labels.csv.")
    present = sorted(folder.iterdir())

    def find(stem: str, endings: tuple[str, ...]) -> Path | None:
        found = [path for path in present if path.name.lower() in [stem + end for end in endings]]
        if len(found) > 1:
            raise InputError(f"{folder}: it has both {found[0].name} and {found[1].name}")
        return found[0] if found else None

    edges, labels, nodes = (
        find(stem, _TABLES) or find(stem, (".xlsx",)) for stem in ("edges", "labels", "nodes")
    )
    if edges is None or labels is None:
        missing = "edges.csv, of source,target" if labels else "labels.csv, of node,label,split"
        raise InputError(f"{folder}: it has no {missing}")
    features = find("features", (".npy", ".safetensors"))
    if not features and (others := [path for path in present if path.stem.lower() == "features"]):
        raise InputError(f"{others[0]}: features are read from features.npy\n  Use numpy.save.")
    return GraphFolder(edges, labels, nodes, features)


def _place_columns(file: DataFile, kind: str, start: Start) -> _engine.Columns:
    _, line, cells = start
    if not cells:
        raise InputError(f"{file.name}: the file is empty")
    names = [cell.strip(" #\t").lower() for cell in cells]
    wanted = [spellings.split() for spellings in _COLUMNS[kind]]
    places = [next((names.index(n) for n in own if n in names), None) for own in wanted]
    header = [cell.strip() for cell in cells]
    needed = [own[0] for own in wanted if own[0] not in _OPTIONAL]
    # A third number of an edge could be its relation, its target or a weight.
    is_plain = len(cells) == len(needed) or (kind, len(cells)) == ("labels", 3)
    if is_plain and places == [None] * len(wanted) and _NUMBER.fullmatch(cells[0]):
        file.notes.append(f"there is no header, so the columns are taken as {','.join(needed)}")
        order = needed if len(cells) == len(needed) else [own[0] for own in wanted]
        places = [order.index(own[0]) if own[0] in order else None for own in wanted]
        header = []
    for own, place in zip(wanted, places, strict=True):
        if place is None and own[0] in needed:
            raise file.error(
                line,
                f"no column is named {show(own[0])}, in {show(','.join(cells))}\n"
                f"  Start with a header, such as {','.join(own[0] for own in wanted)}, and put "
                "commas or tabs between cells.",
            )
        if header and place is not None and names.count(names[place]) > 1:
            raise file.error(line, f"two columns are named {show(names[place])}")
    if header and (others := [n for at, n in enumerate(names) if n and at not in places]):
        file.notes.append(f"not used: the column {', '.join(map(show, others[:8]))}")
    return _engine.Columns([*places, None, None][:3], len(cells), header)


def _may_be_cut(path: Path) -> bool:
    """Only the last line's ending tells. A packed file's own check does better."""
    if path.suffix.lower() in (".gz", ".xlsx") or not path.is_file():
        return False
    with path.open("rb") as file:
        file.seek(-min(path.stat().st_size, 8), os.SEEK_END)
        return not file.read().rstrip(b"\0\x1a").endswith((b"\n", b"\r"))


@contextmanager
def _naming(file: DataFile, line: Callable[[], int]) -> Iterator[None]:
    """An error within the block gets the file's name and the line."""
    try:
        yield
    except csv.Error as error:
        raise file.error(line(), f"a quoted cell does not end where it should ({error})") from None
    except InputError as error:
        has_place = str(error).startswith(f"{file.name}:")
        raise error if has_place else file.error(line(), str(error)) from None


@contextmanager
def _sheet_rows(file: DataFile, kind: str) -> Iterator[tuple[Iterator[list[str]], _engine.Columns]]:
    def below_start() -> Iterator[list[str]]:
        for file.line, cells in rows:
            if file.line < start.line:
                file.notes.append(f"line {file.line} is above the table")
            else:
                yield list(map(_composed, cells))

    with sheet_table(file) as (start, rows), _naming(file, lambda: file.line):
        yield below_start(), _place_columns(file, kind, start)


@contextmanager
def _text_rows(file: DataFile, kind: str) -> Iterator[tuple[Iterator[list[str]], _engine.Columns]]:
    with file.open_text() as text:
        head, start = read_head(file, text)
        columns, above = _place_columns(file, kind, start), start.line - 1
        if fault := file.text_fault(1, "".join(head)):
            raise fault
        file.notes += [f"line {n + 1} is above the table" for n in range(above) if head[n].strip()]
        blocks = iter(lambda: file.take(text, BLOCK_CHARACTERS), "")
        blocks = map(_composed, itertools.chain(head[above:], blocks))
        lines = itertools.chain.from_iterable(map(io.StringIO, blocks))
        reader = csv.reader(lines, delimiter=start.delimiter, strict=True, skipinitialspace=True)
        with _naming(file, lambda: above + reader.line_num):
            yield reader, columns


def read_graph(
    run: _engine.GraphRun, folder: GraphFolder, options: GraphOptions, note: Callable[[str], None]
) -> None:
    def read(path: Path, kind: str, take: Callable[..., Any], *more: Any) -> Any:
        known = frozenset(" ".join(_COLUMNS[kind]).split())
        file = DataFile(path, str(path), options, template_columns=known)
        opened = _sheet_rows if container_of(path.name) == "xlsx" else _text_rows
        with opened(file, kind) as (rows, columns):
            result = take(rows, columns, *more)
        if not result:
            raise InputError(f"{path}: the file has only a header")
        if _may_be_cut(path):
            file.notes.append("its last line has no ending, so check that the file is whole")
        notes.update(dict.fromkeys(f"{path.name}: {text}" for text in file.notes))
        return result

    notes: dict[str, None] = {}
    if folder.nodes:
        read(folder.nodes, "nodes", run.add_nodes, folder.nodes.name)
        run.check_list()
    elif folder.features:
        rows = run.feature_rows()
        listed, numbered = read(folder.labels, "labels", _engine.count_row_numbers, rows)
        # If most ids are row numbers, the rest are mistakes, or they count from 1.
        if listed == rows and numbered <= rows // 2:
            read(folder.labels, "labels", run.add_nodes, folder.labels.name)
            notes[f"the rows of {folder.features.name} are taken in the order of the labels"] = None
    read(folder.edges, "edges", run.add_edges)
    read(folder.labels, "labels", run.add_labels)
    try:
        run.finish()
    except InputError as error:
        raise InputError(f"{folder.labels.parent}: {error}") from None
    if not folder.features:
        arrays = sorted(path for path in folder.edges.parent.iterdir() if path.suffix in _ARRAYS)
        notes |= {f"{path.name} is not used: features go in features.npy": None for path in arrays}
    for text in (*notes, *run.doubts()):
        note(text)
