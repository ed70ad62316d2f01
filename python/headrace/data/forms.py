"""Tells from a row's keys what it is: token ids, a text, a chat, a pair or a recording."""

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import compress
from pathlib import Path
from typing import Any

from headrace.errors import InputError
from headrace.media.files import Kind, MediaFile, media_file
from headrace.text.codec import IGNORED
from headrace.text.markers import MEDIUM
from headrace.text.messages import (
    bind_media,
    clean_messages,
    clean_tools,
    media_of,
    parse_cell,
    show,
)
from headrace.text.template import Message
from headrace.text.turns import shared_length

Fields = dict[str, Any]

# The first name of each kind wins over the others.
_CHATS = ("messages", "conversations", "conversation")
_PROMPTS = ("prompt", "instruction", "question", "query", "problem")
_ANSWERS = ("completion", "output", "response", "answer", "target")
_CHOSEN = ("chosen", "preferred_output", "chosen_response")
_REJECTED = ("rejected", "non_preferred_output", "rejected_response")
_SYSTEM = ("system", "system_prompt")
_TOOLS = ("tools", "functions")
# These go with a prompt. Without one, they are the prompt.
_INPUTS = ("input", "context")
_MASKS = ("completion_mask", "assistant_masks", "loss_mask", "label_mask")
_TOKEN_PAIR = ("prompt_ids", "chosen_ids", "rejected_ids")
# A row is learned only if these are true, or 1.
_VERDICTS = ("kto_tag", "weight", "loss_scale")
# And only if these are not false. Their other values are data.
_VETOES = ("label", "train", "training", "learn", "loss")
_JUDGEMENTS = ("label", "kto_tag")
_IS_DESIRABLE = dict.fromkeys(("true", "yes", "1", "1.0"), True)
_IS_DESIRABLE |= dict.fromkeys(("false", "no", "0", "0.0"), False)
MEDIA_COLUMNS: dict[str, Kind] = {
    "image": "image",
    "images": "image",
    "audio": "audio",
    "audios": "audio",
}
VIDEO_COLUMNS = ("video", "videos")
# What reaches the chat template, beside the messages and the tools.
_VARIABLES = ("chat_template_kwargs", "documents")
_CONTENT = frozenset(
    (*_CHATS, *_PROMPTS, *_ANSWERS, *_CHOSEN, *_REJECTED, *_SYSTEM, *_TOOLS, *_INPUTS, "history")
)
KNOWN_COLUMNS = _CONTENT | {*_MASKS, *_TOKEN_PAIR, "input_ids", "labels", "attention_mask"}
ANSWER_COLUMNS = frozenset(_ANSWERS)
# What surrounds a prompt, whatever that is made of.
SETTING_COLUMNS = frozenset((*_SYSTEM, *_TOOLS, *_VARIABLES, "history"))
KNOWN_COLUMNS |= {"text", "source", *_VARIABLES, *MEDIA_COLUMNS}
# Those that say nothing of a file's header, and that `understand` looks at all the same.
MARKING_COLUMNS = frozenset((*_VERDICTS, *_VETOES, *VIDEO_COLUMNS, "position_ids", "seq_lengths"))


class _Row(Fields):
    """Knows which of its values were read."""

    def __init__(self, fields: Fields) -> None:
        super().__init__({key: value for key, value in fields.items() if value != ""})
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, usual: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, usual)


@dataclass
class Tokens:
    ids: list[int]
    labels: list[int]


@dataclass
class Text:
    text: str
    prompt: str = ""  # In a pair, the start of `text` that is not trained.


@dataclass
class Chat:
    messages: list[Message]
    tools: list[Any] | None
    trained: list[int]  # Indices of the assistant's messages.
    references: list[str]  # Every acceptable text of the last answer. The first is in `messages`.
    variables: Fields = field(default_factory=dict)  # The chat template's.


@dataclass
class Pair:
    """Both sides are of one kind, and hold the prompt."""

    chosen: Tokens | Text | Chat
    rejected: Tokens | Text | Chat


@dataclass
class Judged:
    """An answer with its prompt, and whether it is a good one."""

    answer: Tokens | Text | Chat
    is_desirable: bool


