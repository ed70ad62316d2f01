"""--choices: how likely each label is to follow a prompt, from the prompt's own pass."""

import math
from collections.abc import Sequence
from dataclasses import replace

from headrace.errors import InputError
from headrace.infer.loaded import ModelText
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion
from headrace.infer.settings import Settings
from headrace.text.messages import show

SCORING = Settings(echo=True, logprobs=0, max_tokens=1, temperature=0)
MAX_LABELS, MAX_LABEL_TOKENS = 256, 32


def _starts(ids: Sequence[int], start: Sequence[int]) -> bool:
    return ids[: len(start)] == start


class Labels:
    """A label's last token is never computed, so labels of one token all come from one row."""

    def __init__(self, names: list[str], text: ModelText, after_a_word: bool) -> None:
        if not 2 <= len(names) <= MAX_LABELS:
            raise InputError(f"--choices: expected 2 to {MAX_LABELS} labels, as in yes,no")
        before = "a " * after_a_word
        skipped = len(text.codec.encode_prompt(before.strip(), 8, False) or [])
        self._ids: dict[str, list[int]] = {}
        for name in names:
            ids = (text.codec.encode_prompt(before + name, 2**14, False) or [])[skipped:]
            if not 0 < len(ids) <= MAX_LABEL_TOKENS or ids in self._ids.values():
                cause = f"is there twice, or is not of 1 to {MAX_LABEL_TOKENS} tokens"
                raise InputError(f"--choices: {show(name)} {cause}")
            self._ids[name] = ids
        self.watched = sorted({token for ids in self._ids.values() for token in ids})
        self._stems: list[list[int]] = []
        for ids in sorted(self._ids.values(), key=len, reverse=True):
            if not any(_starts(stem, ids[:-1]) for stem in self._stems):
                self._stems.append(ids[:-1])
        self.rows = len(self._stems[0]) + 1

    def prompts(self, prompt: Prompt) -> list[Prompt]:
        own = Prompt([], [], placed=prompt.placed, processor=prompt.processor)
        own.first_echoed = len(prompt.ids)
        return [replace(own, ids=prompt.ids + stem) for stem in self._stems]

    def probabilities(self, scored: Sequence[Completion]) -> dict[str, float]:
        """They add up to 1. "1" does not count what goes on to "10", if that is a label too."""
        sums = {}
        for name, ids in self._ids.items():
            stem = next(i for i, stem in enumerate(self._stems) if _starts(stem, ids[:-1]))
            rows = zip(scored[stem].logprobs, ids, strict=False)
            sums[name] = sum(dict(row.top)[token] for row, token in rows)
        largest, weights = max(sums.values()), dict[str, float]()
        for name, ids in sorted(self._ids.items(), key=lambda item: -len(item[1])):
            longer = sum(w for other, w in weights.items() if _starts(self._ids[other], ids))
            weights[name] = max(math.exp(sums[name] - largest) - longer, 0)
        return {name: weights[name] / sum(weights.values()) for name in self._ids}
