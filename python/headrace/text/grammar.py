"""Constrained decoding, through llguidance."""

import itertools
import json
import weakref
from collections import deque
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any, NamedTuple

from headrace.errors import InputError
from headrace.text.answer import Functions
from headrace.text.codec import Codec
from headrace.text.forms import FORMS, Conventions, Form, channels
from headrace.text.markers import PLAIN
from headrace.text.rules import ANY_TEXT, COMPILE_SECONDS, Rules, literal, styled, within_limit
from headrace.text.schemas import parameters_of
from headrace.text.workers import OverrunError, Spawner, Worker

if TYPE_CHECKING:
    from tokenizers import Tokenizer

# What compiling one grammar may take, and what all answers may add to their grammars as they go.
_COMPILE_BYTES, _GROWTH_BYTES = 48 * 2**20, 16 * 2**20
# Processor time for masks. A request earns some with each, and can save up only so much.
_MASK_SECONDS, _SAVED_SECONDS = 0.05, 1.0
_FORGOTTEN_BYTES = 2**21  # Of ended answers, which are freed together.
_OVER = "the grammar is too complex: "


class Thought(NamedTuple):
    """The tokens around reasoning."""

    start: int | None
    end: int | None
    between: bytes  # A bit for each.
    after: list[int]


def _source_of(tokenizer: "Tokenizer") -> str:
    """For llguidance, which fails where forced text spells what it takes for a special token."""
    source = str(tokenizer.to_str())
    if tokenizer.token_to_id(channels.CHANNEL) is not None:
        for marker in channels.MARKERS:
            source = source.replace(f'"{marker}"', f'"<{PLAIN}{marker[1:]}"')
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


class _Masks:
    """The worker that computes masks. It is a cache, as an answer's tokens give its state."""

    def __init__(self, spawner: Spawner) -> None:
        self.worker = Worker(spawner, _GROWTH_BYTES)
        self._numbers = itertools.count()
        self._ended: deque[int] = deque()
        self._ended_bytes = 0

    def number_for(self, owner: object) -> int:
        """What the worker holds under it is freed after its owner."""
        number = next(self._numbers)
        weakref.finalize(owner, self._release, number).atexit = False
        return number

    def _release(self, number: int) -> None:
        """For the garbage collector, which may run on a thread that has the turn."""
        self._ended.append(number)
        self._ended_bytes += self.worker.held.get(number, 0)
        if self._ended_bytes > _FORGOTTEN_BYTES and self.worker.turn.acquire(blocking=False):
            try:
                self.tidy()
            finally:
                self.worker.turn.release()

    def tidy(self) -> None:
        if self._ended_bytes > _FORGOTTEN_BYTES or len(self._ended) > 64:
            ended, self._ended_bytes = [self._ended.popleft() for _ in range(len(self._ended))], 0
            if ended := [number for number in ended if self.worker.held.pop(number, 0)]:
                with suppress(OverrunError):
                    self.worker.call(COMPILE_SECONDS, "forget", ended)


@dataclass
class _Shared:
    """By the answers of one request."""

    masks: _Masks
    grammars: tuple[str, ...]  # An answer must fit one of them.
    thought: Thought
    compiled_bytes: int
    answer_bytes: int
    seconds: float = _SAVED_SECONDS

    def __post_init__(self) -> None:
        self.number = self.masks.number_for(self)


