"""From token ids back to text, one token at a time."""

import codecs
import re
from collections.abc import Collection, Iterator, Mapping, Sequence
from functools import lru_cache

from headrace.text.codec import Codec

# Byte-level vocabularies spell a printable byte as itself, and the others from U+0100 on.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE} | {
    chr(0x100 + i): byte for i, byte in enumerate(sorted(set(range(256)) - set(_PRINTABLE)))
}
_LATER_BYTES = bytes(range(0x80, 0xC0))


class Pieces:
    """The bytes of each token, which may end inside a character. Without a tokenizer, none."""

    def __init__(self, codec: Codec) -> None:
        self._tokenizer = codec.tokenizer if codec.has_tokenizer else None
        added = self._tokenizer.get_added_tokens_decoder() if self._tokenizer else {}
        self.added = {number: token.content for number, token in added.items()}
        self.special = {number for number, token in added.items() if token.special}
        self.special_names = [self.added[number] for number in self.special]
        self._ids = {text: number for number, text in self.added.items() if text.strip()}
        self._anchor = self._tokenizer.encode("a").ids if self._tokenizer else []
        self.bytes_of = lru_cache(maxsize=8192)(self._find_bytes)

    def _decode(self, ids: list[int]) -> str:
        return str(self._tokenizer.decode(ids, False)) if self._tokenizer else ""

    def _find_bytes(self, token: int) -> bytes:
        # Gemma's added tokens include runs of the mark for a space.
        if self._tokenizer is None or self.added.get(token, "").strip("\u2581"):
            return str(self.added.get(token, "")).encode()
        # After another token, since a decoder may treat the first one differently.
        text = self._decode([*self._anchor, token])[len(self._decode(self._anchor)) :]
        if "\ufffd" in text:
            spelling = self._tokenizer.id_to_token(token) or text
            if found := re.fullmatch("<0x([0-9A-F]{2})>", spelling):
                return bytes.fromhex(found[1])
            if all(letter in _BYTE_OF for letter in spelling):
                return bytes(_BYTE_OF[letter] for letter in spelling)
        return text.encode()

    def name_of(self, token: int) -> str:
        """As OpenAI's log-probabilities spell a token."""
        piece = self.bytes_of(token)
        try:
            return piece.decode() or f"token_id:{token}"
        except UnicodeDecodeError:
            return "bytes:" + "".join(f"\\x{byte:02x}" for byte in piece)

    def ids_of(self, texts: Collection[str]) -> set[int]:
        """Of those that are added tokens."""
        return {self._ids[text] for text in texts if text in self._ids}

    def text_of(self, ids: Sequence[int]) -> str:
        stream = TextStream(self, self._ids.keys(), starts_text=True)
        return "".join(map(stream.add, ids)) + stream.end()

    def widths_of(self, ids: Sequence[int]) -> Iterator[int]:
        """The characters that each adds to `text_of`."""
        stream = TextStream(self, self._ids.keys(), starts_text=True)
        for token in ids:
            stream.add(token)
            yield stream.width

    def shown_bytes(self, token: int, kept: Collection[str], starts_text: bool) -> bytes:
        if token in self.special and self.added[token] not in kept:
            return b""
        piece = self.bytes_of(token)
        # A decoder may drop spaces from the start of a text.
        if (
            starts_text
            and piece.startswith(b" ")
            and "\ufffd" not in (own := self._decode([token]))
        ):
            return own.encode()
        return piece


class TextStream:
    """Gives whole characters only. Special tokens are left out, but for those that are `kept`.

    Where that is a mapping, each is given as its value.
    """

    def __init__(self, pieces: Pieces, kept: Collection[str], starts_text: bool) -> None:
        self._pieces = pieces
        self._kept = kept
        self._starts_text = starts_text
        self.width = 0  # The characters that the latest token began.
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")

    def add(self, token: int) -> str:
        piece = self._pieces.shown_bytes(token, self._kept, self._starts_text)
        self._starts_text &= token in self._pieces.special and not piece
        # A character counts where its first byte is.
        self.width = len(piece.translate(None, _LATER_BYTES))
        name = self._pieces.added.get(token)
        if name in self._kept and isinstance(self._kept, Mapping) and self._kept[name] != name:
            return self.end() + str(self._kept[name])
        return self._decoder.decode(piece)

    def end(self) -> str:
        return self._decoder.decode(b"", final=True)