@dataclass
class Speech:
    """What Whisper learns from, and is scored on."""

    audio: MediaFile
    texts: list[str]  # Every acceptable transcript.
    language: str | None


OnUnused = Callable[[list[str]], None]


def understand(
    fields: Fields, on_unused: OnUnused | None = None, folder: Path = Path()
) -> Tokens | Text | Chat | Pair:
    """A row whose answer or text is blank gives an empty Text. Paths start at `folder`.

    `on_unused` hears of the columns with a meaning whose content is nowhere in the result.
    """
    row = _Row(fields)
    _check_marks(row)
    files = files_of(row)
    form = _form_of(row, fields, bool(files))
    for side in (form.rejected, form.chosen) if isinstance(form, Pair) else (form,):
        if isinstance(side, Chat):
            side.messages = bind_media(side.messages, folder, files)
        elif files and isinstance(side, Tokens):
            raise InputError("token ids do not say where their media go\n  Give this row as text.")
    if on_unused and len(row) > 1 and not isinstance(side, Tokens) and side != Text(""):
        _report_unused(row, side, on_unused)
    return form


def speech_of(fields: Fields, on_unused: OnUnused, folder: Path) -> Speech:
    """A blank transcript is that of a recording in which nothing is said."""
    is_blank = not any(str(fields.get(key, "")).strip() for key in ("text", *_ANSWERS))
    is_silent = is_blank and not fields.keys().isdisjoint(("text", *_ANSWERS))
    chat = understand(fields | {"text": "."} if is_silent else fields, on_unused, folder)
    if not isinstance(chat, Chat) or [f.modality for f in media_of(chat.messages)] != ["audio"]:
        raise InputError(
            'a row for Whisper has one "audio", and its transcript as "text"\n'
            "  Map other names, as in --columns audio=NAME,text=NAME."
        )
    if (
        chat.trained != [1]
        or len(chat.messages) > 2
        or len(chat.messages[0]["content"].strip()) > 1
    ):
        raise InputError(
            "Whisper takes no prompt or other turn\n  Leave that out, as in --columns prompt=."
        )
    language = _text(fields.get("language", ""), "language").strip() or None
    return Speech(media_of(chat.messages)[0], [""] if is_silent else chat.references, language)


def judgement_of(fields: Fields, on_unused: OnUnused) -> Judged | Pair:
    """As `understand`, for a row that says what it thinks of its answer."""
    key = _key(_Row(fields), _JUDGEMENTS)
    rest = {name: value for name, value in fields.items() if name not in _JUDGEMENTS}
    form = understand(rest, on_unused)
    chat = form.chosen if isinstance(form, Pair) else form
    if isinstance(chat, Chat) and media_of(chat.messages):
        raise InputError("--objective kto takes no media\n  Use --objective dpo, with pairs.")
    if isinstance(form, Pair):
        _check_marks(_Row(fields))
        return form
    if not key or str(fields[key]).strip().lower() not in _IS_DESIRABLE:
        hint = (
            "It may also be yes or no, 1 or 0."
            if key
            else "Map its name with --columns label=NAME."
        )
        raise InputError(
            f'--objective kto needs a "label" of true or false, but this row has '
            f"{show(fields[key]) if key else 'none'}\n  {hint}"
        )
    if isinstance(form, Text) and form.text:
        raise InputError('--objective kto needs a prompt and its answer, but this row is "text"')
    if isinstance(form, Chat):
        if "prompt" in rest and _is_standard(rest, [rest.get("completion")]):
            form = Text(rest["prompt"] + rest["completion"], rest["prompt"])
        elif not rest.keys().isdisjoint(_CHATS):
            form.trained = form.trained[-1:]
    return Judged(form, _IS_DESIRABLE[str(fields[key]).strip().lower()])


