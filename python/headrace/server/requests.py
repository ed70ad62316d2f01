"""From the body of a request to prompts and settings."""

from dataclasses import dataclass
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from headrace.data.messages import show
from headrace.inference.loaded import Variant
from headrace.inference.prompts import Prompt
from headrace.inference.settings import (
    ChatFields,
    Fields,
    SettingError,
    Settings,
    TokenId,
    TopCount,
    checked,
)
from headrace.server.errors import ApiError

MAX_CHOICES = 256
LEAST_TOKENIZE_LIMIT = 65536
# It must not seem as if these had been followed.
_UNSUPPORTED = (
    "suffix",
    "functions",
    "function_call",
    "audio",
    "web_search_options",
    "min_tokens",
    "continue_final_message",
)

# By each name that a request may give: the one to answer with, and what it stands for.
Served = dict[str, tuple[str, Variant]]
Ids = Annotated[list[TokenId], Field(fail_fast=True)]


class _StreamOptions(Fields):
    include_usage: bool = False


class _Schema(Fields):
    schema_: Annotated[dict[str, Any], Field(alias="schema")]


class _ResponseFormat(Fields):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None  # As in llama.cpp.


class _Common(Fields):
    stream: bool = False
    stream_options: _StreamOptions | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: dict[Literal["json", "regex", "choice", "grammar"], Any] | None = None
    return_token_ids: bool = False


class _Text(Fields):
    prompt: (
        str
        | Ids
        | Annotated[list[str], Field(fail_fast=True)]
        | Annotated[list[Ids], Field(fail_fast=True)]
    )


class _Chat(ChatFields):
    logprobs: bool = False
    top_logprobs: TopCount | None = None


class _Tokenize(Fields):
    prompt: str
    add_special_tokens: bool = True


class _Detokenize(Fields):
    tokens: Ids


@dataclass
class Order:
    """What one request asks for."""

    name: str
    variant: Variant
    is_chat: bool
    prompts: list[Prompt]
    settings: Settings
    streams: bool
    streams_usage: bool
    returns_ids: bool


def _parse(body: bytes) -> dict[str, Any]:
    try:
        fields = from_json(body.removeprefix(b"\xef\xbb\xbf"), allow_inf_nan=False)
    except ValueError as error:
        raise SettingError(f"the body is not valid JSON: {error}") from None
    if not isinstance(fields, dict):
        raise SettingError("the body must be a JSON object")
    for name in filter(fields.get, _UNSUPPORTED):
        raise SettingError(f"{name}: not supported", name)
    return fields


def find_model(served: Served, name: Any) -> tuple[str, Variant]:
    if name in (None, ""):
        return next(iter(served.values()))
    if not isinstance(name, str) or name not in served:
        names = ", ".join(dict.fromkeys(show(own) for own, _ in served.values()))
        message = f"the model {show(name)} is not served here. Served: {names}"
        raise ApiError(404, message, "model", "model_not_found")
    return served[name]


def _constraints(fields: dict[str, Any], common: _Common) -> dict[str, Any]:
    """OpenAI's spelling, and vLLM's two."""
    given = {}
    for kind in ("json", "regex", "choice", "grammar"):
        value = (common.structured_outputs or {}).get(kind, fields.get(f"guided_{kind}"))
        if kind == "json" and isinstance(value, str):
            value = _parse(value.encode())
        if value is not None:
            given["json_schema" if kind == "json" else kind] = value
    if (wanted := common.response_format) and wanted.type != "text":
        schema = wanted.json_schema.schema_ if wanted.json_schema else wanted.schema_
        if schema is None and wanted.type == "json_schema":
            raise SettingError("response_format: json_schema is missing", "response_format")
        if schema is not None and given.setdefault("json_schema", schema) != schema:
            raise SettingError("response_format: another schema is given too", "response_format")
        if fields.get("json_schema") is None:
            given.setdefault("json_schema", {"type": "object"})
    return given


def read_order(served: Served, is_chat: bool, body: bytes) -> Order:
    fields = _parse(body)
    name, variant = find_model(served, fields.get("model"))
    model = variant.text
    common = checked(_Common, fields)
    fields |= _constraints(fields, common)
    if is_chat:
        chat = checked(_Chat, fields)
        if chat.top_logprobs and not chat.logprobs:
            raise SettingError("top_logprobs: it needs logprobs to be true", "top_logprobs")
        fields |= {"logprobs": (chat.top_logprobs or 0) if chat.logprobs else None, "echo": False}
        if fields.get("max_completion_tokens") is not None:
            fields["max_tokens"] = fields["max_completion_tokens"]
        settings = checked(Settings, fields)
        prompts = [model.prompts.chat(chat, settings)]
    else:
        settings, given = checked(Settings, fields), checked(_Text, fields).prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        listed: list[Any] = [given] if is_one else list(given)
        if fields.get("best_of") not in (None, 1, settings.n):
            raise SettingError("best_of: not supported", "best_of")
        if len(listed) * settings.n > MAX_CHOICES:
            raise SettingError(f"a request may have {MAX_CHOICES} answers at most", "prompt")
        prompts = [model.prompts.plain(prompt, settings) for prompt in listed]
    usage = common.stream_options is not None and common.stream_options.include_usage
    return Order(
        name, variant, is_chat, prompts, settings, common.stream, usage, common.return_token_ids
    )


def tokenize(served: Served, body: bytes) -> dict[str, Any]:
    fields = _parse(body)
    model = find_model(served, fields.get("model"))[1].text
    if "messages" in fields:
        text, framed = model.prompts.render(checked(ChatFields, fields))[0], False
    else:
        asked = checked(_Tokenize, fields)
        text, framed = asked.prompt, asked.add_special_tokens
    limit = max(LEAST_TOKENIZE_LIMIT, model.prompts.context)
    ids = model.codec.encode_prompt(text, limit, framed)
    if ids is None:
        raise SettingError(f"the text has more than the limit of {limit} tokens")
    return {"count": len(ids), "max_model_len": model.prompts.context, "tokens": ids}


def detokenize(served: Served, body: bytes) -> dict[str, Any]:
    fields = _parse(body)
    model = find_model(served, fields.get("model"))[1].text
    ids = checked(_Detokenize, fields).tokens
    if len(ids) > (limit := max(LEAST_TOKENIZE_LIMIT, model.prompts.context)):
        raise SettingError(f"tokens: more than the limit of {limit}", "tokens")
    if max(ids, default=0) >= model.vocabulary:
        raise SettingError(f"tokens: {max(ids)} is outside the vocabulary", "tokens")
    return {"prompt": model.codec.tokenizer.decode(ids, skip_special_tokens=False)}
