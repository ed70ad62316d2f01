"""From the body of a request to prompts and settings."""

from dataclasses import dataclass
from typing import Annotated, Any

from pydantic import Field

from headrace.errors import SettingError
from headrace.infer.fields import (
    HARMLESS,
    REFUSED,
    SETTINGS,
    parse,
    read_settings,
    screen,
)
from headrace.infer.loaded import Variant
from headrace.infer.prompts import Prompt, compile_grammar
from headrace.infer.settings import ChatFields, Fields, Nested, Settings, TokenId, TopCount, checked
from headrace.server.errors import ApiError
from headrace.text.messages import show

MAX_CHOICES = 256
LEAST_TOKENIZE_LIMIT = 65536

# By each name that a request may give: the one to answer with, and what it stands for.
Served = dict[str, tuple[str, Variant]]
Ids = Annotated[list[TokenId], Field(fail_fast=True)]


class _StreamOptions(Nested):
    include_usage: bool = False
    # Harmless: padding is for links that others can watch, and the usage still comes at the end.
    include_obfuscation: bool = False
    continuous_usage_stats: bool = False


class _Common(Fields):
    model: Any = None
    stream: bool = False
    stream_options: _StreamOptions | None = None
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


_OF_CHATS = {*_Common.model_fields, *_Chat.model_fields}
_OF_TEXTS = {*_Common.model_fields, *_Text.model_fields}
# Every name that is honoured, refused or harmless, on either route.
KNOWN_FIELDS = frozenset({*_OF_CHATS, *_OF_TEXTS, *SETTINGS, *REFUSED, *HARMLESS})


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

    def described(self) -> dict[str, Any]:
        """For a router. Unless it has media, this is a request for the same prompts, as ids."""
        own = {"model": self.name, "prompt": [prompt.cache_ids for prompt in self.prompts]}
        limits = {"n": self.settings.n, "max_tokens": self.settings.max_tokens or 1}
        media = {"has_media": True} if self.prompts[0].placed else {}
        return own | {"cache_salt": self.settings.cache_salt} | limits | media


def _parse(body: bytes) -> dict[str, Any]:
    return parse(body.removeprefix(b"\xef\xbb\xbf"))


def find_model(served: Served, name: Any) -> tuple[str, Variant]:
    if name in (None, ""):
        return next(iter(served.values()))
    if not isinstance(name, str) or name not in served:
        names = ", ".join(dict.fromkeys(show(own) for own, _ in served.values()))
        message = f"the model {show(name)} is not served here. Served: {names}"
        raise ApiError(404, message, "model", "model_not_found")
    return served[name]


def read_order(served: Served, is_chat: bool, body: bytes, only_scores: bool = False) -> Order:
    order = draft_order(served, is_chat, body, only_scores)
    compile_grammar(order.prompts)
    return order


def draft_order(served: Served, is_chat: bool, body: bytes, only_scores: bool = False) -> Order:
    """Its grammar is still to be compiled. With `only_scores`, it takes no defaults."""
    fields = _parse(body)
    name, variant = find_model(served, fields.get("model"))
    model = variant.text
    common = checked(_Common, fields)
    if is_chat:
        chat = checked(_Chat, fields)
        if chat.top_logprobs and not chat.logprobs:
            raise SettingError("top_logprobs: it needs logprobs to be true", "top_logprobs")
        fields["logprobs"] = (chat.top_logprobs or 0) if chat.logprobs else None
    settings = read_settings(fields, _OF_CHATS if is_chat else _OF_TEXTS)
    settings = settings if only_scores else settings.over(model.defaults)
    if is_chat and settings.echo:
        raise SettingError("echo: not supported in a chat", "echo")
    if is_chat:
        prompts = [model.prompts.draft_chat(chat, settings)]
    else:
        given = checked(_Text, fields).prompt
        is_one = isinstance(given, str) or not given or isinstance(given[0], int)
        listed: list[Any] = [given] if is_one else list(given)
        if len(listed) * settings.n > MAX_CHOICES:
            raise SettingError(f"a request may have {MAX_CHOICES} answers at most", "prompt")
        prompts = model.prompts.draft_plain(listed, settings)
    usage = common.stream_options is not None and common.stream_options.include_usage
    return Order(
        name, variant, is_chat, prompts, settings, common.stream, usage, common.return_token_ids
    )


def tokenize(served: Served, body: bytes) -> dict[str, Any]:
    fields = _parse(body)
    model = find_model(served, fields.get("model"))[1].text
    if "messages" in fields:
        # It may be the whole of a chat's request, whose settings do not change the prompt.
        framed = bool(read_settings(fields | {"logprobs": None}, _OF_CHATS).add_special_tokens)
        text, _, files = model.prompts.render(checked(ChatFields, fields))
    else:
        screen(fields, {*_OF_TEXTS, *SETTINGS})
        asked = checked(_Tokenize, fields)
        text, framed, files = asked.prompt, asked.add_special_tokens, []
    limit = max(LEAST_TOKENIZE_LIMIT, model.prompts.context)
    if files and not framed:
        ids = model.codec.encode_media_prompt(text, files, limit)[0]
    elif files:
        raise SettingError("add_special_tokens: not supported with media", "add_special_tokens")
    else:
        ids = model.codec.encode_prompt(text, limit, framed)
    if ids is None:
        raise SettingError(f"the text has more than the limit of {limit} tokens")
    return {"count": len(ids), "max_model_len": model.prompts.context, "tokens": ids}


def detokenize(served: Served, body: bytes) -> dict[str, Any]:
    fields = _parse(body)
    model = find_model(served, fields.get("model"))[1].text
    screen(fields, ("model", "tokens"))
    ids = checked(_Detokenize, fields).tokens
    if len(ids) > (limit := max(LEAST_TOKENIZE_LIMIT, model.prompts.context)):
        raise SettingError(f"tokens: more than the limit of {limit}", "tokens")
    if max(ids, default=0) >= model.vocabulary:
        raise SettingError(f"tokens: {max(ids)} is outside the vocabulary", "tokens")
    return {"prompt": model.codec.tokenizer.decode(ids, skip_special_tokens=False)}