def prompt_of(fields: Fields, on_unused: OnUnused, folder: Path = Path()) -> Chat | None:
    """What a row asks, as it would be trained. It need have no answer.

    Without a prompt `text` asks, unless it is the caption of the row's media.
    """
    row = _Row(fields)
    _check_videos(row)
    files = files_of(row)
    row.read |= {*_ANSWERS, *_CHOSEN, *_REJECTED}
    is_answered = not fields.keys().isdisjoint(_ANSWERS)
    asking = {*_CHATS, *_PROMPTS, *(_INPUTS if is_answered or "text" not in fields else ())}
    if fields.keys().isdisjoint(asking) and not files:
        names = ("source", "text") if "target" in fields else ("text", "source")
        if key := next((name for name in names if name in fields), None):
            row["prompt"] = fields[key]
        elif isinstance(whole := row.get(_key(row, _CHOSEN) or ""), list):
            row["messages"] = whole
        else:
            return None
    elif fields.keys().isdisjoint(asking) and "text" in row:
        on_unused(["text"])
    if key := _key(row, _CHATS):
        messages = clean_messages(parse_cell(row[key]), key, is_history=True)
        has_answer = len(messages) > 1 and messages[-1]["role"] == "assistant"
        chat = _chat(row, messages[: len(messages) - has_answer], [])
    else:
        chat = _chat(row, _context(row), [])
    chat.messages = bind_media(chat.messages, folder, files)
    _report_unused(row, chat, on_unused)
    return chat


def named_media(messages: list[Message]) -> list[Message]:
    """For showing: each file is its name in the text."""
    names = (f"[{file.modality}: {file.name}]" for file in media_of(messages))
    return [
        {key: value for key, value in m.items() if key != "media"}
        | {"content": MEDIUM.sub(lambda _: next(names), m["content"])}
        if "media" in m
        else m
        for m in messages
    ]


def _report_unused(row: _Row, form: Text | Chat, on_unused: OnUnused) -> None:
    if left := [key for key in row if key in _CONTENT and key not in row.read and row[key] != []]:
        said = [form.text] if isinstance(form, Text) else [m["content"] for m in form.messages]
        if unused := [key for key in left if not _is_repeat(row[key], "\n".join(said))]:
            on_unused(unused)


def _is_repeat(value: Any, text: str) -> bool:
    """Data sets often have a prompt or a chat twice, in two forms."""
    items = value if isinstance(value, list) else [value]
    parts = [
        item.get("content", item.get("value")) if type(item) is dict else item for item in items
    ]
    return all(isinstance(part, str) and part.strip() in text for part in parts)


def files_of(row: Fields) -> list[MediaFile]:
    files = []
    for key in filter(row.get, MEDIA_COLUMNS):
        value = row[key]
        value = parse_cell(value) if isinstance(value, str) and value[0] == "[" else value
        items = value if isinstance(value, list) else [value]
        files += [media_file(MEDIA_COLUMNS[key], item) for item in items]
    return files


def _check_videos(row: Fields) -> None:
    for key in VIDEO_COLUMNS:
        if row.get(key) not in (None, []):
            raise InputError(
                f'this row has "{key}", but videos are not supported\n'
                f"  To leave that out, use --columns {key}=."
            )


def _check_marks(row: Fields) -> None:
    if MARKING_COLUMNS.isdisjoint(row):
        return
    _check_videos(row)
    for key in row.keys() & {*_VERDICTS, *_VETOES}:
        value = str(row[key]).lower()
        # Beside anything but a completion, a label of 0 is a class. So is a loss of 0 a figure.
        is_data = key == "loss" or (key == "label" and "completion" not in row)
        if value == "false" or (value in ("0", "0.0") and not is_data):
            cause = f'"{key}" is {value}, so this answer must not be learned'
        elif key in _VERDICTS and value not in ("true", "1", "1.0"):
            cause = f'"{key}" is {show(row[key])}, but all rows weigh the same'
        else:
            continue
        offer = " To learn from bad answers, use --objective kto." * (key in _JUDGEMENTS)
        raise InputError(f"{cause}\n  Remove the row, or use --columns {key}=.{offer}")


