"""Ollama's Modelfile. Its templates are Go's, so one is made from what the Jinja one renders."""

import re
from collections.abc import Mapping
from string import Template

from headrace.errors import InputError
from headrace.text.template import ChatTemplate

_ROLES = {"S": "system", "U": "user", "A": "assistant"}
_MARK = "\U0010ffe0"

# Ollama joins neighbouring messages of one role, and gives the system's as .System too.
_CHAT = Template("""
{{- $$answered := false }}
{{- if .System }}$system_first{{ else }}$opening{{ end }}
{{- range $$i, $$_ := .Messages }}
{{- $$last := eq (len (slice $$.Messages $$i)) 1 }}
{{- if eq .Role "user" }}
  {{- if $$answered }}$after_answer{{ end }}$system_last{{ .Content }}
  {{- if $$last }}$prompt{{ end }}
{{- else if eq .Role "assistant" }}
  {{- $$answered = true }}$after_question$thinking{{ .Content }}
{{- end }}
{{- end }}""")
# From this, Ollama learns the tags by which it parts reasoning from the answer.
_THINKING = "{{ if and $last .Thinking }}<think>\n{{ .Thinking }}\n</think>\n\n{{ end }}"


def _literal(text: str) -> str:
    """A Go string. The Modelfile's parser drops what is not printable, and ends at quotes."""
    escaped = "".join(
        c if c.isprintable() and c not in '"\\' else "\\n" if c == "\n" else f"\\U{ord(c):08x}"
        for c in text
    )
    return f'{{{{ "{escaped}" }}}}' if text else ""


def _go_template(template: ChatTemplate, start: str) -> str | None:
    """None unless the template only puts fixed text around the messages."""

    def around(roles: str, **extra: bool) -> tuple[str, list[str]]:
        """The order in which the messages come out, and the text around them."""
        chat = [{"role": _ROLES[role], "content": _MARK + role + _MARK} for role in roles]
        try:
            text = template.render(chat, prompt=True, extra=extra)
        except InputError:
            return "", []
        parts = re.split(f"{_MARK}(.){_MARK}", text.removeprefix(start))
        return "".join(parts[1::2]), parts[::2]

    order, texts = around("UAUAU")
    if order != "UAUAU":
        return None
    opening, question, answer, *_, prompt = texts
    rest = [question, answer, question, answer, prompt]
    if texts[1:] != rest or around("U")[1] != [opening, prompt]:
        return None
    order, texts = around("SUAUAU")
    first, last = _literal(opening), ""
    if order == "SUAUAU" and texts[2:] == rest:
        first = _literal(texts[0]) + "{{ .System }}" + _literal(texts[1])
    elif order == "UAUASU" and texts[:5] + texts[6:] == [opening, *rest]:
        last = "{{ if and $last $.System }}{{ $.System }}" + _literal(texts[5]) + "{{ end }}"
    elif "S" in order:
        return None
    else:  # The template has no place for it, so it leads the first question.
        first += "{{ .System }}" + _literal("\n\n")
    ending = _literal(prompt)
    if (unthinking := around("U", enable_thinking=False)[1][-1:]) not in ([], [prompt]):
        choice = "{{ if and $.IsThinkSet (not $.Think) }}"
        ending = choice + _literal(unthinking[0]) + "{{ else }}" + ending + "{{ end }}"
    return _CHAT.substitute(
        system_first=first,
        system_last=last,
        opening=_literal(opening),
        after_question=_literal(question),
        after_answer=_literal(answer),
        prompt=ending,
        thinking=_THINKING if "</think>" in template.source else "",
    )


def make_modelfile(
    file_name: str,
    template: ChatTemplate | None,
    start: str,
    stops: list[str],
    sampling: Mapping[str, float],
    warnings: list[str],
) -> str:
    """`start` is the token that Ollama puts before every prompt."""
    lines = [f"FROM ./{file_name}"]
    if go := _go_template(template, start) if template else "{{ .Prompt }}":
        lines.append(f'TEMPLATE """{go}"""')
    else:
        warnings.append(
            "the chat template is more than fixed text around each message, so the Modelfile has "
            "no TEMPLATE. Write one before using Ollama"
        )
    lines += [
        f'PARAMETER stop "{stop}"' for stop in stops if stop.isprintable() and '"' not in stop
    ]
    lines += [f"PARAMETER {name} {value}" for name, value in sampling.items()]
    return "\n".join(lines) + "\n"