class Guide:
    """One answer's way through a grammar. It holds off while the model reasons."""

    def __init__(self, shared: _Shared, reasoning: str) -> None:
        self._shared, self._reasoning = shared, reasoning
        self._tokens: list[int] = []
        self._number = shared.masks.number_for(self)

    def bytes_for(self, answers: int) -> int:
        """About what the grammar takes with this many forks."""
        return self._shared.compiled_bytes + answers * self._shared.answer_bytes

    def fork(self) -> "Guide":
        """For another answer, from its start."""
        return Guide(self._shared, self._reasoning)

    def advance(self, sampled: int | None) -> tuple[list[int], bytes, str]:
        """The tokens that are forced next, a bit for each that may follow, and an error."""
        try:
            return *self._advance(sampled), ""
        except ValueError as error:
            return [], b"", f"the grammar failed: {error}"
        except OverrunError:
            return [], b"", _OVER + "finding the tokens that it allows is over the limits"

    def _advance(self, sampled: int | None) -> tuple[list[int], bytes]:
        thought, gap = self._shared.thought, []
        if self._reasoning == "may" and sampled is None and thought.start is not None:
            mask = bytearray(self._step([], False)[1])
            mask[thought.start // 8] |= 1 << thought.start % 8
            return [], bytes(mask)
        if self._reasoning == "may":
            self._reasoning = "begun" if sampled == thought.start else "none"
        if self._reasoning == "begun":
            if sampled != thought.end:
                return [], thought.between
            self._reasoning, gap, sampled = "none", thought.after, None
        forced, allowed = self._step([] if sampled is None else [sampled], True)
        return gap + forced, allowed

    def _step(self, tokens: list[int], forces: bool) -> tuple[list[int], bytes]:
        """Others may have filled the worker, so it is tried again in a new one, at a price."""
        shared, worker, number = self._shared, self._shared.masks.worker, self._number
        with worker.turn:
            shared.masks.tidy()
            while shared.seconds > 0:
                try:
                    if number not in worker.held:
                        worker.held[shared.number] = shared.compiled_bytes
                        worker.held[number] = shared.answer_bytes
                        worker.call(COMPILE_SECONDS, "start", number, shared.grammars, self._tokens)
                    found, spent = worker.call(shared.seconds, "step", number, tokens, forces)
                except OverrunError:
                    shared.seconds -= _SAVED_SECONDS / 2
                    continue
                shared.seconds = min(shared.seconds - spent + _MASK_SECONDS, _SAVED_SECONDS)
                self._tokens += tokens + found[0]
                return found[0], found[1]
        raise OverrunError


class Grammars:
    """Any thread may use it. Its methods raise InputError."""

    def __init__(self, codec: Codec, vocabulary: int, end_ids: Sequence[int]) -> None:
        if not end_ids:
            raise InputError("a grammar needs an end token, but the model names none")
        self._tokenizer = codec.tokenizer
        size = max(vocabulary, self._tokenizer.get_vocab_size())
        self._spawner = Spawner(lambda: (_source_of(codec.tokenizer), size, list(end_ids)))
        # A grammar is tried in a worker of its own, where a failure costs no answer its state.
        self._trials, self._masks = Worker(self._spawner, _COMPILE_BYTES), _Masks(self._spawner)
        workers_bytes = self._trials.size_bytes + self._masks.worker.size_bytes
        self.size_bytes = self._spawner.resident_bytes + workers_bytes
        bits = (1 << size) - 1 - sum(1 << token for token in set(end_ids))
        self._all_but_the_end = bits.to_bytes((size + 7) // 8, "little")
        self._markers: dict[str, str] = {}

    def close(self) -> None:
        for worker in (self._trials, self._masks.worker):
            with worker.turn:
                worker.close()
        self._spawner.close()

    def _try(self, name: str, *arguments: Any) -> Any:
        try:
            with self._trials.turn:
                return self._trials.call(COMPILE_SECONDS, name, *arguments)[0]
        except ValueError as error:
            raise InputError(f"the grammar is invalid: {error}") from None
        except OverrunError:
            limits = f"{_COMPILE_BYTES >> 20} MiB or {COMPILE_SECONDS} s"
            raise InputError(
                f"{_OVER}it is nested too deeply, or takes over {limits} to compile"
            ) from None

    def guide(
        self, content: tuple[str, Any] | None, calls: Sequence[str], conventions: Conventions
    ) -> Guide:
        """For an answer that is this content, or fits one of the Lark grammars for calls.

        The kind of the content is json, regex, choice, grammar (Lark or GBNF) or lark.
        """
        form, rules = conventions.form, Rules(self._marker)
        grammars = [form.enclose(rules, each, conventions) for each in calls]
        if content:
            # Where a call may come, the prompt leaves it to the model to open its message.
            own = replace(conventions, functions={}, reasoning="may") if calls else conventions
            grammars.append(form.enclose(rules, self._convert(*content), own))
        compiled, copied = self._try("measure", tuple(grammars))
        # Compiling takes about three times what it keeps, and a copy grows as it is used.
        sizes = 2**17 + 3 * compiled, 2**17 + copied
        think, end_think = map(self._tokenizer.token_to_id, form.thought_tokens or ("", ""))
        after = self._tokenizer.encode(form.after_thought, add_special_tokens=False).ids
        thought = Thought(think, end_think, self._all_but_the_end, after)
        reasoning = "none" if None in (think, end_think) else conventions.reasoning
        return Guide(_Shared(self._masks, tuple(grammars), thought, *sizes), reasoning)

    def _convert(self, kind: str, value: Any) -> str:
        if kind == "choice":
            # As one lexeme, since the parser takes only so many alternatives.
            listed = " | ".join(json.dumps(each, ensure_ascii=False) for each in value)
            kind, value = "lark", f"start: CHOICE\nCHOICE: {listed}"
        text = within_limit(styled(value) if kind == "json" else value)
        return text if kind == "lark" else within_limit(self._try("convert", kind, text))

    def calls(
        self, form: Form, functions: Functions, several: bool, is_forced: bool, follows_text: bool
    ) -> list[str]:
        """Lark grammars for calls of these functions, as the model writes them.

        Calls that are not forced are held to their schemas only where a function is strict.
        """
        rules, calls = Rules(self._marker), []
        for name, function in functions.items():
            rules.is_strict = function.get("strict") is True
            schema = parameters_of(function) if is_forced or rules.is_strict else {"type": "object"}
            if not isinstance(schema, dict):
                raise InputError("a JSON schema must be an object")
            try:
                calls.append(rules.add(form.call_rule(rules, name, schema)))
            except RecursionError:
                raise InputError(f"the schema of {name} is nested too deeply") from None
        whole = form.calls_rule(rules, rules.add(" | ".join(calls)), several)
        opener = start = self._marker(form.opener)
        if follows_text and opener == literal(form.opener):
            start = rules.shortest(f"{ANY_TEXT} {opener}")
        elif follows_text:
            start = f"{rules.lexeme(_no_call(form, ()))}? {opener}"
        if not form.is_bare:
            return [rules.grammar(whole.replace(opener, start, 1))]
        return [rules.grammar(each) for each in [whole, f"{start} {whole}"][: 2 - is_forced]]

    @staticmethod
    def free_text(form: Form, functions: Functions) -> tuple[str, str]:
        """Content in which the form would read no call."""
        return "lark", f"start: TEXT?\nTEXT: {_no_call(form, list(functions))}"

    def _marker(self, text: str) -> str:
        if text not in self._markers:
            token = self._tokenizer.token_to_id(text)
            is_special = token is not None and self._try("is_special", token)
            self._markers[text] = f"<[{token}]>" if is_special else literal(text)
        return self._markers[text]


def _no_call(form: Form, names: Sequence[str]) -> str:
    """For a lexeme. It has no special token, nor text that spells the opener."""
    lexeme = f"{ANY_TEXT} & ~({ANY_TEXT} {literal(form.opener)} {ANY_TEXT})"
    if form.is_bare and names:
        named = " | ".join(literal(json.dumps(name)) for name in names)
        lexeme += rf' & ~(/\s*\{{(?s:.*)"name"\s*:\s*/ ({named}) {ANY_TEXT})'
    return lexeme
