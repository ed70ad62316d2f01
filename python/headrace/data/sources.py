"""From DATA, which names files, folders and Hub data sets, to files."""

import re
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from headrace.data.data_file import DataFile
from headrace.errors import InputError
from headrace.hub import explaining_failures, find_data_set
from headrace.options.common import Files

_ENDING = re.compile(
    r"\.(jsonl?|ndjson|csv|tsv|txt|parquet|xls[xm])(\.gz|\.gzip)?\Z", re.IGNORECASE
)
# A folder's files of these kinds may well be meant as data.
_UNREAD = re.compile(r"\.(xlsb?|ods|numbers|arrow|feather|zip|zst|bz2|xz)\Z", re.IGNORECASE)
_NOT_DATA = re.compile(r"\.|~\$|(readme|licen[cs]e|requirements|dataset_infos?)\.", re.IGNORECASE)
_SHEET = re.compile(r"(.+\.xls[xm]):([^:/]+)", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([\w.-]+))?(?::(\w+))?")
# The `datasets` library's words and its names of shards, and more words that people use.
_SPLIT = re.compile(
    r"(?<![a-z])(?:(?P<train>train|training)|(?P<validation>validation|validate|valid|val|dev)"
    r"|(?P<test>tests?|testing|evals?|evaluation|h[eo]ld[-_. ]?out))(?:set|data)?(?![a-z])"
)
_SHARD = re.compile(r"data/(\w+)-\d{5}-of-\d{5}")


TABLES = ("csv", "tsv", "xlsx")  # The containers whose cells are text, and never null.


def container_of(name: str) -> str:
    """A pipe has no telling name, and is taken for JSON."""
    found = _ENDING.search(named[1] if (named := _SHEET.fullmatch(name)) else name)
    return found[1].lower().replace("xlsm", "xlsx") if found else "json"


def _is_data(name: str) -> bool:
    return bool(_ENDING.search(name)) and not any(map(_NOT_DATA.match, name.split("/")))


def _split_of(name: str) -> str | None:
    """By the last word that names one."""
    if shard := _SHARD.match(name):
        return _split_of(shard[1]) if _SPLIT.fullmatch(shard[1]) else shard[1]
    words = re.sub("(?<=[a-z])(?=[A-Z])", " ", name).lower()
    return [None, *(word.lastgroup for word in _SPLIT.finditer(words))][-1]


def _by_split(names: list[str]) -> dict[str, list[str]]:
    """A workbook is left out beside a file of its name, which was most likely saved from it."""
    splits: dict[str, list[str]] = {}
    stems = {name: _ENDING.sub("", name) for name in sorted(filter(_is_data, names))}
    saved = {stem for name, stem in stems.items() if container_of(name) != "xlsx"}
    for name, stem in stems.items():
        if container_of(name) != "xlsx" or stem not in saved:
            splits.setdefault(_split_of(name) or "train", []).append(name)
    return splits


def _choose(origin: Path, noun: str, wanted: str | None, usual: str, among: dict[str, Any]) -> Any:
    if not among:
        raise InputError(
            f"{origin}: no JSONL, JSON, CSV, TSV, Parquet, .xlsx or .txt file is in it"
        )
    if wanted is None and len(among) == 1:
        return next(iter(among.values()))
    if (wanted or usual) not in among:
        cause = f'there is no {noun} "{wanted}"' if wanted else f"choose a {noun}"
        form = "ORG/NAME/SUBSET" if noun == "subset" else "DATA:SPLIT"
        raise InputError(f"{origin}: {cause}\n  Write {form}, with one of: {', '.join(among)}.")
    return among[wanted or usual]


def _declared_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    """As the `configs` of a data set's card give them."""
    from fsspec.utils import glob_translate  # type: ignore[import-untyped]

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    if not config.get("data_files"):
        return _by_split([name for name in names if name.startswith(folder)])
    splits: dict[str, list[str]] = {}
    for entry in listed(config["data_files"]):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        globs = [folder + pattern.removeprefix("./") for pattern in listed(entry["path"])]
        found = [n for glob in map(glob_translate, globs) for n in names if re.match(glob, n)]
        if found := list(filter(_is_data, found)):
            splits[entry["split"]] = list(dict.fromkeys(splits.get(entry["split"], []) + found))
    # A wide pattern for training may match the held-out files too.
    held_out = {n for s in splits if _split_of(s) in ("validation", "test") for n in splits[s]}
    if own := [name for name in splits.get("train", []) if name not in held_out]:
        splits["train"] = own
    return splits


