"""Checks chat messages, and brings them into the form that chat templates expect.

A key that is not named here reaches the template as it is, as in Transformers.
"""

import ast
import json
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.media.files import INLINE, MAX_FILES, Kind, MediaFile, from_base64, media_file
from headrace.text.markers import MARKS, MEDIUM, JsonText, check_unreserved
from headrace.text.template import Message

MAX_MESSAGES = 2000

_ALIASES = {
    "system": "developer",
    "user": "human",
    "assistant": "gpt chatgpt bing bard model function_call tool_call",
    "tool": "function observation function_response tool_response ipython",
}
_ROLES = {name: role for role, names in _ALIASES.items() for name in [role, *names.split()]}
_SHAREGPT = {"from": "role", "value": "content"}
# The ways to say that a message, or a part of one, is not trained.
_WEIGHTS = ("weight", "train", "training", "loss", "loss_scale", "learn")
_THOUGHTS = ("reasoning_content", "thinking", "reasoning")
_ARGUMENTS = ("arguments", "parameters", "args", "input")
_HARMLESS_IN_CALLS = {"name", "id", "call_id", "type", "index", "description", "status"}
_REFUSED = {"audio", "images", "image", "videos", "prefix", "partial", "reasoning_train_detail"}
_MEDIA = re.compile("image|audio|video")
_TEXT_PARTS = (None, "text", "input_text", "output_text", "refusal")
_KEYS_OF_PARTS = {"type", "text", "cache_control", "annotations", *_WEIGHTS}
_MODALITIES: dict[str, Kind] = {
    name.format(kind): kind for kind in MARKS for name in ("{}", "{}_url", "input_{}")
}
_SOURCES = (*_MODALITIES, "path", "url")
_HARMLESS_IN_MEDIA = {"type", "index", "uuid", "cache_control", "format", *_WEIGHTS}
Media = list[MediaFile | None]  # None is for a part that names no file.
Pieces = list[tuple[str, bool]]  # Of a text, each with whether it is trained.


def show(value: Any) -> str:
    """A value from the user's file, short enough for a message."""
    text = json.dumps(value, ensure_ascii=False, default=str)
    return text if len(text) <= 60 else text[:57] + "..."


def parse_cell(value: Any) -> Any:
    """A table holds a list or an object as text: in JSON, or from pandas as Python prints it."""
    if isinstance(value, str):
        with suppress(ValueError, RecursionError):
            return json.loads(value)
        # Python's parser takes hundreds of bytes a character.
        with suppress(ValueError, SyntaxError, TypeError, RecursionError, MemoryError):
            return json.loads(json.dumps(ast.literal_eval(value))) if len(value) < 2**18 else value
    return value


def _weight(fields: dict[str, Any]) -> bool | None:
    """None if nothing says."""
    given = {key: fields[key] for key in _WEIGHTS if fields.get(key) is not None}
    for key, value in given.items():
        if value not in (0, 1):
            raise InputError(f'"{key}" must be 0 or 1, but is {show(value)}')
    return all(given.values()) if given else None


def _one_of(fields: dict[str, Any], keys: tuple[str, ...], is_history: bool) -> Any:
    """The value under the first of these names. In training data they must not disagree."""
    given = [key for key in keys if fields.get(key) not in (None, "")]
    if not is_history and any(fields[key] != fields[given[0]] for key in given):
        raise InputError(f'"{given[0]}" and "{given[-1]}" differ, but mean the same')
    return fields[given[0]] if given else None


def _medium(part: dict[str, Any], modality: Kind) -> MediaFile | None:
    fields = {key: value for key, value in part.items() if value not in (None, "")}
    for key in ("image_url", "audio_url", "input_audio"):
        if isinstance(fields.get(key), dict):
            fields |= {k: v for k, v in fields.pop(key).items() if v is not None}
    detail = fields.pop("detail", "auto")
    if detail not in ("auto", "low", "high"):
        raise InputError(f'"detail" must be auto, low or high, but is {show(detail)}')
    if isinstance(fields.get("data"), str):
        fields["audio"] = from_base64(modality, fields.pop("data"))
    sources = [fields.pop(key) for key in _SOURCES if key in fields]
    for key in sorted(fields.keys() - _HARMLESS_IN_MEDIA):
        raise InputError(f"{show(key)} in an {modality} part is not supported")
    if len(sources) > 1 or not (sources or (part.get("type"), detail) == (modality, "auto")):
        raise InputError(f"an {modality} part must name one file, but is {show(part)}")
    return replace(media_file(modality, *sources), is_coarse=detail == "low") if sources else None


