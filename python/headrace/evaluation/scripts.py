"""How much of a text is written in a wanted script."""

import unicodedata
from collections import Counter

import regex

from headrace.errors import InputError

# With the marks that are a script's own, such as Thai vowels.
LETTER = regex.compile(r"(?V1)[[\p{L}\p{M}]--[\p{Common}\p{Inherited}]]")
# The codes of ISO 15924 that are not values of Unicode's Script property.
_PARTS = {"hant": "Hani", "hans": "Hani", "jpan": "Hani Hira Kana", "kore": "Hang Hani"}


class ScriptShare:
    def __init__(self, name: str) -> None:
        self._name = name.lower()
        self._letters: Counter[str] = Counter()
        parts = _PARTS.get(self._name, regex.escape(name)).split()
        try:
            self._wanted = regex.compile("|".join(rf"\p{{Script={part}}}" for part in parts))
        except regex.error:
            raise InputError(
                f"--script: unknown script {name!r}\n"
                "  Give Hant, Hans, Jpan, Kore, or one of Unicode's, such as Thai, Latn or Arabic."
            ) from None
        if self._name in ("hant", "hans"):
            from opencc import OpenCC

            # Hong Kong's forms, as Taiwan's are told by Big5.
            self._to_traditional, self._to_simplified = OpenCC("s2hk"), OpenCC("t2s")

    def add(self, output: str, references: list[str]) -> None:
        self._letters.update(LETTER.findall(unicodedata.normalize("NFC", output)))

    def _kind_of(self, letter: str) -> str:
        """OpenCC also converts characters that both sides write, such as 台, 里 and 乾."""
        is_common_in_big5 = b"\xa4\x40" <= letter.encode("big5", "ignore") <= b"\xc6\x7e"
        if self._to_simplified.convert(letter) != letter and not letter.encode("gb2312", "ignore"):
            return "hant"
        if self._to_traditional.convert(letter) != letter and not is_common_in_big5:
            return "hans"
        return "both"

    def result(self, count: int) -> dict[str, float]:
        own = Counter({c: n for c, n in self._letters.items() if self._wanted.match(c)})
        share = own.total() / max(self._letters.total(), 1)
        if self._name in ("hant", "hans"):
            # Two characters in three are common to both, so only the others decide.
            kinds: Counter[str] = Counter()
            for letter, times in own.items():
                kinds[self._kind_of(letter)] += times
            share *= kinds[self._name] / max(kinds["hant"] + kinds["hans"], 1)
        return {"script": share}
