"""From MODEL, a folder or a Hub id, to a folder."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_object
from headrace.report.console import make_console, print_line
from headrace.text.codec import Codec

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

# A multimodal model's. Only the template is read here.
PROCESSOR_FILES = [
    "chat_template.json",
    "processor_config.json",
    "preprocessor_config.json",
    "video_preprocessor_config.json",
    "audio_tokenizer_config.json",
]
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
    *PROCESSOR_FILES,
]


class ModelSource:
    """A model whose config the engine supports. Weights are downloaded only when asked for.

    An adapter may stand for the model under it, with itself applied.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        config_will_do: bool = False,
        check_config: Callable[[Path], None] | None = None,
    ) -> None:
        """`check_config` may refuse it before the engine does."""
        self.name = self.base_name = os.fspath(name)
        self.adapter: Path | None = None
        if config_will_do and (path := _local(self.name)).is_file():
            self.config, self.folder, self._on_hub = path, path.parent, False
        else:
            self.folder, self._on_hub = _find_folder(self.name)
            weights = [self.folder / name for name in ("model.safetensors", INDEX)]
            if (self.folder / ADAPTER_CONFIG).exists() and not any(map(Path.exists, weights)):
                self._find_base()
            self.config = self.folder / "config.json"
            if not self.config.exists():
                raise InputError(
                    f"{self.base_name}: no config.json, so this is not a Hugging Face model"
                    + _hint_of_run(self.base_name)
                )
        if check_config:
            check_config(self.config)
        self.shape = _engine.ModelShape(self.config)
        if self.adapter:
            self.adapter = find_adapter(self.name)  # With its weights, now that they are of use.

    def _find_base(self) -> None:
        self.adapter = self.folder
        base = read_object(self.adapter / ADAPTER_CONFIG).get("base_model_name_or_path")
        remedy = f"Name the model as MODEL, and give --adapter {self.name}."
        if not base or not isinstance(base, str) or "\0" in base:
            raise InputError(f"{self.name}: this adapter does not name its model\n  {remedy}")
        try:
            self.base_name, (self.folder, self._on_hub) = base, _find_folder(base)
        except InputError as error:
            raise InputError(f"{self.name}: this adapter is for {error}\n  {remedy}") from None

    def with_adapter(self, name: str) -> "ModelSource":
        adapted = copy.copy(self)
        adapted.adapter = find_adapter(name)
        named = str(
            read_object(adapted.adapter / ADAPTER_CONFIG).get("base_model_name_or_path") or ""
        )
        own = f"{self.base_name} {self.folder.absolute()}".lower()
        if Path(named).name.lower() not in own:
            text = f"{name} was trained on {named}, which may be another model"
            print_line(make_console(stderr=True), "warning", text)
        return adapted

    def codec(self, template: Path | None) -> Codec:
        """With that chat template, if it is given."""
        lone = self.file("chat_template.jinja")
        template = template or (None if lone.parent == self.text_folder else lone)
        return Codec(self.text_folder, template, self.file("chat_template.json"))

    @property
    def lasting_name(self) -> str:
        """Of the model without its adapter, from any working folder."""
        return self.base_name if self._on_hub else str(self.folder.absolute())

    @property
    def text_folder(self) -> Path:
        """Of the tokenizer and the chat template, which an adapter may bring along."""
        brings = self.adapter and (self.adapter / "tokenizer.json").exists()
        return self.adapter if self.adapter and brings else self.folder

    def file(self, name: str) -> Path:
        """One of SIDE_FILES. It may not exist."""
        each_own = ["generation_config.json", *PROCESSOR_FILES]
        if (
            name in (*each_own, "chat_template.jinja")
            and self.adapter
            and (self.adapter / name).exists()
        ):
            return self.adapter / name
        return (self.folder if name in (*each_own, "config.json") else self.text_folder) / name

    def fetch_weights(self) -> None:
        if self._on_hub:
            from huggingface_hub import hf_hub_download

            shards = read_object(self.folder / INDEX).get("weight_map")
            names = {str(name) for name in shards.values()} if isinstance(shards, dict) else set()
            for name in sorted(names) or ["model.safetensors"]:
                # The snapshot's name is its commit, which keeps weights and config together.
                with explaining_failures(self.base_name):
                    hf_hub_download(self.base_name, name, revision=self.folder.name)


def _local(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _hint_of_run(name: str) -> str:
    made = Path(name, "model")
    return f"\n  What this run made is {made}." if Path(name, "result.json").exists() else ""


def _find_folder(name: str, more_files: Sequence[str] = ()) -> tuple[Path, bool]:
    """Also whether it is from the Hub, and then has no weights yet."""
    folder = _local(name)
    if folder.is_dir():
        return folder, False
    if folder.exists():
        raise InputError(f"{name}: a file, but MODEL is the folder around it")
    if name.endswith(".json"):
        raise InputError(f"{name}: no such file")
    if not re.fullmatch(r"\w[\w.-]*(/[\w.-]+)?", name):
        raise InputError(f"{name}: no such folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    with explaining_failures(name):
        files = [*SIDE_FILES, INDEX, ADAPTER_CONFIG, *more_files]
        return Path(snapshot_download(name, allow_patterns=files, tqdm_class=Silent)), True


def find_adapter(name: str) -> Path:
    if _local(name).is_file():
        raise InputError(f"{name}: a file, but an adapter is the folder around it")
    folder, _ = _find_folder(name, ["adapter_model.safetensors"])
    if not (folder / ADAPTER_CONFIG).exists():
        hint = _hint_of_run(name)
        raise InputError(f"{name}: no {ADAPTER_CONFIG}, so this is not a PEFT adapter{hint}")
    return folder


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
