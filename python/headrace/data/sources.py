"""From DATA, which names files, folders and Hub data sets, to files."""

import re
from collections.abc import Iterator, Sequence
from fnmatch import fnmatchcase
from pathlib import Path
from typing import Any

from headrace.data.data_file import DataFile
from headrace.errors import InputError
from headrace.hub import explaining_failures
from headrace.options.common import Files

_ENDING = re.compile(r"\.(jsonl?|ndjson|csv|tsv|txt|parquet)(\.gz|\.gzip)?\Z", re.IGNORECASE)
_NOT_DATA = re.compile(r"\.|~\$|(readme|licen[cs]e|requirements|dataset_infos?)\.", re.IGNORECASE)
_HUB_ID = re.compile(r"(\w[\w.-]*/[\w.-]+)(?:/([\w.-]+))?(?::(\w+))?")
_SPLITS = {"train": "train|training", "validation": "validation|valid|val|dev", "test": "test|eval"}


def container_of(name: str) -> str:
    """A pipe has no telling name, and is taken for JSON."""
    return found[1].lower() if (found := _ENDING.search(name)) else "json"


def _is_data(name: str) -> bool:
    return bool(_ENDING.search(name)) and not any(map(_NOT_DATA.match, name.split("/")))


def _split_of(name: str) -> str | None:
    words = re.findall("[a-z]+", name.lower())
    named = (split for w in words[::-1] for split in _SPLITS if w in _SPLITS[split].split("|"))
    return next(named, None)


def _by_split(names: list[str]) -> dict[str, list[str]]:
    splits: dict[str, list[str]] = {}
    for name in sorted(filter(_is_data, names)):
        splits.setdefault(_split_of(name) or "train", []).append(name)
    return splits


def _choose(origin: Path, noun: str, wanted: str | None, usual: str, among: dict[str, Any]) -> Any:
    if not among:
        raise InputError(f"{origin}: no JSONL, JSON, CSV, TSV, Parquet or .txt file is in it")
    if wanted is None and len(among) == 1:
        return next(iter(among.values()))
    if (wanted or usual) not in among:
        cause = f'there is no {noun} "{wanted}"' if wanted else f"choose a {noun}"
        form = "ORG/NAME/SUBSET" if noun == "subset" else "DATA:SPLIT"
        raise InputError(f"{origin}: {cause}\n  Write {form}, with one of: {', '.join(among)}.")
    return among[wanted or usual]


def _declared_splits(config: dict[str, Any], names: list[str]) -> dict[str, list[str]]:
    """As the `configs` of a data set's card give them."""

    def listed(value: Any) -> list[Any]:
        return value if isinstance(value, list) else [value]

    folder = f"{config['data_dir'].strip('/')}/" if config.get("data_dir") else ""
    if not config.get("data_files"):
        return _by_split([name for name in names if name.startswith(folder)])
    splits: dict[str, list[str]] = {}
    for entry in listed(config["data_files"]):
        entry = entry if isinstance(entry, dict) else {"split": "train", "path": entry}
        for pattern in listed(entry["path"]):
            glob = folder + pattern.removeprefix("./").replace("**/", "*")
            for name in sorted(n for n in names if fnmatchcase(n, glob) and _is_data(n)):
                splits.setdefault(entry["split"], []).append(name)
    return splits


def _hub_files(path: Path, options: Files, usual_split: str) -> Iterator[DataFile]:
    from huggingface_hub import dataset_info, hf_hub_download

    repo, subset, split = _HUB_ID.findall(str(path))[0]
    with explaining_failures(repo, "file", "data set"):
        info = dataset_info(repo)
        names = [sibling.rfilename for sibling in info.siblings or []]
        configs = (info.card_data and info.card_data.get("configs")) or [{}]
        subsets = {str(c.get("config_name", "default")): c for c in configs}
        usual = next((name for name, c in subsets.items() if c.get("default")), "default")
        splits = _declared_splits(_choose(path, "subset", subset or None, usual, subsets), names)
    for name in _choose(path, "split", split or None, usual_split, splits):
        with explaining_failures(repo, "file", "data set"):
            local = hf_hub_download(repo, name, repo_type="dataset", revision=info.sha)
        yield DataFile(Path(local), f"{repo}/{name}", options)


def local_files(path: Path, options: Files, usual_split: str) -> list[DataFile] | None:
    """None for a Hub data set."""
    name, _, split = (str(path), "", "") if path.exists() else str(path).rpartition(":")
    if name and (folder := Path(name)).is_dir():
        splits = _by_split([item.name for item in folder.iterdir() if not item.is_dir()])
        chosen = _choose(path, "split", _split_of(split) or split or None, usual_split, splits)
        files = [DataFile(folder / name, str(folder / name), options) for name in chosen]
        if others := [name for names in splits.values() if names != chosen for name in names]:
            files[0].notes.append(f"its folder's other splits are not read: {', '.join(others)}")
        return files
    if path.exists():
        return [DataFile(path, str(path), options)]
    # A slip in a file's name should not become a request to the Hub.
    if _HUB_ID.fullmatch(str(path)) and not (_is_data(path.name) or Path(path.parts[0]).exists()):
        return None
    raise InputError(f"{path}: no such file")


def find_files(data: Sequence[Path], options: Files, usual_split: str) -> Iterator[DataFile]:
    """Each file of a Hub data set is downloaded when its turn comes."""
    for path, files in [(path, local_files(path, options, usual_split)) for path in data]:
        yield from files or _hub_files(path, options, usual_split)
