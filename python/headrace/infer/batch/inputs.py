"""From the rows of IN, whatever their form, to the bodies of requests."""

import base64
import json
import re
from collections.abc import Collection, Iterator
from functools import lru_cache
from pathlib import Path
from typing import Any

from headrace.data.data_file import DataFile
from headrace.data.forms import (
    ANSWER_COLUMNS,
    KNOWN_COLUMNS,
    MEDIA_COLUMNS,
    SETTING_COLUMNS,
    prompt_of,
)
from headrace.data.lines import read_json_lines, read_lines, spans_lines
from headrace.data.rows import Row, read_records, rows_of
from headrace.data.sources import container_of
from headrace.errors import InputError, closest
from headrace.infer.batch.results import digest
from headrace.infer.batch.template import Template, as_text
from headrace.infer.fields import SETTINGS
from headrace.infer.flags import chat_of, settings_of
from headrace.media.files import MediaFile
from headrace.options.inference import BatchOptions
from headrace.server.requests import KNOWN_FIELDS
from headrace.text.markers import MEDIUM, JsonText
from headrace.text.messages import bind_media, clean_messages, media_of, show
from headrace.text.template import Message

_IS_CHAT = {"/v1/chat/completions": True, "/v1/completions": False}
_ASKED = ("messages", "prompt", "input_ids", "text", "question")
_CONSTRAINTS = {"json_schema", "regex", "choice", "grammar"}
_CONSTRAINTS |= {"response_format", "structured_outputs"}
# Data sets have columns of these names, which mean something else.
_SETTINGS_OF_ROWS = KNOWN_FIELDS - KNOWN_COLUMNS - {"constraints", "verbosity", "moderation"}
_JSON_ROW = re.compile(r'\s*\{\s*"(custom_id|body|method|prompt|messages)"\s*:')


def _read_prompts(file: DataFile) -> Iterator[tuple[int, dict[str, Any]]]:
    for count, (number, line) in enumerate(read_lines(file)):
        if not count and _JSON_ROW.match(line):
            raise file.error(number, "this looks like JSON, not a prompt\n  Name the file .jsonl.")
        yield number, {"text": line}


def read_file(file: DataFile) -> Iterator[Row]:
    container = container_of(file.name)
    if container == "txt":
        return rows_of(file, _read_prompts(file), set())
    by_line = "json" in container and not spans_lines(file)
    return rows_of(file, read_json_lines(file) if by_line else read_records(file), set())


def custom_id_of(row: Row, usual: str | None) -> str | None:
    """OpenAI's requests must bring their own."""
    given = row.fields.get("custom_id", usual and row.fields.get("id", usual))
    return None if given is None else as_text(given)


def _is_raw(prompt: Any, has_answer: bool) -> bool:
    """Whether it is token ids, or several prompts. Texts beside an answer are a chat's turns."""
    if not isinstance(prompt, list) or any(isinstance(item, dict) for item in prompt):
        return False
    return not (has_answer and all(isinstance(item, str) for item in prompt))


def _has_parts(messages: Any) -> bool:
    listed = messages if isinstance(messages, list) else []
    return any(isinstance(each, dict) and isinstance(each.get("content"), list) for each in listed)


def _settings_in(fields: dict[str, Any]) -> dict[str, Any]:
    """Of a row of data, whose other keys are no fault, unless one is a setting with a slip."""
    for key in fields.keys() - KNOWN_FIELDS:
        if type(fields[key]) in (int, float) and (meant := _setting_near(key)):
            raise InputError(
                f'"{key}" is no setting\n  Write {meant}, or leave it out with --columns {key}=.'
            )
    return {key: fields[key] for key in fields.keys() & _SETTINGS_OF_ROWS}


@lru_cache(maxsize=256)
def _setting_near(key: str) -> str | None:
    return closest(key, [name for name in SETTINGS if len(name) > 6], 0.9)


def _part_of(file: MediaFile) -> dict[str, Any]:
    """A file on disk stays there, and a hash stands for its content."""
    part = {"type": file.modality, "detail": "low" if file.is_coarse else "auto"}
    if isinstance(file.content, Path):
        return part | {"path": str(file.content), "uuid": digest(file.read())}
    return part | {"url": "data:;base64," + base64.b64encode(file.content).decode()}


def _as_json(message: Message) -> Message:
    """Of a clean message: one that is cleaned to the same."""
    content, files = message["content"], iter(message.get("media", ()))
    if isinstance(content, JsonText):
        content = json.loads(content)
    elif "media" in message:
        content = [
            _part_of(next(files)) if MEDIUM.match(piece) else {"type": "text", "text": piece}
            for piece in filter(None, MEDIUM.split(content))
        ]
    return {key: value for key, value in message.items() if key != "media"} | {"content": content}


def without_paths(body: bytes) -> bytes:
    """A resume may find the same files in another folder."""
    return re.sub(rb'"path": "(?:[^"\\]|\\.)*", "uuid"', b'"uuid"', body)


