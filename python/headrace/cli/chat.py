"""`headrace chat`"""

import importlib
import sys
from collections.abc import Iterator
from contextlib import closing, suppress

from headrace.cli.generate import answer, chat_prompt, load
from headrace.errors import InputError
from headrace.files import as_text
from headrace.infer.flags import settings_of
from headrace.options.inference import ChatOptions
from headrace.report.console import log_line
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
    with closing(load(options.need("model"), options, settings)) as loaded:
        if interactive:
            log_line("chat", "/clear forgets, Ctrl-C stops an answer, Ctrl-D leaves")
        for line in filter(None, _lines(interactive)):
            if line in ("/exit", "/quit"):
                break
            if line == "/clear":
                messages = []
                continue
            asked = [*messages, {"role": "user", "content": line}]
            try:
                prompt = chat_prompt(loaded, asked, options, settings)
                text = answer(loaded, prompt, settings, options.json).text
                messages = [*asked, {"role": "assistant", "content": text}]
            except (InputError, KeyboardInterrupt) as error:
                if not interactive:
                    raise
                print()
                log_line("dropped", str(error) or "that question and its answer")
