"""Constrained decoding, through llguidance."""

import json
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, grammar_from

from headrace.errors import InputError
from headrace.text.answer import Conventions, Functions
from headrace.text.codec import Codec
from headrace.text.forms import FORMS, Form, channels, harmony
from headrace.text.rules import Rules, literal, styled
from headrace.text.schemas import parameters_of

if TYPE_CHECKING:
    from tokenizers import Tokenizer


class Thought(NamedTuple):
    """The tokens around reasoning."""

    start: int | None
    end: int | None
    between: bytes  # A bit for each.
    after: list[int]


def _cause(error: str) -> str:
    return " ".join(error.split("<state>")[0].split())[:400]


def _source_of(tokenizer: "Tokenizer") -> str:
    """For llguidance, which fails where forced text spells what it takes for a special token."""
    source = str(tokenizer.to_str())
    if tokenizer.token_to_id(channels.CHANNEL) is not None:
        for marker in channels.MARKERS:
            source = source.replace(f'"{marker}"', f'"<{harmony.PLAIN}{marker[1:]}"')
    # It takes every added token in angle brackets for one, and Gemma has HTML's tags among them.
    start = source.index("[", source.index('"added_tokens"'))
    added, end = json.JSONDecoder().raw_decode(source, start)
    markers = {m for f in FORMS for m in (f.think, f.end_think, *f.call_markers, *f.tokens)}
    kept = [
        token
        for token in added
        if token["special"]
        or (text := token["content"]) in markers
        or not text.startswith("<")
        or tokenizer.model.token_to_id(text) is None
    ]
    return source if kept == added else source[:start] + json.dumps(kept) + source[end:]


class Guide:
    """One answer's way through a grammar. It holds off while the model reasons."""

    def __init__(
        self, matcher: LLMatcher, thought: Thought, reasoning: str, size_bytes: int
    ) -> None:
        self.size_bytes = size_bytes  # About what each copy takes.
        self._matcher = matcher
        self._thought = thought
        self._reasoning = reasoning

    def fork(self) -> "Guide":
        return Guide(self._matcher.deep_copy(), self._thought, self._reasoning, self.size_bytes)

    def advance(self, sampled: int | None) -> tuple[list[int], bytes, str]:
        """The tokens that are forced next, a bit for each that may follow, and an error."""
        think, gap = self._thought.start, []
        if self._reasoning == "may" and sampled is None and think is not None:
            mask = bytearray(self._matcher.compute_bitmask())
            mask[think // 8] |= 1 << think % 8
            return [], bytes(mask), self._error()
        if self._reasoning == "may":
            self._reasoning = "begun" if sampled == think else "none"
        if self._reasoning == "begun":
            if sampled != self._thought.end:
                return [], self._thought.between, ""
            self._reasoning, gap = "none", self._thought.after
        elif sampled is not None:
            self._matcher.consume_token(sampled)
        forced = self._matcher.compute_ff_tokens()
        self._matcher.consume_tokens(forced)
        return gap + forced, self._matcher.compute_bitmask(), self._error()

    def _error(self) -> str:
        error = self._matcher.get_error()
        return f"the grammar failed: {_cause(error)}" if error else ""


class Grammars:
    def __init__(self, codec: Codec, vocabulary: int, end_ids: Sequence[int]) -> None:
        if not end_ids:
            raise InputError("a grammar needs an end token, but the model names none")
        self._tokenizer = codec.tokenizer
        size = max(vocabulary, self._tokenizer.get_vocab_size())
        try:
            self._vocabulary = LLTokenizer(_source_of(self._tokenizer), size, list(end_ids))
        except ValueError as error:
            raise InputError(f"grammars cannot use this tokenizer: {error}") from None
        bits = (1 << size) - 1 - sum(1 << token for token in set(end_ids))
        self._all_but_the_end = bits.to_bytes((size + 7) // 8, "little")

    def guide(self, kind: str, value: Any, conventions: Conventions) -> Guide:
        """`kind` is json, regex, choice, grammar (Lark or GBNF) or lark. Raises InputError."""
        text = styled(value) if kind == "json" else value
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
        form = conventions.form
        grammar = form.enclose(Rules(self._marker), grammar, conventions)
        limits = LLParserLimits(verbose_errors=False)
        matcher = LLMatcher(self._vocabulary, grammar, log_level=0, limits=limits)
        matcher.compute_bitmask()
        if matcher.is_error():
            raise InputError(f"the grammar is invalid: {_cause(matcher.get_error())}")
        think, end_think = map(self._tokenizer.token_to_id, form.thought_tokens or ("", ""))
        after = self._tokenizer.encode(form.after_thought, add_special_tokens=False).ids
        thought = Thought(think, end_think, self._all_but_the_end, after)
        reasoning = conventions.reasoning if form.thought_tokens else "none"
        return Guide(matcher, thought, reasoning, 2**18 + 64 * len(grammar))

    def calls_in_lark(self, form: Form, functions: Functions, several: bool) -> str:
        """A grammar for calls of these functions, as the model writes them."""
        rules, calls = Rules(self._marker), []
        for name, function in functions.items():
            if not isinstance(schema := parameters_of(function), dict):
                raise InputError("a JSON schema must be an object")
            try:
                calls.append(rules.add(form.call_rule(rules, name, schema)))
            except RecursionError:
                raise InputError(f"the schema of {name} is nested too deeply") from None
        return rules.grammar(form.calls_rule(rules, rules.add(" | ".join(calls)), several))

    def _marker(self, text: str) -> str:
        token = self._tokenizer.token_to_id(text)
        is_special = token is not None and self._vocabulary.is_special_token(token)
        return f"<[{token}]>" if is_special else literal(text)
