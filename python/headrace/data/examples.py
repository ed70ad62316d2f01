"""Turns rows into token ids and labels."""

import dataclasses
from collections.abc import Iterator, Sequence
from pathlib import Path

from headrace.data.counts import Counts
from headrace.data.forms import KNOWN_COLUMNS, Chat, Pair, Speech, Text, judgement_of
from headrace.data.row_encoder import Located, RowEncoder
from headrace.data.rows import Row, read_rows
from headrace.errors import InputError
from headrace.hub import ModelSource
from headrace.options.training import Examples
from headrace.text.chats import EARLIER_REASONING
from headrace.text.codec import IGNORED, Example
from headrace.text.messages import show


def _count_labels(example: Example) -> int:
    """Nothing predicts the first token, so its label never counts."""
    labels = example.labels[1:]
    return len(labels) - labels.count(IGNORED)


def _cut(example: Example, most_tokens: int) -> None:
    """A file's tokens are kept or cut as one."""
    for at, each in enumerate(example.media):
        if each.medium.first_token + each.tokens > most_tokens:
            most_tokens = min(most_tokens, example.media[at - each.part].medium.first_token)
            del example.media[at - each.part :]
            break
    del example.ids[most_tokens:], example.labels[most_tokens:]


class ExampleReader(RowEncoder):
    def __init__(self, source: ModelSource, options: Examples) -> None:
        super().__init__(source, options)
        for_text = "objective split_turns"
        options.only_with(not self.transcribes, "a model that chats", for_text, is_shared=True)
        self._options = options.but(max_length=self._max_length)

    def read(self, data: Sequence[Path], usual_split: str = "train") -> Iterator[Example]:
        """Yields the examples that have something to train on, and keeps `counts` up to date.

        For DPO they come in twos: the chosen answer, and then the rejected one.
        """
        counts = self.counts = Counts()
        rows, file = read_rows(data, self._options, usual_split), None
        for row in rows:
            if row.file is not file:
                file = row.file
                self._begin_file(row)
            counts.place = row.place
            try:
                for group in self._encode(row, rows):
                    yield from self._admit(group)
            except Located as error:
                raise InputError(str(error)) from None
            except InputError as error:
                raise InputError(f"{counts.place}: {error}") from None
            except RecursionError:
                raise InputError(f"{counts.place}: the JSON is nested too deeply") from None
        if not counts.examples:
            dropped = next(text for text in counts.warnings() if "row dropped" in text)
            raise InputError(f"{dropped}\n  No trainable token is left in the data.")
        self._check_chat_flags()

    def _begin_file(self, row: Row) -> None:
        self.counts.place = row.file.name
        self.counts.files.append(row.file.name)
        # Numbers and single words are ids and scores. Sentences may have been meant for training.
        prose = [key for key, value in row.fields.items() if _has_sentences(value)]
        if unused := [key for key in prose if key not in KNOWN_COLUMNS]:
            row.file.notes.append(f"columns that are not used: {show(unused)}")
        for note in row.file.notes:
            self.counts.record(note, of="files")

    def _encode(self, row: Row, rows: Iterator[Row]) -> Iterator[list[Example]]:
        """Groups of examples, each of which is kept or dropped as one."""
        if self.transcribes:
            speech = self._speech(row)
            yield [self._encode_speech(speech) if speech else Example([], [])]
            return
        if self._options.objective == "kto":
            yield from ([example] for example in self._encode_judged(row))
            return
        form = self._understand(row)
        if isinstance(form, Pair) and self._options.objective != "dpo":
            self.counts.record(
                "only the chosen answer of this pair is trained\n"
                "  To learn the preference, use --objective dpo."
            )
            form = form.chosen if isinstance(form.chosen, Chat) else form
        if form == Text("") and not row.continues:
            yield [Example([], [])]
        elif isinstance(form, Pair):
            yield self._encode_answers(form.chosen, form.rejected)[
                : 1 + (self._options.objective == "dpo")
            ]
        elif self._options.objective == "dpo":
            raise InputError(
                f"--objective dpo needs pairs, but this row has the keys {show(list(row.fields))}\n"
                '  A pair has "chosen" and "rejected". Map other names with --columns.'
            )
        elif isinstance(form, Text):
            windows = self.codec.encode_windows(self._parts(form, row, rows), self._window)
            yield from ([window] for window in windows)
        elif isinstance(form, Chat) and self._options.split_turns and form.trained:
            for turn in form.trained:
                part = dataclasses.replace(form, messages=form.messages[: turn + 1], trained=[turn])
                yield [self._encode_one(part)]
        else:
            yield [self._encode_one(form)]

    def _encode_speech(self, speech: Speech) -> Example:
        from headrace.speech.tokens import WINDOW_SECONDS, transcript_example

        if speech.language is None:
            self.counts.record(
                'this row is taken to be in English\n  Give --language, or a "language" column.'
            )
        example = transcript_example(self._speech_tokens, speech.texts[0], speech.language)
        example.media = self.codec.processor.place(speech.audio)[1]
        if len(example.media) > 1:
            raise InputError(
                f"{speech.audio.name}: longer than the {WINDOW_SECONDS} seconds that Whisper "
                "hears at once\n  Cut it into clips, each with its own text."
            )
        return example

    def _encode_judged(self, row: Row) -> list[Example]:
        """A pair is a good answer and a bad one."""
        form = judgement_of(row.cells, self._record_unused)
        if isinstance(form, Pair):
            examples = self._encode_answers(form.chosen, form.rejected)
        elif form.answer == Text(""):
            examples = [Example([], [])]
        else:
            examples = self._encode_answers(form.answer)
        examples[0].mark = isinstance(form, Pair) or form.is_desirable
        return examples

    def _admit(self, group: list[Example]) -> list[Example]:
        was_cut = any(len(example.ids) > self._max_length for example in group)
        for example in group:
            self._check_ids(example)
            _cut(example, self._max_length)
        labels = [_count_labels(example) for example in group]
        if not all(labels):
            within = f" in its first {self._max_length:,}" if was_cut else ""
            self.counts.record(f"row dropped, as it has no trainable token{within}")
            return []
        if was_cut:
            self.counts.record(f"row cut to {self._max_length:,} tokens")
        if left_out := max(example.left_out for example in group):
            offer = left_out == EARLIER_REASONING and len(group) == 1
            self.counts.record(
                f"the chat template leaves out {left_out} of this row"
                + ("\n  To train it, --split-turns makes an example of each turn." if offer else "")
            )
        for example, count in zip(group, labels, strict=True):
            self.counts.add(len(example.ids), count)
            self.counts.media.update(each.file.modality for each in example.media if not each.part)
            self.counts.desirable += example.mark
        return group


def _has_sentences(value: object) -> bool:
    items = value if isinstance(value, list) else [value]
    return any(isinstance(item, str) and (" " in item or items is value) for item in items)
