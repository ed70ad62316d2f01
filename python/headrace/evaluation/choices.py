"""Rows of multiple choice, worded as lm-eval words MMLU, ARC and HellaSwag."""

import itertools
import re
from dataclasses import dataclass
from string import ascii_uppercase
from typing import Any

from headrace.errors import InputError
from headrace.text.messages import parse_cell, show

_ANSWER_KEYS = ("answerkey", "answer", "label", "gold", "target")


@dataclass
class Choice:
    """Each of `endings` follows `context` after a space."""

    context: str
    endings: list[str]
    answer: int


def _first(fields: dict[str, Any], *keys: str) -> Any:
    return next((fields[key] for key in keys if fields.get(key) not in (None, "")), None)


def _texts(values: Any) -> list[str]:
    if isinstance(values, list) and 2 <= len(values) <= len(ascii_uppercase):
        texts = [str(value).strip() for value in values if isinstance(value, str | int | float)]
        if len(texts) == len(values) and all(texts):
            return texts
    raise InputError(f"the choices must be a list of 2 to 26 texts, but are {show(values)}")


def _index(answer: Any, texts: list[str], labels: list[str]) -> int:
    word = str(answer).strip()
    if isinstance(answer, str) and word.upper() in labels:
        return labels.index(word.upper())
    found = {i for i in range(len(texts)) if word in (str(i), f"{i}.0")}
    if isinstance(answer, str):
        found |= {texts.index(word)} if word in texts else set()
    if len(found) != 1:
        cause = "both a choice's text and another's number" if found else "none of the choices"
        raise InputError(
            f"the answer {show(answer)} is {cause}\n"
            f"  Give one of {', '.join(labels)}, a number from 0, or the choice's text."
        )
    return found.pop()


def _without_wikihow_marks(text: str) -> str:
    return re.sub(r"\[.*?\]", "", text.strip().replace(" [title]", ". ")).replace("  ", " ")


def as_choice(fields: dict[str, Any]) -> Choice | None:
    """None if the row has no choices."""
    if isinstance(nested := fields.get("question"), dict):  # As AI2 published ARC.
        fields = fields | {"question": nested.get("stem"), "choices": nested.get("choices")}
    columns = list(itertools.takewhile(fields.__contains__, ascii_uppercase.lower()))
    while columns and fields[columns[-1]] in (None, ""):
        columns.pop()
    given = parse_cell(_first(fields, "choices", "endings", "options"))
    if given is None and len(columns) < 2:
        return None
    if isinstance(given, list) and given and all(isinstance(each, dict) for each in given):
        given = {key: [each.get(key) for each in given] for key in ("text", "label")}
    is_arc = isinstance(given, dict) and "text" in given
    texts = _texts(given["text"] if is_arc else given or [fields[key] for key in columns])
    letters = list(ascii_uppercase[: len(texts)])
    labels = [each.upper() for each in _texts(given.get("label", letters))] if is_arc else letters
    if (answer := _first(fields, *_ANSWER_KEYS)) is None:
        raise InputError('this row has choices, but no "answer", "answerKey" or "label"')
    answer = _index(str(answer) if is_arc else answer, texts, labels[: len(texts)])
    if "activity_label" in fields and "ctx_a" in fields:
        start = f"{fields['ctx_a']} {str(fields.get('ctx_b') or '').capitalize()}"
        context = _without_wikihow_marks(f"{fields['activity_label']}: {start}")
        return Choice(context, list(map(_without_wikihow_marks, texts)), answer)
    question = _first(fields, "question", "prompt", "query", "ctx", "context")
    if not isinstance(question, str) or not question.strip():
        raise InputError('this row has choices, but no text as "question" or "prompt"')
    if question != fields.get("question"):
        return Choice(question, texts, answer)
    if is_arc:
        return Choice(f"Question: {question.strip()}\nAnswer:", texts, answer)
    lines = [question.strip(), *map("{}. {}".format, letters, texts), "Answer:"]
    if subject := str(fields.get("subject") or "").replace("_", " "):
        lines[:0] = [
            f"The following are multiple choice questions (with answers) about {subject}.\n"
        ]
    return Choice("\n".join(lines), letters, answer)
