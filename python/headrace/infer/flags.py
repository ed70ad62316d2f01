"""The flags that are defaults for each answer."""

from typing import Any

from headrace.files import parse_object, read_text
from headrace.infer.fields import CHAT_FIELDS, read_settings
from headrace.infer.settings import ChatFields, Settings, checked
from headrace.options.inference import Asking

_FLAGS = "max_tokens temperature top_p top_k min_p repetition_penalty seed stop regex ignore_eos"


def settings_of(options: Asking, given: dict[str, Any], is_chat: bool = False) -> Settings:
    usual = {name: getattr(options, name) for name in _FLAGS.split()}
    if (path := options.json_schema) is not None:
        usual["json_schema"] = parse_object(read_text(path), path)
    return read_settings(usual | given, CHAT_FIELDS - {"messages"} if is_chat else ())


def chat_of(options: Asking, messages: Any, given: dict[str, Any]) -> ChatFields:
    usual = {"reasoning_effort": options.reasoning_effort}
    chat = checked(ChatFields, usual | given | {"messages": messages})
    if options.no_think:
        chat.chat_template_kwargs = {"enable_thinking": False} | chat.chat_template_kwargs
    return chat