def _parts(value: Any, media: Media | None = None) -> tuple[Pieces, str]:
    """Also the reasoning that is among them. Their files are added to `media`."""
    pieces, thought = [], ""
    for item in value if isinstance(value, list) else [None]:
        part = item if isinstance(item, dict) else {}
        names = [part.get("type"), *(key for key in part if part[key] not in (None, "", []))]
        if medium := _MEDIA.search(" ".join(name for name in names if isinstance(name, str))):
            modality = _MODALITIES.get(str(part.get("type") or medium[0]))
            if media is None or modality is None:
                raise InputError(f'"content" cannot have a part of the type {show(medium[0])} here')
            media.append(_medium(part, modality))
            pieces.append((MARKS[modality], True))
            continue
        keys = ("text", "refusal", "value", "content", "thinking")
        text = next((part[key] for key in keys if part.get(key) is not None), None)
        if part.get("type") in _THOUGHTS and _weight(part) is not False:
            inner = _parts(text)[0] if isinstance(text, list) else [(text, True)]
            thought += "".join(str(piece or "") for piece, _ in inner)
        elif isinstance(text, str) and part.get("type") in _TEXT_PARTS:
            check_unreserved(text)
            pieces.append((text, _weight(part) is not False))
        else:
            raise InputError(f'"content" must be text, but is {show(value)}')
    return pieces, thought


def _detailed(text: str, details: Any) -> Pieces:
    """Axolotl's ranges of characters include their ends. What none covers is not trained."""
    pieces, at = [], 0
    try:
        for begin, end, trains in sorted(
            (each["begin_offset"], each["end_offset"] + 1, each["train"]) for each in details
        ):
            if not at <= begin < end or trains not in (0, 1):
                raise ValueError
            pieces += [(text[at:begin], False), (text[begin:end], bool(trains))]
            at = end
    except (TypeError, KeyError, ValueError):
        raise InputError(
            f'"train_detail" must list ranges that do not overlap, but is {show(details)}'
        ) from None
    return [*pieces, (text[at:], False)]


def _tool_call(call: Any, is_history: bool) -> dict[str, Any]:
    function = call.get("function", call) if isinstance(call, dict) else None
    if not isinstance(function, dict) or not isinstance(function.get("name"), str):
        raise InputError(f"a tool call needs a function name, but is {show(call)}")
    # Some files put the arguments beside the function, and some call them otherwise.
    given = _one_of(call | function, _ARGUMENTS, is_history)
    unknown = [key for key in function.keys() - {*_HARMLESS_IN_CALLS, *_ARGUMENTS} if function[key]]
    if given is None and unknown and "arguments" not in function:
        raise InputError(f'a tool call has no "arguments", but has {show(sorted(unknown))}')
    if not is_history and _weight(call) is False:
        raise InputError("a single tool call cannot be left untrained, but only its message")
    # OpenAI's files hold the arguments as JSON text, which templates would quote a second time.
    arguments = {} if given in (None, []) else given
    try:
        arguments = json.loads(arguments) if isinstance(arguments, str) else arguments
    except (ValueError, RecursionError):
        if not is_history:
            raise InputError(f"a tool call's arguments are not JSON: {show(given)}") from None
    if is_history and not isinstance(arguments, dict):
        arguments = {"raw": arguments}  # A model wrote that, and templates expect an object.
    own = {key: value for key, value in function.items() if key in ("name", "arguments")}
    outer = {k: v for k, v in call.items() if k == "id" or function is not call}
    return {"type": "function", **outer, "function": own | {"arguments": arguments}}


def _role_of(message: dict[str, Any], raw: Any) -> tuple[str, str]:
    """As it was given, and as templates know it."""
    if "role" not in message:
        raise InputError(f'a message needs "role" and "content", but is {show(raw)}')
    speaker = str(message["role"]).strip().lower()
    if speaker not in _ROLES:
        raise InputError(
            f"unknown role {show(message['role'])}\n"
            "  Known roles: system (developer), user (human), assistant (gpt), tool (observation)."
        )
    return speaker, _ROLES[speaker]