def _form_of(row: Fields, fields: Fields, has_media: bool) -> Tokens | Text | Chat | Pair:
    if "input_ids" in row:
        return _tokens(row)
    if "chosen_ids" in row and "rejected_ids" in row:
        prompt, *sides = (_numbers(row, key) if key in row else [] for key in _TOKEN_PAIR)
        return Pair(*(Tokens(prompt + ids, [IGNORED] * len(prompt) + ids) for ids in sides))
    if (chosen := _key(row, _CHOSEN)) and (rejected := _key(row, _REJECTED)):
        return _pair(row, fields, has_media, chosen, rejected)
    if key := _key(row, _CHATS):
        messages = clean_messages(parse_cell(row[key]), key)
        is_open = bool(messages) and messages[-1]["role"] != "assistant"
        if is_open and (answer := _key(row, _ANSWERS)):
            return _answered(row, answer, messages)
        return _chat(row, [], messages)
    answer = _key(row, _ANSWERS)
    if answer and any(key in fields for key in (*_PROMPTS, *_INPUTS)):
        return _answered(row, answer)
    # Beside any other answer, "source" tells where the row came from.
    if answer == "target" and "source" in fields:
        row["prompt"] = fields["source"]
        return _answered(row, answer)
    if has_media and bool(answer) != ("text" in row):  # A caption or a transcript.
        return _answered(row, answer or "text")
    if "text" in row:
        if answer:
            raise InputError(
                f'"text" may be plain text, or the prompt of "{answer}"\n'
                f"  Say which: --columns prompt=text, or --columns {answer}= to leave that out."
            )
        return Text(_text(row["text"], "text"))
    needed = (*_CHATS, *_ANSWERS, *_CHOSEN, *_REJECTED, "text", "input_ids")
    if any(fields.get(key) == "" for key in needed):
        return Text("")
    raise InputError(
        f"cannot tell what this row is from its keys {show(list(fields))}\n"
        '  A row has "messages", "prompt" and "completion", "chosen" and "rejected", or "text".\n'
        "  Map other names, as in --columns prompt=NAME,completion=NAME."
    )


def _key(row: Fields, names: tuple[str, ...]) -> str | None:
    found = [name for name in names if name in row]
    if len(found) > 1 and found[0] != names[0] and row[found[0]] != row[found[1]]:
        raise InputError(
            f'both "{found[0]}" and "{found[1]}" could be the {names[0]}\n'
            f"  Choose one, as in --columns {names[0]}={found[0]}."
        )
    return found[0] if found else None


def _is_texts(value: Any) -> bool:
    return isinstance(value, list) and all(isinstance(item, str) for item in value)


def _text(value: Any, key: str) -> str:
    """A list is one text in sentences."""
    if isinstance(value, str):
        return value
    if isinstance(value, int | float) and value == value:
        return json.dumps(value)
    if not _is_texts(value):
        raise InputError(f'"{key}" must be text, but is {show(value)}')
    return " ".join(part.strip() for part in value)


def _turns(value: Any, key: str, role: str) -> list[Message]:
    if isinstance(value, dict):
        return clean_messages(value.get("messages", [value]), key)
    if isinstance(value, list) and not _is_texts(value):
        return clean_messages(value, key)
    return [{"role": role, "content": _text(value, key)}]


def _context(row: Fields) -> list[Message]:
    """The turns before the answer."""
    keys = [key for key in (_key(row, _PROMPTS), *_INPUTS) if key and key in row]
    key, *inputs = keys or [_key(row, _CHATS) or "prompt"]
    turns = _turns(parse_cell(row[key]) if key in _CHATS else row.get(key, ""), key, "user")
    for name in inputs if turns else []:
        # Some data sets have put the input into the prompt already, on lines of its own.
        if (text := _text(row[name], name)).strip() and (
            key != "prompt" or f"\n{text.strip()}\n" not in f"\n{turns[-1]['content']}\n"
        ):
            turns[-1]["content"] += f"\n\n{text}"
    history = parse_cell(row.get("history", []))
    if isinstance(history, list) and all(_is_texts(two) and len(two) == 2 for two in history):
        roles = ("user", "assistant")
        history = [{"role": roles[i], "content": two[i]} for two in history for i in (0, 1)]
    return clean_messages(history, "history") + turns


def _variables(row: Fields) -> Fields:
    variables = parse_cell(row.get("chat_template_kwargs", {}))
    documents = parse_cell(row.get("documents", []))
    if not isinstance(variables, dict) or not isinstance(documents, list):
        raise InputError('"chat_template_kwargs" must be an object, and "documents" a list')
    return variables | {"documents": documents} if documents else variables


