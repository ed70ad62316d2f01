"""The word error rate: all edits over all the references' words, after normalising both sides."""

import unicodedata

import regex

# In scripts that put no spaces between words, each letter counts as one.
UNSPACED = r"\p{Han}\p{Hiragana}\p{Katakana}\p{Thai}\p{Lao}\p{Khmer}\p{Myanmar}\p{Tibetan}"
_WORD = regex.compile(rf"(?V1)(?=\p{{L}})[{UNSPACED}]\p{{M}}*|[\p{{L}}\p{{M}}\p{{N}}--{UNSPACED}]+")


def words_of(text: str) -> list[str]:
    """In lower case, without punctuation. Numbers and spellings stay as they are written."""
    return _WORD.findall(unicodedata.normalize("NFKC", text).lower())


def word_errors(output: str, reference: str) -> tuple[int, int]:
    """The fewest substitutions, insertions and deletions, and the reference's words."""
    wanted = words_of(reference)
    row = list(range(len(wanted) + 1))
    for word in words_of(output):
        diagonal, row[0] = row[0], row[0] + 1
        for at, other in enumerate(wanted, 1):
            fewest = min(row[at] + 1, row[at - 1] + 1, diagonal + (word != other))
            diagonal, row[at] = row[at], fewest
    return row[-1], len(wanted)


class WordErrorRate:
    """Of several references, the nearest counts."""

    def __init__(self) -> None:
        self._errors = self._words = 0

    def add(self, output: str, references: list[str]) -> None:
        errors, words = min(word_errors(output, reference) for reference in references)
        self._errors += errors
        self._words += words

    def result(self, count: int) -> dict[str, float]:
        return {"wer": self._errors / max(self._words, 1)}
