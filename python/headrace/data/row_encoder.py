"""What training and evaluating share of turning a row into token ids and labels."""

from collections.abc import Iterator
from functools import cached_property
from typing import TYPE_CHECKING

from headrace.data.counts import Counts
from headrace.data.forms import (
    ANSWER_COLUMNS,
    KNOWN_COLUMNS,
    Chat,
    Pair,
    Speech,
    Text,
    Tokens,
    speech_of,
    understand,
)
from headrace.data.rows import Row
from headrace.data.sources import TABLES, container_of
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.media.files import MediaFile, modality_named
from headrace.text.codec import IGNORED, Example
from headrace.text.messages import media_of, show, with_system
from headrace.text.turns import shared_length

if TYPE_CHECKING:
    from headrace.options.inference import EvalOptions
    from headrace.options.training import Examples
    from headrace.speech.tokens import SpeechTokens

ROW_BYTES = 32 * 2**20  # For an ordinary row, on its way to tokens.
# Plain text fills any window, and a whole context of 128k tokens is seldom what is wanted.
_USUAL_WINDOW = 2048


class Located(InputError):
    """It names its place already."""


class RowEncoder:
    def __init__(self, source: ModelSource, options: "Examples | EvalOptions") -> None:
        source.need("generate", "transcribe")
        self.transcribes = source.shape.task == "transcribe"
        options.only_with(self.transcribes, "a Whisper model", "language", is_shared=True)
        chatting = "system chat_template"
        options.only_with(not self.transcribes, "a model that chats", chatting, is_shared=True)
        self._source, self._language = source, options.language
        self.codec = source.codec(options.chat_template)
        self.counts = Counts()
        self._vocabulary = source.shape.vocabulary
        # A limit above the model's context is no limit.
        self._max_length = min(options.max_length or 2**62, source.shape.max_positions)
        self._window = min(options.max_length or _USUAL_WINDOW, self._max_length)
        self._system, self.has_chats = options.system, False
        self._needs_chats = options.flagged("system")

    def _record_unused(self, keys: list[str]) -> None:
        self.counts.record(f"columns that this row does not use: {show(keys)}")

    def _understand(self, row: Row) -> Tokens | Text | Chat | Pair:
        form = understand(row.cells, self._record_unused, row.file.folder)
        chat = form.chosen if isinstance(form, Pair) else form
        files = media_of(chat.messages) if isinstance(chat, Chat) else []
        if self.codec.modalities and not files:
            self._check_no_file_is_named(row)
        for file in files:
            try:
                self.codec.processor.encoder(file.modality)
            except InputError as error:
                hint = f"To leave a column out, use --columns {file.modality}=."
                raise InputError(f"{error}\n  {hint}") from None
            if file.modality == "image":  # Sound is decoded as a stream.
                self._weigh(file, row)
        return form

    def _check_no_file_is_named(self, row: Row) -> None:
        """Such a row would be trained on its text alone."""
        for key in sorted(row.fields.keys() - KNOWN_COLUMNS):
            if (kind := modality_named(row.fields[key])) in self.codec.modalities:
                raise InputError(
                    f'"{key}" names an {kind} file, which would not be used\n'
                    f"  Give --columns {kind}={key}, or leave it out with --columns {key}=."
                )

    def _weigh(self, image: MediaFile, row: Row) -> None:
        """By its header, before it is decoded."""
        peak_bytes = self.codec.processor.place(image, checks=False)[1][0].peak_bytes
        try:
            if peak_bytes > ROW_BYTES:
                row.file.check_room(row.line, peak_bytes, image.name, "Shrink it")
        except InputError as error:
            raise Located(str(error)) from None

    @cached_property
    def _speech_tokens(self) -> "SpeechTokens":
        from headrace.speech.tokens import SpeechTokens

        return SpeechTokens(self._source, self.codec)

    def _speech(self, row: Row) -> Speech | None:
        """Its language is a code: the row's, or else that of --language or of the model.

        None if it has no transcript: a null, or an empty cell of a table that knows no nulls.
        """
        speech = speech_of(row.cells, self._record_unused, row.file.folder)
        if speech.texts == [""]:
            is_stated = not row.fields.keys().isdisjoint({"text", *ANSWER_COLUMNS})
            if not is_stated or container_of(row.file.name) in TABLES:
                return None
            self.counts.record("the transcript of this row is empty, which stands for silence")
        speech.language = self._speech_tokens.language(speech.language or self._language)
        return speech

    def _check_chat_flags(self) -> None:
        """After the last row."""
        if self._needs_chats and not self.has_chats:
            raise InputError(f"--system is for chats, and {self.counts.files[0]} has none")

    def _parts(self, form: Text, row: Row, rows: Iterator[Row]) -> Iterator[str]:
        yield form.text
        while row.continues:
            try:
                row = next(rows)
            except InputError as error:
                raise Located(str(error)) from None
            self.counts.place = row.place
            yield row.fields["text"]

    def _encode_one(self, form: Tokens | Text | Chat) -> Example:
        if isinstance(form, Tokens):
            return Example(form.ids, form.labels)
        if isinstance(form, Text):
            return self.codec.encode_text(form.text, self._max_length)
        if not form.trained:
            return Example([], [])
        if any(m["role"] == "user" and not m["content"] for m in form.messages):
            self.counts.record("a prompt of this row is empty")
        self.has_chats = True
        messages = with_system(form.messages, self._system)
        trained = [index + len(messages) - len(form.messages) for index in form.trained]
        return self.codec.encode_chat(
            messages, form.tools, trained, self._max_length, form.variables
        )

    def _encode_answers(self, *answers: Tokens | Text | Chat) -> list[Example]:
        """To one prompt."""
        sides = [self._encode_one(answer) for answer in answers]
        if isinstance(answers[0], Text):
            if self.codec.has_template:
                self.counts.record(
                    "a prompt and answers in plain strings take no chat template, as in TRL\n"
                    "  For a chat, give messages or use --columns question=prompt."
                )
            # A token may span the prompt's end, so the answers begin where the ids part.
            prompt = self.codec.encode_text(answers[0].prompt, self._max_length, ended=False).ids
            start = min(shared_length(prompt, side.ids) for side in sides)
            for side in sides:
                side.labels[:start] = [IGNORED] * start
        return sides

    def _check_ids(self, example: Example) -> None:
        labels = set(example.labels) - {IGNORED}
        for kind, values in (("token id", example.ids), ("label", labels)):
            for value in (min(values, default=0), max(values, default=0)):
                if not 0 <= value < self._vocabulary:
                    raise InputError(
                        f"{kind} {value} is outside the model's vocabulary of {self._vocabulary}"
                    )
