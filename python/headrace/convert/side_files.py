"""The files of an exported model or adapter other than its weights."""

import json
from typing import Any

from headrace.errors import InputError
from headrace.files import read_model_config, read_object
from headrace.hub import SIDE_FILES, ModelSource
from headrace.text.codec import NAMED_TEMPLATES, Codec

DTYPES = {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}
_TOKEN_KEYS = ["bos_token_id", "eos_token_id", "pad_token_id"]


def _dump(value: dict[str, Any]) -> bytes:
    return (json.dumps(value, indent=2, ensure_ascii=False) + "\n").encode(
        errors="backslashreplace"
    )


def _generation_config(source: ModelSource) -> dict[str, Any]:
    config = read_model_config(source.config)
    tokens = {key: config[key] for key in _TOKEN_KEYS if config.get(key) is not None}
    return tokens | read_object(source.file("generation_config.json"))


def _end_ids(generation: dict[str, Any]) -> list[Any]:
    listed = generation.get("eos_token_id")
    return listed if isinstance(listed, list) else [] if listed is None else [listed]


def new_end_ids(source: ModelSource, codec: Codec) -> list[int]:
    """Those that the data's turns ended with, and that the model does not stop at yet."""
    return sorted(codec.used_end_ids.difference(_end_ids(_generation_config(source))))


def side_files(
    source: ModelSource, precision: str, codec: Codec, of_adapter: bool = False
) -> dict[str, bytes]:
    """For after the data is read, when the codec knows the template and end tokens it used."""
    try:
        paths = {name: source.file(name) for name in SIDE_FILES}
        named = sorted(source.text_folder.glob(f"{NAMED_TEMPLATES}/*.jinja"))
        if codec.template_to_save() is None:
            paths |= {f"{NAMED_TEMPLATES}/{path.name}": path for path in named}
        files = {name: path.read_bytes() for name, path in paths.items() if path.exists()}
    except OSError as error:
        raise InputError(f"{error.filename}: {error.strerror}") from None

    types = dict.fromkeys(["dtype", "torch_dtype"], DTYPES[precision])
    config = read_object(source.config) | types
    if isinstance(inner := config.get("text_config"), dict):
        inner |= {key: name for key, name in types.items() if key in inner}
    files["config.json"] = _dump(config)
    if of_adapter:
        del files["config.json"]  # With it, the folder would pass for a whole model.

    generation = _generation_config(source)
    if missing := new_end_ids(source, codec):
        generation["eos_token_id"] = _end_ids(generation) + missing
    # With this key, Transformers may prefer config.json's tokens to these.
    generation.pop("_from_model_config", None)
    files["generation_config.json"] = _dump(generation)

    changed = codec.files.for_export(lambda: codec.named_tokens)
    if (template := codec.template_to_save()) is not None:
        files["chat_template.jinja"] = template.encode()
        files.pop("chat_template.json", None)  # A processor would prefer it.
        name = "tokenizer_config.json"
        changed[name] = changed.get(name, read_object(source.file(name))) | {
            "chat_template": template
        }
    return files | {name: _dump(value) for name, value in changed.items()}
