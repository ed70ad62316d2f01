"""From MODEL, a folder or a Hub id, to a folder."""

import copy
import os
import re
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from contextvars import ContextVar
from pathlib import Path
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_object
from headrace.media.processor import Processor
from headrace.options.common import Adapted, Images, Source
from headrace.options.declaring import flag_of
from headrace.report.console import log_line
from headrace.text.codec import NAMED_TEMPLATES, Codec

if TYPE_CHECKING:
    from huggingface_hub import DatasetInfo

INDEX = "model.safetensors.index.json"
ADAPTER_CONFIG = "adapter_config.json"

# A multimodal model's.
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
    "normalizer.json",
    "modules.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    "1_Pooling/config.json",
    *PROCESSOR_FILES,
]
# By a model's task: what it does, and where.
_USES = {
    "generate": "generates text\n  Use `headrace generate`, `chat`, `batch` or `serve`.",
    "transcribe": "transcribes speech\n  Use `headrace transcribe`, or `headrace serve`.",
    "embed": "embeds texts\n  Use `headrace serve`, and its /v1/embeddings.",
}
_HUB_ID = re.compile(r"(\w[\w.-]*(?:/[\w.-]+)?)((?:/\w[\w.-]*)*)(?:@(\S+))?")
_commits: ContextVar[dict[str, str]] = ContextVar("commits")


@contextmanager
def pinned_to(commits: dict[str, str]) -> Iterator[None]:
    """In the block, the Hub is read at these commits. Those of other repositories are added."""
    token = _commits.set(commits)
    try:
        yield
    finally:
        _commits.reset(token)


class _Found(NamedTuple):
    folder: Path
    # The rest is empty for a local folder.
    repository: str = ""
    subfolder: str = ""  # With a slash at its end.
    commit: str = ""


class ModelSource:
    """A model whose config the engine supports. Weights are downloaded only when asked for.

    An adapter may stand for the model under it, with itself applied.
    """

    def __init__(
        self,
        name: str | os.PathLike[str],
        options: Source | None = None,
        config_will_do: bool = False,
        check_config: Callable[[Path], None] | None = None,
    ) -> None:
        """`options` are the command's, if there is one. `check_config` may refuse it first."""
        self.name = self.base_name = os.fspath(name)
        self.adapter: Path | None = None
        self._images = options if isinstance(options, Images) else Images()
        revision = options.revision if options else None
        if revision and _local(self.name).exists():
            raise InputError(f"--revision is for a Hub id, but {self.name} is on this machine")
        if revision and "@" in self.name:
            raise InputError(f"--revision: {self.name} names its revision already")
        if config_will_do and (path := _local(self.name)).is_file():
            self.config, self._found = path, _Found(path.parent)
        else:
            self._found = _find(self.name, revision or _revision_of_adapters(self.name, options))
            if (self.folder / ADAPTER_CONFIG).exists():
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
        if self.adapter:  # With its weights, now that they are of use.
            self.adapter = _find_adapter(self.name, revision)

    def need(self, *tasks: str) -> None:
        """Refuses a model whose task is none of these: generate, transcribe or embed."""
        if self.shape.task not in tasks:
            raise InputError(f"{self.name}: this model only {_USES[self.shape.task]}")

    def _find_base(self) -> None:
        self.adapter = self.folder
        # As in Transformers, a local model with an adapter in its folder is that adapter's base.
        weights = [self.folder / name for name in ("model.safetensors", INDEX)]
        if not self.commit and any(map(Path.exists, weights)):
            return
        base, revision = _base_of(self.adapter)
        remedy = f"Name the model as MODEL, and give --adapter {self.name}."
        if not base:
            raise InputError(f"{self.name}: this adapter does not name its model\n  {remedy}")
        try:
            self.base_name, self._found = base, _find(base, revision)
        except InputError as error:
            raise InputError(f"{self.name}: this adapter is for {error}\n  {remedy}") from None

    def with_adapter(self, name: str) -> "ModelSource":
        adapted = copy.copy(self)
        adapted.adapter = _find_adapter(name)
        named, revision = _base_of(adapted.adapter)
        if named == self.lasting_name and self.commit and re.fullmatch("[0-9a-f]{40}", revision):
            named += "" if revision == self.commit else f"@{revision}"
        if Path(named).name.lower() not in f"{self.base_name} {self.folder.absolute()}".lower():
            text = f"{name} was trained on {named}, which may be another model"
            log_line("warning", text)
        return adapted

    @property
    def folder(self) -> Path:
        return self._found.folder

    @property
    def commit(self) -> str:
        """Of the model without its adapter. A local one has none."""
        return self._found.commit

    def codec(self, template: Path | None) -> Codec:
        """With that chat template, if it is given."""
        lone = self.file("chat_template.jinja")
        template = template or (None if lone.parent == self.text_folder else lone)
        flags = self._images
        processor = Processor(self, flags.max_image_pixels, flags.split_images)
        for name, can in (("max_image_pixels", "takes_any_size"), ("split_images", "splitting")):
            if flags.flagged(name) and not getattr(processor.family, can):
                raise InputError(f"{flag_of(name)} has no effect on what this model takes")
        return Codec(self.text_folder, template, self.file("chat_template.json"), processor)

    @property
    def lasting_name(self) -> str:
        """Of the model without its adapter, from any working folder."""
        return self.base_name.partition("@")[0] if self.commit else str(self.folder.absolute())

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
        _fetch_weights(self.base_name, self._found)


