"""`headrace generate`"""

import dataclasses
import json
import sys
import time
from collections.abc import Iterator
from contextlib import closing

from headrace.adapters import check_one_adapter
from headrace.errors import InputError
from headrace.files import read_standard_input
from headrace.infer.flags import chat_of, settings_of
from headrace.infer.llm import stream
from headrace.infer.loaded import LoadedModel
from headrace.infer.prompts import Prompt
from headrace.infer.reply import Completion, gather
from headrace.infer.settings import Settings
from headrace.options.inference import Asking, GenerateOptions
from headrace.report.console import Log, log_line, printable
from headrace.signals import StopRequests
from headrace.text.template import Message


def load(model: str, options: Asking, settings: Settings) -> LoadedModel:
    """For one answer at a time."""
    check_one_adapter(options)
    options = options.but(max_sequences=options.max_sequences or 1)
    return LoadedModel(model, options, guides=settings.constraint is not None)


def chat_prompt(
    model: LoadedModel, messages: list[Message], options: Asking, settings: Settings
) -> Prompt:
    return model.variant().text.prompts.chat(chat_of(options, messages, {}), settings)


def answer(model: LoadedModel, prompt: Prompt, settings: Settings, as_json: bool) -> Completion:
    """Prints the answer as it comes. Reasoning and figures go to standard error."""
    times = [time.monotonic()]
    shown = printable if sys.stdout.isatty() else str

    def printed(deltas: Iterator[Completion]) -> Iterator[Completion]:
        reasons = False
        for delta in deltas:
            times[2:] = [time.monotonic()]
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
        speed = (len(whole.token_ids) - 1) / (times[2] - times[1])
        text = f"{speed:,.1f} tokens/s, the first after {times[1] - times[0]:.2f} s"
        log_line("speed", text)
    if whole.finish_reason == "length" and settings.max_tokens is None:
        text = f"the answer was cut after {len(whole.token_ids):,} tokens"
        log_line("note", text)
    return whole


def run(options: GenerateOptions) -> None:
    model, prompt, settings = options.need("model"), options.prompt, settings_of(options, {})
    if prompt == "-":
        prompt = read_standard_input()
    if not prompt:
        raise InputError("PROMPT is required" if prompt is None else "the prompt is empty")
    with StopRequests(), closing(load(model, options, settings)) as loaded:
        text = loaded.variant().text
        if options.raw or not (text.codec.has_template or options.system):
            own = text.prompts.plain(prompt, settings)
        else:
            own = chat_prompt(loaded, [{"role": "user", "content": prompt}], options, settings)
        answer(loaded, own, settings, options.json)
