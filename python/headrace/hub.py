"""From MODEL, a folder or a Hub id, to a folder."""

import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_object

INDEX = "model.safetensors.index.json"

# What an export carries over from its source, where the source has it.
SIDE_FILES = [
    "config.json",
    "generation_config.json",
    "tokenizer.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "chat_template.jinja",
    "vocab.json",
    "merges.txt",
    "tokenizer.model",
]


class ModelSource:
    """A model whose config the engine supports. Weights are downloaded only when asked for."""

    def __init__(self, name: str | os.PathLike[str], config_will_do: bool = False) -> None:
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))  # noqa: PTH111
        self._on_hub = not self.folder.exists() and bool(
            re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name)
        )
        if config_will_do and self.folder.is_file():
            self.config, self.folder = self.folder, self.folder.parent
        else:
            self._find_folder()
            self.config = self.folder / "config.json"
        self.shape = _engine.ModelShape(self.config)

    def _find_folder(self) -> None:
        if self.name.endswith(".json") and not self.folder.exists():
            raise InputError(f"{self.name}: no such file")
        if self._on_hub:
            self.folder = self._fetch_side_files()
        elif not self.folder.is_dir():
            cause = (
                "a file, but MODEL is the folder around it"
                if self.folder.exists()
                else "no such folder"
            )
            raise InputError(f"{self.name}: {cause}")
        if not (self.folder / "config.json").exists():
            raise InputError(f"{self.name}: no config.json, so this is not a Hugging Face model")

    def fetch_weights(self) -> None:
        if self._on_hub:
            from huggingface_hub import hf_hub_download

            shards = read_object(self.folder / INDEX).get("weight_map")
            names = {str(name) for name in shards.values()} if isinstance(shards, dict) else set()
            for name in sorted(names) or ["model.safetensors"]:
                # The snapshot's name is its commit, which keeps weights and config together.
                with explaining_failures(self.name):
                    hf_hub_download(self.name, name, revision=self.folder.name)

    def _fetch_side_files(self) -> Path:
        from huggingface_hub import snapshot_download
        from huggingface_hub.utils.tqdm import tqdm

        class Silent(tqdm):
            def __init__(self, *arguments: Any, **options: Any) -> None:
                super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

        with explaining_failures(self.name):
            files = [*SIDE_FILES, INDEX]
            return Path(snapshot_download(self.name, allow_patterns=files, tqdm_class=Silent))


@contextmanager
def explaining_failures(name: str, local: str = "folder", kind: str = "model") -> Iterator[None]:
    from huggingface_hub import errors

    try:
        yield
    except InputError:
        raise
    except errors.GatedRepoError:
        raise InputError(
            f"{name}: this {kind} is gated\n"
            "  Accept its terms on its page at the Hugging Face Hub, then run `hf auth login`."
        ) from None
    except errors.RepositoryNotFoundError:
        raise InputError(
            f"{name}: no such {local}, and no such {kind} on the Hugging Face Hub\n"
            "  If it is private, run `hf auth login`."
        ) from None
    except Exception as error:  # The client's failures share no narrower base.
        if kind == "model" and isinstance(error, errors.RemoteEntryNotFoundError):
            raise InputError(
                f"{name}: this model has no weights in the safetensors format"
            ) from None
        cause = (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]
        raise InputError(
            f"{name}: no such {local}, and the download from the Hugging Face Hub failed\n  {cause}"
        ) from None
