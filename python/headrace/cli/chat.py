"""`headrace chat`"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from headrace.cli.generate import (
    answer,
    attached,
    chat_prompt,
    open_model,
    question,
    read_media,
    room_for,
)
from headrace.errors import InputError
from headrace.files import as_text
from headrace.infer.flags import settings_of
from headrace.infer.loaded import USUAL_MEDIA_BYTES
from headrace.media.files import MediaFile
from headrace.options.inference import ChatOptions
from headrace.options.values import as_path
from headrace.report.console import log_line
from headrace.text.markers import MARKS
from headrace.text.template import Message


def _lines(interactive: bool) -> Iterator[str]:
    if not interactive:
        yield from map(str.strip, as_text(sys.stdin.buffer))
        return
    with suppress(ImportError):
        importlib.import_module("readline")  # It gives `input` editing and history.
    with suppress(EOFError):
        while True:
            line = ""
            with suppress(KeyboardInterrupt):  # It may have been meant for the answer.
                line = input("\n> ").strip()
            yield line
    print()


def run(options: ChatOptions) -> None:
    settings = settings_of(options, {})
    interactive = sys.stdin.isatty()
    messages: list[Message] = []
    files = attached(options)  # For the next question.
    with closing(open_model(options.need("model"), options, settings)) as loaded:
        usual = room_for(files, loaded) + USUAL_MEDIA_BYTES if files else None
        loaded.engine_options.advises = True
        loaded.load_with_media(usual if options.media_ram is None else options.media_ram)
        if advice := loaded.plan["advice"]:
            log_line("streaming", advice)
        if interactive:
            log_line("chat", "/clear forgets, Ctrl-C stops an answer, Ctrl-D leaves")
            if loaded.source.shape.encoders:
                log_line("media", "/image FILE or /audio FILE adds a file to the next question")
        for line in filter(None, _lines(interactive)):
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                messages, files = [], []
                continue
            sent: list[MediaFile] = []
            try:
                if kind := next((kind for kind in MARKS if line.startswith(f"/{kind} ")), None):
                    file = read_media(kind, as_path(line.split(maxsplit=1)[1].strip("'\"")))
                    room_for([file], loaded)
                    files.append(file)
                    continue
                sent, files = files, []
                asked = [*messages, question(line, sent)]
                prompt = chat_prompt(loaded, asked, options, settings)
                text = answer(loaded, prompt, settings, options.json).text
                messages = [*asked, {"role": "assistant", "content": text}]
            except (InputError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print()
                log_line("dropped", str(error) or "that question and its answer")
                for file in sent:
                    log_line("dropped", f"{file.name}, which the next question will not have")
