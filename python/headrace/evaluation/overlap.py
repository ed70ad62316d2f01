"""How far outputs agree with their references. Each metric keeps sums, never the texts."""

import unicodedata
from collections import Counter
from decimal import Decimal
from typing import Any

import regex

from headrace.errors import InputError
from headrace.speech.errors import UNSPACED

_NUMBER = r"(?:(?<![\d)])-)?\d+(?:,\d{3}(?!\d))*(?:\.\d+)?"
_WORD = regex.compile(rf"(?V1)(?=\p{{L}})[{UNSPACED}]\p{{M}}*|[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED}]+")


class ExactMatch:
    def __init__(self, extract: str | None) -> None:
        self._matches = 0
        try:
            self._pattern = extract and regex.compile(_NUMBER if extract == "number" else extract)
        except regex.error as error:
            raise InputError(f"--extract: not a regular expression: {error}") from None

    def _key(self, text: str, is_reference: bool) -> str | Decimal | None:
        """A reference may be the bare answer, but an output must have a match."""
        if self._pattern and (found := list(self._pattern.finditer(text))):
            text = next(filter(None, found[-1].groups()), found[-1][0])
        elif self._pattern and not is_reference:
            return None
        text = unicodedata.normalize("NFC", text.strip())
        return Decimal(text.replace(",", "")) if regex.fullmatch(_NUMBER, text) else text

    def add(self, output: str, references: list[str]) -> None:
        self._matches += self._key(output, False) in [self._key(each, True) for each in references]

    def result(self, count: int) -> dict[str, float]:
        return {"exact_match": self._matches / count}


class Bleu:
    def __init__(self, letters: Counter[str]) -> None:
        """The `letters` of the references choose the tokenizer, among those with no download."""
        from sacrebleu.metrics.bleu import BLEU

        def share(scripts: str) -> float:
            own = regex.compile(f"[{scripts}]")
            return sum(n for c, n in letters.items() if own.match(c)) / max(letters.total(), 1)

        is_chinese = share(r"\p{Han}") > 0.9 * share(UNSPACED)
        tokenize = "13a" if share(UNSPACED) < 0.2 else "zh" if is_chinese else "char"
        self._bleu = BLEU(tokenize=tokenize)
        self._sums = [0] * 10
        self._reference_counts: set[int] = set()

    def add(self, output: str, references: list[str]) -> None:
        one = self._bleu.corpus_score([output], [[each] for each in references])
        figures = [*one.counts, *one.totals, one.sys_len, one.ref_len]
        self._sums = [a + b for a, b in zip(self._sums, figures, strict=True)]
        self._reference_counts.add(len(references))
        # Its tokenizers remember 65,536 texts each, which --ram has no room for.
        tokenizer: Any = type(self._bleu.tokenizer)
        for kind in tokenizer.__base__.__subclasses__():
            kind.__call__.cache_clear()

    @property
    def signature(self) -> str:
        self._bleu.num_refs = -1 if len(self._reference_counts) > 1 else self._bleu.num_refs
        return str(self._bleu.get_signature())

    def result(self, count: int) -> dict[str, float]:
        sums = self._sums
        return {"bleu": self._bleu.compute_bleu(sums[:4], sums[4:8], sums[8], sums[9], "exp").score}


class Rouge:
    def __init__(self) -> None:
        from rouge_score.rouge_scorer import RougeScorer  # type: ignore[import-untyped]

        self._sums = dict.fromkeys(["rouge1", "rouge2", "rougeL"], 0.0)
        self._scorer = RougeScorer(list(self._sums), tokenizer=self)

    @staticmethod
    def tokenize(text: str) -> list[str]:
        """For ASCII it is the library's own, which drops every other letter."""
        return _WORD.findall(unicodedata.normalize("NFC", text).lower())

    def add(self, output: str, references: list[str]) -> None:
        for name, score in self._scorer.score_multi(references, output).items():
            self._sums[name] += score.fmeasure

    def result(self, count: int) -> dict[str, float]:
        return {name: 100 * total / count for name, total in self._sums.items()}
