"""Whisper's special tokens, and its text as token ids."""

from collections.abc import Iterable
from typing import Any

from headrace.errors import InputError, SettingError, closest
from headrace.files import is_unicode, read_object
from headrace.hub import ModelSource
from headrace.media.audio import SAMPLE_RATE
from headrace.speech.languages import CODES, NAMES
from headrace.text.codec import IGNORED, Codec, Example
from headrace.text.messages import show

WINDOW_SECONDS = 30
# The features that the engine computes, in the words of preprocessor_config.json.
_FEATURES = {"sampling_rate": SAMPLE_RATE, "chunk_length": WINDOW_SECONDS, "n_fft": 400}
_FEATURES |= {"hop_length": 160, "padding_value": 0, "dither": 0, "do_normalize": False}
_MULTILINGUAL_VOCABULARY = 51865


class SpeechTokens:
    """Any thread may use it."""

    def __init__(self, source: ModelSource, codec: Codec) -> None:
        self._source = source
        self._tokenizer: Any = codec.tokenizer
        features = read_object(path := source.file("preprocessor_config.json"))
        for key in (key for key, own in _FEATURES.items() if features.get(key, own) != own):
            raise InputError(f"{path}: {key} is {show(features[key])}, which is not supported")
        self.path = source.file("generation_config.json")
        self.stated = stated = read_object(self.path) or read_object(source.config)
        self.start = self._id("decoder_start_token_id", "startoftranscript")
        self.end = self._id("eos_token_id", "endoftext")
        self.previous = self._id("prev_sot_token_id", "startofprev")
        self.no_timestamps = self._id("no_timestamps_token_id", "notimestamps")
        self.no_speech, self.first_timestamp = self.no_timestamps - 1, self.no_timestamps + 1
        self._tasks = {"translate": self.previous - 3, "transcribe": self.previous - 2}
        # By their codes. A model for English alone has none, though its tokenizer may.
        self.languages: dict[str, int] = {}
        if stated.get("is_multilingual", source.shape.vocabulary >= _MULTILINGUAL_VOCABULARY):
            for number in range(self.start + 1, self._tasks["translate"]):
                self.languages[str(self._tokenizer.id_to_token(number)).strip("<|>")] = number

    def _id(self, key: str, name: str) -> int:
        """Older configs lack some of the keys."""
        number = self.stated.get(key)
        if type(number) is not int:
            number = self._tokenizer.token_to_id(f"<|{name}|>")
        if number is None or not 0 <= number < self._source.shape.vocabulary:
            raise InputError(f"{self.path}: {key} is not a token of this model")
        return int(number)

    def encode(self, text: str) -> list[int]:
        """A special token that is spelt out stays text."""
        if not is_unicode(text):
            raise InputError("the text has half of a surrogate pair, which is no character")
        words = self._tokenizer.pre_tokenizer.pre_tokenize_str(text)
        return [token.id for word, _ in words for token in self._tokenizer.model.tokenize(word)]

    def decode(self, ids: Iterable[int]) -> str:
        return str(self._tokenizer.decode([token for token in ids if token < self.end]))

    def _usual(self, key: str, ids: dict[str, int]) -> Any:
        """The language or the task that the config states, in either of its two ways."""
        listed = self.stated.get("forced_decoder_ids")
        pairs = listed if isinstance(listed, list) else []
        forced = (name for name, number in ids.items() for at in (1, 2) if [at, number] in pairs)
        return self.stated.get(key) or next(forced, None)

    def language(self, given: str | None) -> str | None:
        """The code of a language, or else of the model's own. None if it is to be detected."""
        known = list(self.languages or ["en"])
        given = given or (self._usual("language", self.languages) if self.languages else "en")
        if given is None:
            return None
        word = str(given).lower().strip("<|>")
        if (code := CODES.get(word, word)) not in known:
            close = closest(word, [*known, *(NAMES.get(each, each) for each in known)])
            hint = f"Did you mean {close}?" if close else f"It knows {', '.join(sorted(known))}."
            message = f"language: {show(given)} is not one that this model knows\n  {hint}"
            raise SettingError(message, "language")
        return code

    def start_ids(self, language: str | None, task: str | None) -> list[int]:
        """What the decoder starts with. Without timestamps, `no_timestamps` follows."""
        code = self.language(language) or "en"
        task = task or self._usual("task", self._tasks) or "transcribe"
        if task not in list(self._tasks):
            raise InputError(f"the task is {show(task)}, but must be transcribe or translate")
        if not self.languages and task == "translate":
            raise InputError("this model knows only English, so it cannot translate")
        return [self.start, *([self.languages[code], self._tasks[task]] if self.languages else [])]


def transcript_example(
    tokens: SpeechTokens, text: str, language: str | None = None, task: str | None = None
) -> Example:
    """As Transformers' tokenizer and collator make it: all but the first token have labels."""
    ids = [*tokens.start_ids(language, task), tokens.no_timestamps, *tokens.encode(text)]
    ids.append(tokens.end)
    return Example(ids, [IGNORED, *ids[1:]])
