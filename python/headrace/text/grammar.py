"""Constrained decoding, through llguidance."""

import json
import re
from collections.abc import Sequence
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from headrace.errors import InputError
from headrace.text import harmony
from headrace.text.answer import END_THINK, THINK, Conventions
from headrace.text.codec import Codec
from headrace.text.tool_calls import HARMONY, CallForm

# With free white space a model can pad for ever, and little is forced.
_JSON_STYLE = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}


def _styled(schema: Any) -> str:
    if not isinstance(schema, dict):
        raise InputError("a JSON schema must be an object")
    return json.dumps({"x-guidance": _JSON_STYLE} | schema)


def _cause(error: str) -> str:
    return " ".join(error.split("<state>")[0].split())[:400]


class Guide:
    """One answer's way through a grammar. It holds off while the model reasons."""

    def __init__(
        self, matcher: LLMatcher, grammars: "Grammars", reasoning: str, size_bytes: int
    ) -> None:
        self.size_bytes = size_bytes  # About what each copy takes.
        self._matcher = matcher
        self._grammars = grammars
        self._reasoning = reasoning

    def fork(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._grammars, self._reasoning, self.size_bytes)

    def advance(self, sampled: int | None) -> tuple[list[int], bytes, str]:
        """The tokens that are forced next, a bit for each that may follow, and an error."""
        think, end_think = self._grammars.think_ids
        if self._reasoning == "may" and sampled is None and think is not None:
            mask = bytearray(self._matcher.compute_bitmask())
            mask[think // 8] |= 1 << think % 8
            return [], bytes(mask), self._error()
        if self._reasoning == "may":
            self._reasoning = "begun" if sampled == think else "none"
        if self._reasoning == "begun":
            if sampled != end_think:
                return [], self._grammars.all_but_the_end, ""
            self._reasoning = "none"
        elif sampled is not None:
            self._matcher.consume_token(sampled)
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        return forced, self._matcher.compute_bitmask(), self._error()

    def _error(self) -> str:
        error = self._matcher.get_error()
        return f"the grammar failed: {_cause(error)}" if error else ""


class Grammars:
    def __init__(self, codec: Codec, vocabulary: int, end_ids: Sequence[int]) -> None:
        if not end_ids:
            raise InputError("a grammar needs an end token, but the model names none")
        self._tokenizer = codec.tokenizer
        size = max(vocabulary, self._tokenizer.get_vocab_size())
        source = self._tokenizer.to_str()
        if self._tokenizer.token_to_id(harmony.CHANNEL) is not None:
            # Under their own names, forced text that spells a marker would become that token.
            for marker in harmony.MARKERS:
                source = source.replace(f'"{marker}"', f'"<{harmony.PLAIN}{marker[1:]}"')
        try:
            self._vocabulary = LLTokenizer(source, size, list(end_ids))
        except ValueError as error:
            raise InputError(f"grammars cannot use this tokenizer: {error}") from None
        self.think_ids = [self._tokenizer.token_to_id(marker) for marker in (THINK, END_THINK)]
        bits = (1 << size) - 1 - sum(1 << token for token in set(end_ids))
        self.all_but_the_end = bits.to_bytes((size + 7) // 8, "little")

    def guide(self, kind: str, value: Any, conventions: Conventions) -> Guide:
        """`kind` is json, regex, choice, grammar (Lark or GBNF) or lark. Raises InputError."""
        text = _styled(value) if kind == "json" else value
        if kind == "choice":
            # As one lexeme, since the parser takes only so many alternatives.
            kind, text = (
                "lark",
                "start: CHOICE\nCHOICE: "
                + " | ".join(json.dumps(each, ensure_ascii=False) for each in value),
            )
        try:
            grammar = grammar_from(kind, text)  # type: ignore[arg-type]
        except ValueError as error:
            raise InputError(f"the grammar is invalid: {_cause(str(error))}") from None
        reasoning = conventions.reasoning
        if conventions.has_channels:
            grammar, reasoning = self._in_channels(grammar, conventions), "none"
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"the grammar is invalid: {_cause(matcher.get_error())}")
        return Guide(matcher, self, reasoning, 2**18 + 64 * len(grammar))

    def _in_channels(self, grammar: str, conventions: Conventions) -> str:
        """Free reasoning, and then `grammar` in the final message, or as the whole of a call."""
        thought = f"{harmony.CHANNEL}analysis{harmony.MESSAGE}"
        start = f"({self._spelled(thought)} /(?s:.*)/ {self._spelled(harmony.NEXT)})? "
        start = start if conventions.reasoning == "may" else ""
        if not (conventions.calls or conventions.is_in_final):
            start += self._spelled(f"{harmony.CHANNEL}final{harmony.MESSAGE}")
        is_lark = not grammar.lstrip().startswith("{")
        own, *more = [{"lark_grammar": grammar}] if is_lark else json.loads(grammar)["grammars"]
        own = {"name": "answer"} | own
        outer = {"lark_grammar": f"start: {start} @{own['name']}"}
        return json.dumps({"grammars": [outer, own, *more]})

    def calls_in_lark(self, form: CallForm, functions: Sequence[Any], several: bool) -> str:
        """A grammar for calls of these functions, as the model writes them."""
        rules = []
        for i, function in enumerate(functions):
            start = json.dumps({"name": function["name"]})[:-1] + f', "{form.arguments_key}": '
            call = f'{json.dumps(start)} json{i} "}}"'
            if form is HARMONY:
                header = self._spelled(f"{form.opener}commentary to=functions.")
                kind = self._spelled(f" {harmony.CONSTRAIN}json{harmony.MESSAGE}")
                call = f"{header} {json.dumps(function['name'])} {kind} json{i}"
            schema = function.get("parameters") or {"additionalProperties": False}
            if isinstance(schema, dict):
                schema = {"type": "object", "additionalProperties": "properties" not in schema} | (
                    schema
                )
            rules += [f"call{i}: {call}", f"json{i}: %json {_styled(schema)}"]
        rules.append("call: " + " | ".join(f"call{i}" for i in range(len(functions))))
        if form.bare or form is HARMONY:
            start = "call"
        elif form.in_a_list:
            more = '(", " call)*' if several else ""
            start = f'{self._marker(form.opener)} "[" call {more} "]"'
        else:
            one = f'{self._marker(form.opener)} "\\n" call "\\n" {self._marker(form.closer)}'
            start = f'{one} ("\\n" {one})*' if several else one
        return "\n".join([f"start: {start}", *rules])

    def _spelled(self, text: str) -> str:
        return " ".join(map(self._marker, filter(None, re.split(r"(<\|\w+\|>)", text))))

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_to_id(text)
        is_special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else json.dumps(text)