def _chat(row: Fields, context: list[Message], rest: list[Message]) -> Chat:
    has_own = any(message["role"] == "system" for message in (context + rest)[:1])
    if not has_own and (system := _key(row, _SYSTEM)):
        context = _turns(row[system], system, "system") + context
    answers = {len(context) + i: m for i, m in enumerate(rest) if m["role"] == "assistant"}
    # OpenAI's preference rows keep the tools beside the prompt's messages.
    holder = row["input"] if isinstance(dict.get(row, "input"), dict) else row
    return Chat(
        context + rest,
        clean_tools(holder.get(_key(holder, _TOOLS) or "")),
        [index for index, message in answers.items() if message.get("weight", 1)],
        [message["content"] for message in answers.values()][-1:],
        {} if row.keys().isdisjoint(_VARIABLES) else _variables(row),
    )


def _answered(row: Fields, key: str, context: list[Message] | None = None) -> Chat | Text:
    texts = row[key] if _is_texts(row[key]) else None
    answer = _turns(texts[0] if texts else row[key], key, "assistant")
    if not any(message["content"].strip() or "tool_calls" in message for message in answer):
        return Text("")
    chat = _chat(row, context or _context(row), answer)
    chat.references = texts or chat.references
    return chat


def _is_standard(columns: Fields, answers: list[Any]) -> bool:
    """TRL's standard form: plain strings, which take no template."""
    asked = columns.keys() & {*_CHATS, *_PROMPTS, *_INPUTS, *_SYSTEM, *_TOOLS, "history"}
    return asked <= {"prompt"} and _is_texts([columns.get("prompt", ""), *answers])


def _pair(row: Fields, columns: Fields, has_media: bool, *keys: str) -> Pair:
    """Blank columns count too, so that all rows of a table are read alike."""
    values = [row[key] for key in keys]
    if _is_standard(columns, values) and not has_media:
        prompt = row.get("prompt", "")
        texts = [prompt + value for value in values]
        prompt = prompt or texts[0][: shared_length(*texts)].removesuffix(" ")
        return Pair(*(Text(text, prompt) for text in texts))
    sides = [_turns(row[key], key, "assistant") for key in keys]
    if sides[0] and sides[0][0]["role"] in ("system", "user"):
        # Each side is a whole chat, and a "prompt" beside them only repeats its start.
        same = [a == b for a, b in zip(sides[0][:-1], sides[1][:-1], strict=False)]
        shared = [*same, False].index(False)
        if not shared:
            raise InputError(f'"{keys[0]}" and "{keys[1]}" do not begin with the same prompt')
        return Pair(*(_chat(row, side[:shared], side[shared:]) for side in sides))
    return Pair(*(_chat(row, _context(row), side) for side in sides))


def _numbers(row: Fields, key: str) -> list[int]:
    values = parse_cell(row[key])
    if isinstance(values, list) and set(map(type, values)) <= {int}:
        return values
    # Tables write 5.0 once a column has held a missing value.
    if isinstance(values, list) and all(type(v) in (int, float) and v % 1 == 0 for v in values):
        return list(map(int, values))
    raise InputError(f'"{key}" must be a list of whole numbers, but is {show(values)}')


def _tokens(row: Fields) -> Tokens:
    ids = _numbers(row, "input_ids")
    columns = {k: _numbers(row, k) for k in ("labels", "attention_mask", *_MASKS) if k in row}
    for key, values in columns.items():
        if len(values) != len(ids):
            raise InputError(f'"{key}" has {len(values)} entries, but "input_ids" has {len(ids)}')
    lengths = _numbers(row, "seq_lengths") if "seq_lengths" in row else []
    places = _numbers(row, "position_ids") if "position_ids" in row else []
    real = columns.get("attention_mask", [1] * len(ids))
    if len(lengths) > 1 or list(compress(places, real)).count(0) > 1 or max(real, default=0) > 1:
        raise InputError("this row holds several packed examples\n  Give each a row of its own.")
    labels = columns.get("labels", ids)
    for mask in (columns[key] for key in _MASKS if key in columns):
        labels = [label if kept else IGNORED for label, kept in zip(labels, mask, strict=True)]
    # Examples are packed, so padding is simply left out.
    return Tokens(list(compress(ids, real)), list(compress(labels, real)))