def _is_json_result(content: Any) -> bool:
    """A list that is made of parts is none."""

    def is_part(item: Any) -> bool:
        kind = item.get("type") if isinstance(item, dict) else None
        if not isinstance(kind, str):
            return False
        is_medium = bool(_MEDIA.search(kind)) and not item.keys().isdisjoint({kind, "source"})
        keys = {key for key in item if item[key] is not None}  # A table fills in nulls.
        return is_medium or (kind in _TEXT_PARTS and {"text"} <= keys <= _KEYS_OF_PARTS)

    is_parts = isinstance(content, list) and bool(content) and all(map(is_part, content))
    return not (isinstance(content, str) or is_parts)


def _own_media(message: Message) -> Media:
    """A message that is clean already keeps its files. JSON cannot pass for them."""
    media, content = message.pop("media", []), message.get("content")
    is_ours = isinstance(media, list) and all(isinstance(file, MediaFile) for file in media)
    if media and not (
        is_ours
        and isinstance(content, str)
        and MEDIUM.findall(content) == [MARKS[file.modality] for file in media]
    ):
        raise InputError('"media" in a message is not supported')
    return list(media or ())


def _message(raw: Any, is_history: bool) -> Message:
    # Tables write null for every field that only other rows have.
    items = raw.items() if isinstance(raw, dict) else ()
    message = {str(key).lower(): value for key, value in items if value is not None}
    for theirs in _SHAREGPT.keys() & message.keys():
        message.setdefault(_SHAREGPT[theirs], message.pop(theirs))
    speaker, role = _role_of(message, raw)
    if len(message) == 2 and isinstance(message.get("content"), str) and "_call" not in speaker:
        return {"role": role, "content": message["content"]}
    for key in filter(message.get, sorted(_REFUSED)):
        raise InputError(f'"{key}" in a message is not supported')
    if speaker.endswith("_call") and "content" in message:
        message["tool_calls"] = parse_cell(message.pop("content"))
    if calls := message.pop("tool_calls", None) or message.pop("function_call", None):
        listed = calls if isinstance(calls, list) else [calls]
        message["tool_calls"] = [_tool_call(call, is_history) for call in listed]
    refusal, thought = message.pop("refusal", ""), _one_of(message, _THOUGHTS, is_history)
    if "content" not in message and not (calls or refusal or thought or is_history):
        raise InputError(f'a message of the {role} has no "content"')
    content = message.get("content") or refusal or message.get("content", "")
    if role == "tool" and _is_json_result(content):
        content = JsonText.of(content)
    media = _own_media(message)
    pieces, thought_in_parts = (
        ([(content, True)], "")
        if isinstance(content, str)
        else _parts(content, None if role == "assistant" else media)
    )
    message["content"] = content if isinstance(content, str) else "".join(p for p, _ in pieces)
    message |= {"media": media} if media else {}
    if thought := _one_of(
        {"thinking": thought_in_parts, "reasoning": thought}, _THOUGHTS, is_history
    ):
        if not isinstance(thought, str):
            raise InputError(f"reasoning must be text, but is {show(thought)}")
        # Templates look for it under one name or the other.
        message |= {"reasoning_content": thought, "thinking": thought}
    return _weighted(message | {"role": role}, pieces, is_history)


def _weighted(message: Message, pieces: Pieces, is_history: bool) -> Message:
    """With "weight" if any mark gave one, and with "untrained" if only some text is trained."""
    weight = None if is_history else _weight(message)
    details = message.get("train_detail")
    kept = {k: v for k, v in message.items() if k not in (*_WEIGHTS, "train_detail", "untrained")}
    if is_history:
        return kept
    pieces = _detailed(message["content"], details) if details else pieces
    if message["role"] != "assistant":
        is_asked = details and any(is_trained for _, is_trained in pieces)
        if is_asked or any(message.get(key) for key in _WEIGHTS[1:]):
            raise InputError(
                f"only the assistant's turns are trained, and not the {kept['role']}'s"
            )
        return kept
    if not all(is_trained for piece, is_trained in pieces if piece):
        kept["untrained"] = [pieces]
        if not ("tool_calls" in kept or any(is_trained for piece, is_trained in pieces if piece)):
            weight = False
    return kept if weight is None else kept | {"weight": weight}


