"""`headrace generate`"""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing
from pathlib import Path

from headrace.adapters import check_one_adapter
from headrace.errors import InputError
from headrace.files import read_standard_input
from headrace.infer.flags import chat_of, settings_of
from headrace.infer.llm import stream
from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion, gather
from headrace.infer.settings import Settings
from headrace.media.files import Kind, MediaFile
from headrace.media.processor import memory_of
from headrace.options.inference import Asking, Attached, GenerateOptions
from headrace.report.console import Log, log_line, printable
from headrace.signals import StopRequests
from headrace.text.markers import MARKS
from headrace.text.template import Message

# So few tokens do not repay the loading of a drafter.
_SHORT = 16


def open_model(model: str, options: Asking, settings: Settings) -> LoadedModel:
    """For one answer at a time. It is still to be loaded."""
    check_one_adapter(options)
    options = options.but(max_sequences=options.max_sequences or 1)
    return LoadedModel(model, options, guides=settings.constraint is not None, loads=False)


def read_media(modality: Kind, path: Path) -> MediaFile:
    return MediaFile(modality, str(path), MediaFile(modality, str(path), path).read())


def attached(options: Attached) -> list[MediaFile]:
    return [read_media(kind, path) for kind in MARKS for path in getattr(options, kind) or ()]


def room_for(files: list[MediaFile], model: LoadedModel) -> int:
    """It refuses those that the model cannot take, before that loads."""
    processor = model.variant().text.codec.processor
    return sum(memory_of([each for file in files for each in processor.place(file, False)[1]]))


def question(text: str, files: list[MediaFile]) -> Message:
    """Its files come first. A tag such as <image> in the text stays text."""
    parts = [{"type": f.modality, f.modality: {"bytes": f.read(), "path": f.name}} for f in files]
    return {"role": "user", "content": [*parts, {"type": "text", "text": text}] if files else text}


def chat_prompt(
    model: LoadedModel, messages: list[Message], options: Asking, settings: Settings
) -> Prompt:
    prompt = model.variant().text.prompts.chat(chat_of(options, messages, {}), settings)
    model.check_room(prompt)
    return prompt


def answer(model: LoadedModel, prompt: Prompt, settings: Settings, as_json: bool) -> Completion:
    """Prints the answer as it comes. Reasoning and figures go to standard error."""
    times, counts = [time.monotonic()], []
    shown = printable if sys.stdout.isatty() else str

    def printed(deltas: Iterator[Completion]) -> Iterator[Completion]:
        reasons = False
        for delta in deltas:
            times[2:] = [time.monotonic()]
            counts.append(len(delta.token_ids))
            if not as_json:
                Log().write(printable(delta.reasoning))
                reasons |= bool(delta.reasoning)
                if reasons and (delta.text or delta.is_last):
                    reasons = False
                    Log().write("\n\n")
                Log().flush()
                print(shown(delta.text), end="\n" if delta.is_last else "", flush=True)
            yield delta

    with closing(stream(model, model.variant(), [prompt], settings)) as deltas:
        [whole] = gather(printed(deltas), 1)
    if as_json:
        fields = dataclasses.asdict(whole)
        for unused in ("index", "logprobs", "tool_calls", "error"):
            del fields[unused]
        fields["seconds"] = times[-1] - times[0]
        fields["peak_ram_bytes"] = model.statistics()["peak_ram_bytes"]
        print(json.dumps(fields), flush=True)
    elif len(times) > 2 and sys.stderr.isatty():
        speed = sum(counts[1:]) / (times[2] - times[1])
        text = f"{speed:,.1f} tokens/s, the first after {times[1] - times[0]:.2f} s"
        if whole.draft_tokens:
            text += f", {whole.accepted_tokens:,} of {whole.draft_tokens:,} guesses accepted"
        log_line("speed", text)
    if whole.finish_reason == "length" and settings.max_tokens is None:
        text = f"the answer was cut after {len(whole.token_ids):,} tokens"
        log_line("note", text)
    return whole


def run(options: GenerateOptions) -> None:
    model, prompt, settings = options.need("model"), options.prompt, settings_of(options, {})
    if prompt == "-":
        prompt = read_standard_input()
    if not (files := attached(options)) and not prompt:
        raise InputError("PROMPT is required" if prompt is None else "the prompt is empty")
    with StopRequests(), closing(open_model(model, options, settings)) as loaded:
        loaded.engine_options.answers_are_short = (settings.max_tokens or _SHORT + 1) <= _SHORT
        loaded.load_with_media(room_for(files, loaded))
        text = loaded.variant().text
        if options.raw or not (text.codec.has_template or options.system or files):
            own = text.prompts.plain(prompt or "", settings)
        else:
            own = chat_prompt(loaded, [question(prompt or "", files)], options, settings)
        answer(loaded, own, settings, options.json)
