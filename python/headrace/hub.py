"""From MODEL, a folder or a Hub id, to a folder."""

import os
import re
from pathlib import Path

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

    def __init__(self, name: str | os.PathLike[str]) -> None:
        self.name = os.fspath(name)
        self.folder = Path(os.path.expanduser(self.name))  # noqa: PTH111
        self._on_hub = not self.folder.exists() and bool(re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", self.name))
        if self._on_hub:
            self.folder = self._download([*SIDE_FILES, INDEX])
        elif not self.folder.is_dir():
            cause = "a file, but MODEL is the folder around it" if self.folder.exists() else "no such folder"
            raise InputError(f"{self.name}: {cause}")
        if not (self.folder / "config.json").exists():
            raise InputError(f"{self.name}: no config.json, so this is not a Hugging Face model")
        self.shape = _engine.ModelShape(self.folder / "config.json")

    def fetch_weights(self) -> None:
        if self._on_hub:
            shards = read_object(self.folder / INDEX).get("weight_map")
            names = {str(name) for name in shards.values()} if isinstance(shards, dict) else set()
            # The snapshot's name is its commit, which keeps the weights and the config together.
            self._download(sorted(names) or ["model.safetensors"], revision=self.folder.name)

    def _download(self, files: list[str], revision: str | None = None) -> Path:
        from huggingface_hub import errors, snapshot_download

        try:
            return Path(snapshot_download(self.name, revision=revision, allow_patterns=files))
        except errors.GatedRepoError:
            raise InputError(
                f"{self.name}: this model is gated\n"
                f"  Accept its terms at https://huggingface.co/{self.name}, then run `hf auth login`."
            ) from None
        except errors.RepositoryNotFoundError:
            raise InputError(
                f"{self.name}: no such folder, and no such model on the Hugging Face Hub\n"
                "  If it is private, run `hf auth login`."
            ) from None
        except Exception as error:  # The client's failures share no narrower base.
            cause = (str(error.__cause__ or error).strip() or repr(error)).splitlines()[0]
            raise InputError(
                f"{self.name}: no such folder, and the download from the Hugging Face Hub failed\n"
                f"  {cause}"
            ) from None
