"""Each field of a request is honoured, refused by name, or listed here as harmless.

The server, `batch` and `LLM` all read their fields through this.
"""

from collections.abc import Collection, Mapping
from typing import Annotated, Any, Literal

from pydantic import Field
from pydantic_core import from_json

from headrace.errors import SettingError, closest
from headrace.infer.settings import NEUTRAL_KEYS, ChatFields, Fields, Nested, Settings, checked
from headrace.text.messages import show
from headrace.text.rules import LENIENT

# They are about accounts, storage, speed, beam search or slow tokenizers.
HARMLESS = frozenset(
    """user safety_identifier metadata store service_tier prediction prompt_cache_key
    prompt_cache_options prompt_cache_retention cache_prompt priority request_id
    guided_decoding_backend length_penalty early_stopping
    spaces_between_special_tokens""".split()  # noqa: SIM905
)
# What is not supported, with the values at which it asks for nothing. Empty ones always do.
REFUSED: dict[str, tuple[Any, ...]] = NEUTRAL_KEYS | {
    "best_of": (1,),
    "function_call": ("none",),
    "include_reasoning": (True,),
    "modalities": (["text"],),
    "verbosity": ("medium",),
}
REFUSED |= dict.fromkeys(
    """min_tokens use_beam_search include_stop_str_in_output continue_final_message
    return_tokens_as_token_ids return_token_strs""".split(),  # noqa: SIM905
    (0,),
)
REFUSED |= dict.fromkeys(
    """audio functions moderation suffix web_search_options allowed_token_ids bad_words
    chat_template guided_whitespace_pattern kv_transfer_params logits_processors prompt_embeds
    mm_processor_kwargs prompt_logprobs structural_tag truncate_prompt_tokens
    vllm_xargs""".split(),  # noqa: SIM905
    (),
)
_KINDS = {"json": "json_schema", "regex": "regex", "choice": "choice", "grammar": "grammar"}
_FUNCTION_KEYS = {"type", "name", "description", "parameters", "strict", "return", "response"}


class _Schema(Nested):
    name: str = ""
    description: str = ""
    schema_: Annotated[dict[str, Any] | None, Field(alias="schema")] = None
    strict: bool = False


class _ResponseFormat(_Schema):
    """llama.cpp's has the schema here."""

    type: Literal["text", "json_object", "json_schema"]
    json_schema: _Schema | None = None


class _Spellings(Fields):
    """OpenAI's and vLLM's names for settings."""

    max_completion_tokens: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    response_format: _ResponseFormat | None = None
    structured_outputs: dict[str, Any] = Field(default_factory=dict)


SETTINGS = {*Settings.model_fields, *_Spellings.model_fields, *(f"guided_{k}" for k in _KINDS)}
SETTINGS.remove("neutral")


def parse(text: bytes | str, name: str | None = None) -> dict[str, Any]:
    what = f"{name}: it" if name else "the body"
    try:
        fields = from_json(text, allow_inf_nan=False)
    except (ValueError, TypeError) as error:
        raise SettingError(f"{what} is not valid JSON: {error}", name) from None
    if not isinstance(fields, dict):
        raise SettingError(f"{what} must be a JSON object", name)
    return fields


def _refuse_others(fields: Mapping[str, Any], known: Collection[str], within: str = "") -> None:
    for key in (key for key in fields if key not in known and fields[key] is not None):
        name = str(key)[:80]
        hint = f"\n  Try {close}." if (close := closest(name, known)) else ""
        path = f"{within}.{name}" if within else name
        raise SettingError(f"{path}: not a field of this request{hint}", within or name)


def _is_slip(key: str) -> bool:
    """Whether a function's key is one of ours misspelt, or another API's for its parameters."""
    is_near = closest(key, _FUNCTION_KEYS, 0.8)
    return bool(is_near) or key in ("input_schema", "inputSchema", "schema", "args", "arguments")


def screen(fields: Mapping[str, Any], honoured: Collection[str]) -> None:
    """Refuses each field that would otherwise be ignored."""
    _refuse_others(fields, {*honoured, *HARMLESS, *REFUSED})
    for name, value in fields.items():
        usual = (fields.get("n"),) if name == "best_of" else ()
        empty: tuple[Any, ...] = (None,) if name == "web_search_options" else (None, "", [], {})
        if name in REFUSED and value not in (*REFUSED[name], *usual, *empty):
            but = "".join(f", except as {show(one)}" for one in REFUSED[name] if one)
            raise SettingError(f"{name}: not supported{but}", name)
    tools = fields.get("tools")
    for tool in tools if isinstance(tools, list) else ():
        if isinstance(tool, dict) and tool.get("type") not in (None, "function"):
            raise SettingError(f"tools: the type {show(tool['type'])} is not supported", "tools")
        if isinstance(tool, dict) and isinstance(function := tool.get("function", tool), dict):
            # Its other keys reach the model through the template, unless they are slips.
            others = list(function.keys() - _FUNCTION_KEYS)[:16]
            slips = [key for key in others if _is_slip(str(key))]
            _refuse_others({key: function[key] for key in slips}, _FUNCTION_KEYS, "tools")
            if function is not tool:
                _refuse_others(tool, ("type", "function", "cache_control"), "tools")


def _constraints(fields: Mapping[str, Any], spelled: _Spellings) -> list[tuple[str, Any]]:
    _refuse_others(spelled.structured_outputs, _KINDS, "structured_outputs")
    given = [
        (name, parse(value, name) if kind == "json" and isinstance(value, str) else value)
        for kind, name in _KINDS.items()
        for value in (
            fields.get(name),
            fields.get(f"guided_{kind}"),
            spelled.structured_outputs.get(kind),
        )
        if value is not None
    ]
    if (wanted := spelled.response_format) is None:
        return given
    if wanted.type == "json_schema" and wanted.json_schema is None and wanted.schema_ is None:
        raise SettingError("response_format: json_schema is missing", "response_format")
    for own in (wanted, wanted.json_schema):
        if own and own.schema_ is not None:
            if wanted.type == "text":
                raise SettingError('response_format: "text" takes no schema', "response_format")
            if ("json_schema", own.schema_) not in given:
                given.append(("json_schema", own.schema_ if own.strict else LENIENT | own.schema_))
    if wanted.type != "text" and all(name != "json_schema" for name, _ in given):
        given.append(("json_schema", {"type": "object"}))
    return given


def read_settings(fields: Mapping[str, Any], others: Collection[str] = ()) -> Settings:
    """`others` are the fields that the caller honours itself."""
    screen(fields, {*SETTINGS, *others})
    spelled = checked(_Spellings, fields)
    own: dict[str, Any] = {}
    for name, value in _constraints(fields, spelled):
        if own.setdefault(name, value) != value:
            raise SettingError(f"{name}: two different ones are given", name)
    if spelled.max_completion_tokens is not None:
        own["max_tokens"] = spelled.max_completion_tokens
    neutral = sorted(name for name in NEUTRAL_KEYS if fields.get(name) is not None)
    return checked(Settings, {**fields, **own, "neutral": neutral})


CHAT_FIELDS = frozenset(ChatFields.model_fields)
