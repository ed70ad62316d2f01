"""The flags that are defaults for each answer."""

import difflib
from typing import Any

from headrace.errors import InputError
from headrace.files import parse_object, read_text
from headrace.inference.settings import ChatFields, Settings, checked
from headrace.options.inference import Asking

_FLAGS = "max_tokens temperature top_p top_k min_p repetition_penalty seed stop regex ignore_eos"


def settings_of(options: Asking, given: dict[str, Any]) -> Settings:
    for name in given.keys() - Settings.model_fields.keys():
        close = difflib.get_close_matches(name, Settings.model_fields, n=1)
        raise InputError(f"{name}: unknown setting" + "".join(f"\n  Try {n}." for n in close))
    usual = {name: getattr(options, name) for name in _FLAGS.split()}
    if (path := options.json_schema) is not None:
        usual["json_schema"] = parse_object(read_text(path), path)
    return checked(Settings, usual | given)


def chat_of(options: Asking, messages: Any, given: dict[str, Any]) -> ChatFields:
    usual = {"reasoning_effort": options.reasoning_effort}
    chat = checked(ChatFields, usual | given | {"messages": messages})
    if options.no_think:
        chat.chat_template_kwargs = {"enable_thinking": False} | chat.chat_template_kwargs
    return chat