class Bodies:
    """The flags are defaults for each."""

    def __init__(
        self, options: BatchOptions, has_chat_template: bool, modalities: Collection[str] = ()
    ) -> None:
        """The model takes media of these `modalities`."""
        self._options = options
        given = options.prompt_template
        media_columns = {name for name, kind in MEDIA_COLUMNS.items() if kind in modalities}
        self.template = None if given is None else Template(given, media_columns)
        self.usual = settings_of(options, {}).model_dump(exclude_unset=True, exclude_defaults=True)
        self._chats = not options.raw and (has_chat_template or bool(options.system))

    def is_request(self, row: Row) -> bool:
        keys = row.fields.keys()
        return self._is_json(row) and bool(keys & {"body", "url"}) and keys.isdisjoint(_ASKED)

    def _is_json(self, row: Row) -> bool:
        """Such a row may carry its own settings. A table's other columns are only data."""
        return self.template is None and "json" in container_of(row.file.name)

    def read(self, row: Row, is_request: bool) -> tuple[bool, bytes, bool]:
        """Whether it is a chat, the body, and whether that has media."""
        is_chat, body = self._of_request(row.fields) if is_request else self._of_row(row)
        messages = body["messages"] if is_chat and not is_request else []
        if is_request and is_chat and _has_parts(body.get("messages")):
            messages = clean_messages(body["messages"], "messages", is_history=True)
            messages = bind_media(messages, row.file.folder)
        if (has_media := bool(media_of(messages))) or (is_chat and not is_request):
            body = body | {"messages": list(map(_as_json, messages))}
        usual = (
            self.usual | {"reasoning_effort": self._options.reasoning_effort}
            if is_chat
            else self.usual
        )
        body = {key: value for key, value in body.items() if value is not None}
        if any(key in _CONSTRAINTS or key.startswith("guided_") for key in body):
            usual = {key: value for key, value in usual.items() if key not in _CONSTRAINTS}
        body = usual | body
        if is_chat and self._options.no_think:
            chat = chat_of(self._options, body.get("messages"), body)
            body |= {"chat_template_kwargs": chat.chat_template_kwargs}
        # A file that was written for another model names that one. Only adapters are told apart.
        if len(self._options.adapter or {}) < 2:
            body.pop("model", None)
        return is_chat, json.dumps(body | {"stream": False}).encode(), has_media

    @staticmethod
    def _of_request(fields: dict[str, Any]) -> tuple[bool, dict[str, Any]]:
        body, url = fields.get("body"), fields.get("url")
        if not isinstance(body, dict):
            raise InputError(
                '"body" must be a JSON object\n  For other rows, give --prompt-template.'
            )
        if "custom_id" not in fields:
            raise InputError('"custom_id" is missing')
        if str(fields.get("method", "POST")).upper() != "POST":
            raise InputError(f'"method" must be "POST", but is {show(fields["method"])}')
        if url is not None and str(url) not in _IS_CHAT:
            raise InputError(f'"url" must be {" or ".join(_IS_CHAT)}, but is {show(url)}')
        return _IS_CHAT.get(str(url), "messages" in body), body

    def _of_row(self, row: Row) -> tuple[bool, dict[str, Any]]:
        """The prompt is the one that training would build of it."""
        fields = row.cells
        body = _settings_in(row.fields) if self._is_json(row) else {}
        given = fields.get("prompt", fields.get("input_ids"))
        if self.template is not None:
            settings = SETTING_COLUMNS - set(self.template.columns)
            around = fields.keys() & settings.union(self.template.media_columns)
            fields = {key: fields[key] for key in around} | {"prompt": self.template.fill(row)}
        elif _is_raw(given, has_answer=not ANSWER_COLUMNS.isdisjoint(fields)):
            return False, body | {"prompt": given}

        def note(keys: list[str]) -> None:
            text = f"columns that some rows do not use: {show(keys)}"
            if len(row.file.notes) < 5 and text not in row.file.notes:
                row.file.notes.append(text)

        if (chat := prompt_of(fields, note, row.file.folder)) is None:
            names = show(list(fields))
            raise InputError(
                f'no "prompt" or "messages" is among {names}\n  Give --prompt-template.'
            )
        is_lone = len(chat.messages) == 1 and not (chat.tools or "messages" in fields)
        if is_lone and not chat.messages[0]["content"]:
            raise InputError("the prompt is empty")
        is_raw, has_media = self._options.raw and "messages" not in fields, media_of(chat.messages)
        if is_raw and has_media:
            raise InputError("media need the chat template, which --raw leaves out")
        if is_raw or (is_lone and not (self._chats or has_media)):
            return False, body | {"prompt": "\n\n".join(m["content"] for m in chat.messages)}
        asked = {"messages": chat.messages, "tools": chat.tools}
        return True, body | asked | {"chat_template_kwargs": chat.variables or None}
