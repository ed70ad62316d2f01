"""--sample-prompts: from a file's rows to requests, and from their answers to RUN/samples.jsonl."""

import json
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from headrace import _engine
from headrace.convert.side_files import new_end_ids
from headrace.data.data_file import DataFile
from headrace.data.examples import ExampleReader
from headrace.data.forms import Chat, named_media, prompt_of
from headrace.data.rows import read_records, rows_of
from headrace.data.sources import container_of
from headrace.errors import Error, InputError
from headrace.files import read_text, write_whole
from headrace.hub import ModelSource
from headrace.infer.fields import SETTINGS
from headrace.infer.prompts import Prompt, Prompts
from headrace.infer.reply import Reply
from headrace.infer.settings import ChatFields, Settings, checked, read_defaults
from headrace.options.training import TrainOptions
from headrace.report.progress import ProgressReport
from headrace.report.run_record import SAMPLES_NAME, read_samples
from headrace.text.messages import media_of, show
from headrace.text.pieces import Pieces

MAX_PROMPTS = 256
# As `batch` takes them from a row. Those that are left out are also usual names of data.
_SETTINGS = SETTINGS - {"n", "seed", "choice", "grammar", "regex", "echo"}


def _read_rows(file: DataFile) -> Iterator[tuple[str, dict[str, Any]]]:
    if container_of((path := file.path).name) == "txt":
        lines = enumerate(read_text(path).replace("\ufeff", "").split("\n"), 1)
        yield from (
            (f"{path}:{at}", {"prompt": line.strip()}) for at, line in lines if line.strip()
        )
        return
    yield from ((row.place, row.cells) for row in rows_of(file, read_records(file), set()))


class Samples:
    """The file is read at once, so that a fault in it shows before the data is."""

    def __init__(self, path: Path, options: TrainOptions, report: ProgressReport) -> None:
        self._options, self._report = options, report
        self.has_answered = False
        self._chats: list[tuple[str, Chat]] = []
        file = DataFile(path, str(path), options)
        for place, fields in _read_rows(file):
            if len(self._chats) == MAX_PROMPTS:
                raise InputError(f"{path}: over the limit of {MAX_PROMPTS} sample prompts")
            try:
                for key in (key for key in fields if key in _SETTINGS and fields[key] != ""):
                    raise InputError(
                        f'"{key}" is a setting, but samples are greedy, up to --sample-tokens\n'
                        "  Remove it from this file."
                    )
                chat = prompt_of(fields, self._warn_unused, file.folder)
                if chat is None:
                    raise InputError(f'no "prompt" or "messages" is among {show(list(fields))}')
                if not any(message["content"] for message in chat.messages):
                    raise InputError("the prompt is empty")
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            self._chats.append((place, chat))
        if not self._chats:
            raise InputError(f"{path}: the file is empty, or has only a header")

    def _warn_unused(self, keys: list[str]) -> None:
        self._report.line("warning", f"columns that a sample prompt does not use: {show(keys)}")

    def ask(
        self, run: _engine.TrainingRun | _engine.DryRun, source: ModelSource, reader: ExampleReader
    ) -> None:
        """After the data is read, which decides the template and the end tokens."""
        if reader.transcribes:
            raise InputError("--sample-prompts needs a model that chats\n  Give --eval-data.")
        codec = reader.codec
        defaults, end_ids = read_defaults(source, 0)
        defaults.faults = {}  # Each names a way of decoding other than the greedy one.
        self._settings = Settings(temperature=0).over(defaults)
        self._pieces = Pieces(codec)
        end_ids += new_end_ids(source, codec)
        prompts = Prompts(codec, source.shape.vocabulary, end_ids, self._options.system)
        prompts.context, prompts.folder = source.shape.max_positions, Path()
        self._prompts: list[tuple[Any, Prompt]] = []
        requests = []
        for place, chat in self._chats:
            request = _engine.Request()
            try:
                shown, prompt = self._draft(chat, prompts, reader.has_chats)
                request.media = prompt.media
            except InputError as error:
                raise InputError(f"{place}: {error}") from None
            self._prompts.append((shown, replace(prompt, placed=[])))  # The request has a copy.
            request.prompt, request.end_ids = prompt.ids, prompt.end_ids
            request.max_tokens = self._options.sample_tokens
            self._settings.fill(request.sampling, defaults, 0)
            requests.append(request)
        run.ask(requests, self._write)

    def _draft(self, chat: Chat, prompts: Prompts, trains_chats: bool) -> tuple[Any, Prompt]:
        """With how the file shows it. A lone prompt takes the template if the data does."""
        is_lone = len(chat.messages) == 1 and not chat.tools
        named = named_media(chat.messages)
        shown: Any = named[0]["content"] if is_lone else named
        if is_lone and not (trains_chats or media_of(chat.messages)):
            return shown, prompts.plain(shown, self._settings)
        asked = {"messages": chat.messages, "tools": chat.tools}
        fields = checked(ChatFields, asked | {"chat_template_kwargs": chat.variables})
        return shown, prompts.draft_chat(fields, self._settings)

    def _write(self, step: int, outputs: list[_engine.Output]) -> None:
        self.has_answered = True
        path = self._options.need("out") / SAMPLES_NAME
        lines = []
        with suppress(InputError):
            lines = [line for line in read_samples(path) if line["step"] < step]
        for (shown, prompt), output in zip(self._prompts, outputs, strict=True):
            answer = Reply(0, prompt, self._settings, self._pieces).add(output)
            calls = [{"name": c.name, "arguments": c.arguments} for c in answer.tool_calls]
            extras = {"reasoning": answer.reasoning, "tool_calls": calls, "error": answer.error}
            line = {"version": 1, "step": step, "prompt": shown, "text": answer.text}
            line["finish_reason"] = answer.finish_reason
            lines.append(line | {key: value for key, value in extras.items() if value})
        try:
            write_whole(path, "".join(json.dumps(line) + "\n" for line in lines))
        except Error as error:  # They are worth less than the weights.
            self._report.line("warning", str(error))