def _hub_files(path: Path, options: Files, usual_split: str) -> list[DataFile]:
    from huggingface_hub import hf_hub_download

    repo, subset, split = _HUB_ID.findall(str(path))[0]
    with explaining_failures(repo, "file", "data set"):
        info = find_data_set(repo)
        names = sorted(sibling.rfilename for sibling in info.siblings or [])
        configs = (info.card_data and info.card_data.get("configs")) or [{}]
        subsets = {str(c.get("config_name", "default")): c for c in configs}
        usual = next((name for name, c in subsets.items() if c.get("default")), "default")
        splits = _declared_splits(_choose(path, "subset", subset or None, usual, subsets), names)
        chosen = _choose(path, "split", split or None, usual_split, splits)
        paths = [hf_hub_download(repo, n, repo_type="dataset", revision=info.sha) for n in chosen]
    return [DataFile(Path(p), f"{repo}/{n}", options) for n, p in zip(chosen, paths, strict=True)]


def local_files(path: Path, options: Files, usual_split: str) -> list[DataFile] | None:
    """None for a Hub data set."""
    name, _, part = (str(path), "", "") if path.exists() else str(path).rpartition(":")
    if name and (folder := Path(name)).is_dir():
        names = sorted(item.name for item in folder.iterdir() if not item.is_dir())
        split = _split_of(part) or part or None
        if usual_split == "train":  # Held-out files are not taken for want of others.
            split = split or "train"
        chosen = _choose(path, "split", split, usual_split, _by_split(names))
        files = [DataFile(folder / name, str(folder / name), options) for name in chosen]
        others = set(filter(_is_data, names)).union(filter(_UNREAD.search, names)) - set(chosen)
        if others:
            files[0].notes.append(f"not read from its folder: {', '.join(sorted(others))}")
        return files
    if path.exists():
        return [DataFile(path, str(path), options)]
    if _SHEET.fullmatch(str(path)) and Path(name).exists():
        return [DataFile(Path(name), str(path), options, sheet=part)]
    # A slip in a file's name should not become a request to the Hub.
    is_file = _is_data(path.name) or _UNREAD.search(path.name) or _SHEET.fullmatch(path.name)
    if _HUB_ID.fullmatch(str(path)) and not (is_file or Path(path.parts[0]).exists()):
        return None
    raise InputError(f"{path}: no such file")


def _without(held_out: list[DataFile], path: Path, files: list[DataFile]) -> list[DataFile]:
    """A file beside a workbook of its name was most likely saved from that."""
    books = [
        own.path.resolve().with_suffix("") for own in held_out if container_of(own.name) == "xlsx"
    ]
    out = [
        file.name
        for file in files
        if any(map(file.is_same, held_out))
        or (path.is_dir() and file.path.resolve().with_suffix("") in books)
    ]
    if not (kept := [file for file in files if file.name not in out]):
        raise InputError(
            f"{path}: this is held out by --eval-data, so it is never trained on\n"
            "  Leave it out of DATA, or hold out other rows."
        )
    if out:
        kept[0].notes.append(f"not trained on, as --eval-data holds it out: {', '.join(out)}")
    return kept


def find_files(data: Sequence[Path], options: Files, usual_split: str) -> list[DataFile]:
    """Those of --eval-data are kept out of the training data. No download precedes a wrong name."""
    local = [(path, local_files(path, options, usual_split)) for path in data]
    found = [(path, files or _hub_files(path, options, usual_split)) for path, files in local]
    held_out = getattr(options, "eval_data", None) if usual_split == "train" else None
    if held_out and [*map(Path.absolute, data)] == [held_out.absolute()] and held_out.is_file():
        # One file, named as both, can only mean that its own loss is wanted.
        found[0][1][0].notes.append("it is --eval-data too, so that loss is not a held-out one")
    elif held_out:
        own = find_files([held_out], options, "test")
        found = [(path, _without(own, path, files)) for path, files in found]
    return [file for _, files in found for file in files]
