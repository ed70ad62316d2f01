"""From rows to what is asked of the model."""

import copyreg
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from headrace._engine import Medium
from headrace.data.forms import MEDIA_COLUMNS, Chat, Pair, Text, Tokens, understand
from headrace.data.row_encoder import RowEncoder
from headrace.data.rows import Row, read_rows
from headrace.data.sources import container_of
from headrace.errors import InputError
from headrace.evaluation.choices import Choice, as_choice
from headrace.hub import ModelSource
from headrace.infer.flags import chat_of
from headrace.media.files import MediaFile
from headrace.media.processor import memory_of
from headrace.options.inference import EvalOptions
from headrace.text.codec import IGNORED, Example
from headrace.text.messages import media_of

GENERATED = {"exact", "bleu", "rouge", "script", "wer"}
TOO_LONG = "row skipped, as it is too long for {:,} tokens\n  Raise --max-length."


@dataclass
class Case:
    metrics: set[str]  # Those that it can serve.
    examples: list[Example] = field(default_factory=list)  # To score: one, or each choice.
    prompt: Chat | str = ""
    texts: list[str] = field(default_factory=list)  # The references, or the choices.
    answer: int = 0
    place: str = ""
    media_bytes: int = 0  # What its requests hold of media.
    audio: MediaFile | None = None  # For Whisper.
    language: str | None = None


def _pickled(medium: Medium) -> tuple[Any, ...]:
    """Cases wait in a file. Their media have no content yet."""
    rest = {name: getattr(medium, name) for name in ("first_token", "mean", "deviation")}
    return Medium, (medium.modality, medium.height, medium.width, medium.digest), (None, rest)


copyreg.pickle(Medium, _pickled)