def clean_messages(raw: Any, key: str, is_history: bool = False) -> list[Message]:
    """A client's history is whatever models once answered, so less of it is refused."""
    if not isinstance(raw, list):
        raise InputError(f'"{key}" must be a list of messages, but is {show(raw)}')
    if len(raw) > MAX_MESSAGES:
        raise InputError(f"{len(raw):,} messages are over the limit of {MAX_MESSAGES:,}")
    return [_message(message, is_history) for message in raw]


def _put(message: Message, sign: str, modality: Kind, files: list[MediaFile]) -> None:
    """Each `sign` that has no file yet takes the first of `files`."""
    known, content = iter(message.get("media", ())), ""
    media: Media = []
    for piece in re.split(f"({sign}|[{''.join(MARKS.values())}])", message["content"]):
        if piece == sign or piece in MARKS.values():
            file = next(known, None) if piece in MARKS.values() else None
            media.append(files.pop(0) if piece == sign and file is None else file)
        content += MARKS[modality] if piece == sign else piece
    message |= {"content": content, "media": media} if media else {}


def _bind(messages: list[Message], modality: Kind, files: list[MediaFile]) -> None:
    sign, asking = MARKS[modality], [m for m in messages if m["role"] != "assistant"]
    pairs = (zip(MEDIUM.findall(m["content"]), m.get("media", ()), strict=False) for m in asking)
    places = sum(pair == (sign, None) for each in pairs for pair in each)
    if files and not places:
        if any(sign in m["content"] for m in asking):
            raise InputError(f"the messages name their own {modality} files, and so does the row")
        sign = f"<{modality}>"
        first = next((m for m in asking if m["role"] == "user"), None)
        if first and not any(sign in m["content"] for m in asking):
            first["content"] = sign * len(files) + first["content"]
        places = sum(m["content"].count(sign) for m in asking)
    if places != len(files):
        raise InputError(
            f"{len(files)} {modality} files are given, but the messages have places for {places}"
        )
    for message in asking if files else ():
        _put(message, sign, modality, files)


def bind_media(
    messages: list[Message], folder: Path | None, files: Sequence[MediaFile] = ()
) -> list[Message]:
    """Clean messages in which each medium has its file, with paths that start at `folder`.

    Without a folder, paths are refused. `files` go to the parts that name none, or else to LLaVA's
    tags, or else before the user's first message.
    """
    if not files and not any("media" in message for message in messages):
        return messages
    messages = [dict(message) for message in messages]
    if (count := len(media_of(messages)) + len(files)) > MAX_FILES:
        raise InputError(f"{count:,} images and sounds are over the limit of {MAX_FILES}")
    for modality in reversed(MARKS):
        _bind(messages, modality, [file for file in files if file.modality == modality])

    def found(file: MediaFile, number: int) -> MediaFile:
        if not isinstance(file.content, Path):
            is_vague = count > 1 and file.name == f"the {file.modality}"
            return replace(file, name=f"{file.name} of message {number}") if is_vague else file
        if folder is None:
            raise InputError(f"a server opens no file that a request names\n  {INLINE}")
        return replace(file, content=(folder / file.content).absolute())

    return [
        m | {"media": [found(file, number) for file in m["media"]]} if "media" in m else m
        for number, m in enumerate(messages, 1)
    ]


def media_of(messages: Sequence[Message]) -> list[MediaFile]:
    return [file for message in messages for file in message.get("media", ()) if file]


def clean_tools(raw: Any) -> list[Any] | None:
    """Each in OpenAI's wrapping, which templates expect."""
    tools = parse_cell(raw) or []
    if not isinstance(tools, list) or not all(isinstance(tool, dict) for tool in tools):
        raise InputError(f'"tools" must be a list of objects, but is {show(raw)}')
    return [t if "function" in t else {"type": "function", "function": t} for t in tools] or None


def with_system(messages: list[Message], system: str | None) -> list[Message]:
    """For clean messages. A chat's own system message wins over the flag's."""
    if not system or (messages and messages[0]["role"] == "system"):
        return messages
    return [{"role": "system", "content": system}, *messages]