def _fetch_weights(model: str, found: _Found) -> None:
    if found.commit:
        from huggingface_hub import hf_hub_download

        shards = read_object(found.folder / INDEX).get("weight_map")
        names = {str(name) for name in shards.values()} if isinstance(shards, dict) else set()
        for name in sorted(names) or ["model.safetensors"]:
            with explaining_failures(model):
                hf_hub_download(found.repository, found.subfolder + name, revision=found.commit)


def find_folder(name: str | os.PathLike[str], with_weights: bool = True) -> Path:
    """Of a model, whether or not the engine can run it alone."""
    found = _find(name := os.fspath(name))
    if not (found.folder / "config.json").exists():
        raise InputError(f"{name}: no config.json, so this is not a Hugging Face model")
    if with_weights:
        _fetch_weights(name, found)
    return found.folder


def _local(name: str) -> Path:
    return Path(os.path.expanduser(name))  # noqa: PTH111


def _hint_of_run(name: str) -> str:
    made = Path(name, "model")
    return f"\n  What this run made is {made}." if Path(name, "result.json").exists() else ""


def _base_of(adapter: Path) -> tuple[str, str]:
    """The model that it names, and its revision. Either may be empty."""
    config = read_object(adapter / ADAPTER_CONFIG)
    values = [config.get(key) for key in ("base_model_name_or_path", "revision")]
    name, revision = (text if isinstance(text, str) and "\0" not in text else "" for text in values)
    return name, revision


def _revision_of_adapters(model: str, options: Source | None) -> str | None:
    """That of the first --adapter which names this model and a revision of it."""
    names = (options.adapter or {}).values() if isinstance(options, Adapted) else []
    bases = (_base_of(_find(name).folder) for name in names if not _local(name).is_file())
    return next((revision for base, revision in bases if base == model and revision), None)


def _find(name: str, revision: str | None = None, more_files: Sequence[str] = ()) -> _Found:
    """What is on the Hub comes without its weights."""
    folder = _local(name)
    if folder.is_dir():
        return _Found(folder)
    if folder.exists():
        raise InputError(f"{name}: a file, but MODEL is the folder around it")
    if name.endswith(".json"):
        raise InputError(f"{name}: no such file")
    # A slip in a long path should not become a request to the Hub.
    if not (parts := _HUB_ID.fullmatch(name)) or (parts[2] and Path(folder.parts[0]).exists()):
        raise InputError(f"{name}: no such folder")
    from huggingface_hub import snapshot_download
    from huggingface_hub.utils.tqdm import tqdm

    class Silent(tqdm):
        def __init__(self, *arguments: Any, **options: Any) -> None:
            super().__init__(*arguments, **options | {"disable": True})  # type: ignore[no-untyped-call]

    repository, subfolder = parts[1], f"{parts[2]}/".lstrip("/")
    revision = parts[3] or revision or "main"
    files = [*SIDE_FILES, f"{NAMED_TEMPLATES}/*.jinja", INDEX, ADAPTER_CONFIG, *more_files]
    commits, key = _commits.get({}), f"{repository}@{revision}"
    revision = commits.get(key, revision)
    with explaining_failures(name if revision == "main" else f"{repository}{parts[2]}@{revision}"):
        snapshot = snapshot_download(
            repository,
            revision=revision,
            allow_patterns=[subfolder + file for file in files],
            tqdm_class=Silent,
        )
    commits[key] = Path(snapshot).name  # The client names a snapshot by its commit.
    return _Found(Path(snapshot, subfolder), repository, subfolder, commits[key])


def find_data_set(repository: str) -> "DatasetInfo":
    """Its files are to be read at the `sha` of the result."""
    from huggingface_hub import dataset_info

    commits, key = _commits.get({}), f"datasets/{repository}@main"
    info = dataset_info(repository, revision=commits.get(key))
    commits[key] = info.sha or "main"
    return info


def _find_adapter(name: str, revision: str | None = None) -> Path:
    if _local(name).is_file():
        raise InputError(f"{name}: a file, but an adapter is the folder around it")
    folder = _find(name, revision, ["adapter_model.safetensors"]).folder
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
    except errors.RevisionNotFoundError:
        raise InputError(
            f"{name}: this {kind} has no such branch, tag or commit on the Hugging Face Hub"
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