class CaseReader(RowEncoder):
    """Ids and labels are training's, but a row that is too long is skipped, never cut."""

    def __init__(self, source: ModelSource, options: EvalOptions, context: int) -> None:
        super().__init__(source, options)
        self._options, self._max_length = options.but(max_length=context), context

    def cases(self, data: Sequence[Path], wanted: set[str]) -> Iterator[Case]:
        rows, file, counts = read_rows(data, self._options, "test"), None, self.counts
        for row in rows:
            if row.file is not file:
                file, counts.place = row.file, row.file.name
                counts.files.append(file.name)
                for note in file.notes:
                    counts.record(note, of="files")
            counts.place = row.place
            try:
                for case in self._cases_of(row, rows, wanted):
                    case.metrics, case.place = case.metrics & wanted, counts.place
                    if any(len(each.ids) > self._max_length for each in case.examples):
                        counts.record(TOO_LONG.format(self._max_length))
                    elif case.metrics and all(map(self._has_label, case.examples)):
                        yield self._weighed(case)
                    else:
                        counts.record("row skipped, as it has nothing that the metrics can score")
            except InputError as error:
                place = "" if str(error).startswith(f"{row.file.name}:") else f"{row.place}: "
                raise InputError(f"{place}{error}") from None
        self._check_chat_flags()

    def _weighed(self, case: Case) -> Case:
        """Each file is decoded by now, so that damage shows before the model loads."""
        asked = [example.media for example in case.examples]
        if case.metrics & GENERATED and isinstance(case.prompt, Chat):
            files = media_of(case.prompt.messages)
            asked += asked or [self.codec.processor.place(file)[1] for file in files]
        case.media_bytes = sum(memory_of(placed)[0] for placed in asked)
        return case

    def _has_label(self, example: Example) -> bool:
        self._check_ids(example)
        if any(b not in (a, IGNORED) for a, b in zip(example.ids, example.labels, strict=True)):
            raise InputError("each label must be its own token, or -100")
        if example.media and {*example.labels[: example.media[-1].medium.first_token]} - {IGNORED}:
            raise InputError(
                "an answer cannot be scored before the chat's last image or sound\n"
                '  Give earlier answers a "weight" of 0, or name --metrics without perplexity.'
            )
        return any(label != IGNORED for label in example.labels[1:])

    def _cases_of(self, row: Row, rows: Iterator[Row], wanted: set[str]) -> Iterator[Case]:
        if self.transcribes:
            if (speech := self._speech(row)) is None:
                yield Case(set())
                return
            self.codec.processor.place(speech.audio)
            name = f"[audio: {speech.audio.name}]"
            yield Case(
                GENERATED, [], name, speech.texts, audio=speech.audio, language=speech.language
            )
            return
        form: Choice | Tokens | Text | Chat | Pair | None = None
        if wanted == {"script"}:
            with suppress(InputError):  # A prompt alone will do.
                form = understand({"target": " ?"} | row.fields, None, row.file.folder)
                if isinstance(form, Chat) and form.references == [" ?"]:
                    form.references = []
        form = form or as_choice(row.cells) or self._understand(row)
        for chat in (form.chosen, form.rejected) if isinstance(form, Pair) else (form,):
            if isinstance(chat, Chat):
                self.has_chats, chat.variables = True, self._variables(chat) | chat.variables
        if isinstance(form, Choice):
            for key in filter(row.fields.get, MEDIA_COLUMNS):
                raise InputError(
                    f'choices are scored as plain text, which has no place for "{key}"\n'
                    "  Put them into the prompt, and use --metrics exact."
                )
            endings = [self._continuation(form.context, text) for text in form.endings]
            yield Case({"choice"}, endings, form.context, form.endings, form.answer)
        elif isinstance(form, Pair):
            # The chosen one is last, so that a tie loses.
            prompts, texts = zip(*map(_split, (form.rejected, form.chosen)), strict=True)
            examples = self._encode_answers(form.chosen, form.rejected)[::-1]
            yield Case({"choice"}, examples, prompts[0], ["".join(t[:1]) for t in texts], 1)
        elif isinstance(form, Chat):
            prompt, references = _split(form, self._options.raw)
            case = Case(GENERATED if references else {"script"}, [], prompt, references)
            if "perplexity" in wanted and isinstance(prompt, str):
                case.examples = [self._continuation(prompt, text) for text in references[:1]]
            elif "perplexity" in wanted and form.trained:
                case.examples = [self._encode_one(form)]
            case.metrics = case.metrics | ({"perplexity"} if case.examples else set())
            yield case
        elif isinstance(form, Tokens):
            yield Case({"perplexity"}, [self._encode_one(form)])
        elif not form.text:
            yield Case(set())
        elif "script" in wanted:
            lines = form.text.split("\n") if container_of(row.file.name) == "txt" else [form.text]
            asks = self.codec.has_template and not self._options.raw
            self.has_chats |= asks
            for line in filter(str.strip, lines):
                chat = Chat([{"role": "user", "content": line}], None, [], [])
                yield Case({"script"}, prompt=chat if asks else line)
        else:
            for window in self.codec.encode_windows(self._parts(form, row, rows), self._window):
                yield Case({"perplexity"}, [window])

    def _variables(self, chat: Chat) -> dict[str, Any]:
        """What the flags tell the template, so that a chat is scored as it would be asked."""
        if not (self._options.no_think or self._options.reasoning_effort):
            return {}
        source = self.codec.template(bool(chat.tools)).source
        return chat_of(self._options, [{}], {}).template_kwargs(source)

    def _continuation(self, context: str, ending: str) -> Example:
        """As in lm-eval, both are tokenised together, and white space goes with the ending."""
        start, whole = (
            self.codec.encode_text(text, self._max_length, ended=False).ids
            for text in (context.rstrip(), f"{context} {ending}")
        )
        rest = whole[len(start) :]
        return Example(start + rest, [IGNORED] * len(start) + rest)


def _split(form: Tokens | Text | Chat, raw: bool = False) -> tuple[Chat | str, list[str]]:
    """The prompt, and the answers that have text."""
    if not isinstance(form, Chat):
        plain = form if isinstance(form, Text) else Text("")
        return plain.prompt, [plain.text[len(plain.prompt) :]]
    is_answered = [message["role"] for message in form.messages[-1:]] == ["assistant"]
    asked = form.messages[: len(form.messages) - is_answered]
    if raw and media_of(asked):
        raise InputError("media need the chat template, which --raw leaves out")
    prompt = (
        "\n\n".join(m["content"] for m in asked)
        if raw
        else Chat(asked, form.tools, [], [], form.variables)
    )
    return prompt, [text for text in form.references if is_answered and text.strip()]
