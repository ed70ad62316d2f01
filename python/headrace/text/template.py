"""Chat templates, rendered as Transformers renders them."""

import json
from collections.abc import Callable, Mapping, Sequence
from datetime import datetime
from functools import cached_property
from typing import Any, ClassVar, NoReturn

import jinja2
import jinja2.ext
import jinja2.parser
import jinja2.sandbox
import jinja2.utils
from jinja2 import nodes

from headrace.errors import InputError
from headrace.text.markers import IMAGE, PLAIN, JsonText

Message = dict[str, Any]
_TEXT_PART = {"type": "text", "text": "TEXT"}
_ESCAPED_PLAIN = json.dumps(PLAIN)[1:-1]

# Private-use characters that stand for {% generation %} and {% endgeneration %} in the output.
GENERATION_OPEN = "\U0010fff0"
GENERATION_CLOSE = "\U0010fff1"

# For models that have none. It uses no special token but the two that every tokenizer has.
DEFAULT_TEMPLATE = """\
{{- bos_token if bos_token and bos_token != eos_token else '' }}
{%- if tools %}{{ '### Tools\\n' + tools | tojson + '\\n\\n' }}{% endif %}
{%- for message in messages %}
    {{- '### ' + message.role | capitalize + '\\n' + (message.content or '') }}
    {%- for call in message.tool_calls or [] %}
        {{- '\\n' if message.content or not loop.first else '' }}
        {{- '<tool_call>' + (call.function or call) | tojson + '</tool_call>' }}
    {%- endfor %}
    {{- eos_token if message.role == 'assistant' else '\\n\\n' }}
{%- endfor %}
{%- if add_generation_prompt %}{{ '### Assistant\\n' }}{% endif %}
"""


class _Generation(jinja2.ext.Extension):
    tags: ClassVar[set[str]] = {"generation"}  # type: ignore[misc]

    def parse(self, parser: jinja2.parser.Parser) -> nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        call = self.call_method("_enclose", [nodes.Name("_mark_generation", "load")])
        return nodes.CallBlock(call, [], [], body, lineno=line)

    def _enclose(self, mark: bool, caller: Callable[[], str]) -> str:
        return GENERATION_OPEN + caller() + GENERATION_CLOSE if mark else caller()


class _Sandbox(jinja2.sandbox.ImmutableSandboxedEnvironment):
    """Its verdict on an attribute depends on the type alone, and takes half of a rendering."""

    _verdicts: ClassVar[dict[tuple[type, str], bool]] = {}

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        if type(obj) is jinja2.utils.Namespace:  # Its attributes are the template's own.
            return not attr.startswith("_")
        if (key := (type(obj), attr)) not in self._verdicts:
            self._verdicts[key] = super().is_safe_attribute(obj, attr, value)
        return self._verdicts[key]


def _end_searches_early(template: nodes.Template) -> nodes.Template:
    """Gemma's and gpt-oss's templates search the later messages for each one, and never break.

    Once such a loop's flag is set, its other rounds do nothing, so it may end there.
    """
    for loop in template.find_all(nodes.For):
        own = {"loop", *(name.name for name in loop.target.find_all(nodes.Name))}
        own.add(getattr(loop.target, "name", "loop"))
        match [] if loop.else_ or loop.recursive else loop.body:
            case [nodes.If(test=nodes.Not(node=nodes.Getattr(node=nodes.Name(name=name)))) as only]:
                if name not in own and not (only.elif_ or only.else_):
                    only.else_ = [nodes.Break(lineno=only.lineno)]
            case [nodes.If(test=nodes.Getattr(node=nodes.Name(name=name)), body=[]) as only]:
                if name not in own:
                    only.body = [nodes.Break(lineno=only.lineno)]
            case [nodes.If(body=[nodes.Assign(target=nodes.NSRef(), node=nodes.Const())]) as only]:
                if not (only.elif_ or only.else_):
                    only.body.append(nodes.Break(lineno=only.lineno))
    return template


def _raise(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    """Jinja's own filter escapes HTML and sorts keys, which models have not seen."""
    if isinstance(value, JsonText):
        return str(value)
    return json.dumps(value, ensure_ascii=ensure_ascii, **options).replace(_ESCAPED_PLAIN, PLAIN)


def _in_parts(message: Message) -> Message:
    parts = [
        {"type": "image"} if IMAGE.match(piece) else {"type": "text", "text": piece}
        for piece in list(filter(None, IMAGE.split(message["content"]))) or [""]
    ]
    return message | {"content": parts}


class ChatTemplate:
    """A template comes with a download, so it runs in Jinja's sandbox."""

    def __init__(self, source: str, origin: str, known: Mapping[str, Any]) -> None:
        """The template sees the variables in `known`."""
        self.mend: Callable[[str], str] = str  # Its output passes through this.
        self.image_text = ""  # What it writes for an image, if it is the model's own.
        self.source = source
        self.origin = origin
        environment = _Sandbox(
            trim_blocks=True, lstrip_blocks=True, extensions=[_Generation, jinja2.ext.loopcontrols]
        )
        environment.filters["tojson"] = _to_json
        helpers = {"raise_exception": _raise, "strftime_now": datetime.now().strftime}
        try:
            tree = _end_searches_early(environment.parse(source))
            self._template = environment.from_string(tree, {**helpers, **known})
        except jinja2.TemplateSyntaxError as error:
            raise InputError(
                f"{origin}: line {error.lineno} of the chat template: {error.message}"
            ) from None
        # Every rendering copies them, which is slow from Jinja's chain of mappings.
        self._template.globals = dict(self._template.globals)

    def _shows(self, text: str, content: Any) -> bool:
        try:
            return text in self._render([{"role": "user", "content": content}], None, False, False)
        except InputError:
            return False

    @cached_property
    def _needs_parts(self) -> bool:
        """SmolVLM's shows no content that is a plain string."""
        return not self._shows("TEXT", "TEXT") and self._shows("TEXT", [_TEXT_PART])

    @cached_property
    def _writes_images(self) -> bool:
        """If not, an image's mark passes through it as text."""
        return bool(self.image_text) and self._shows(self.image_text, [{"type": "image"}])

    def render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None = None,
        *,
        prompt: bool = False,
        mark_generation: bool = False,
        extra: Mapping[str, Any] | None = None,
    ) -> str:
        """With `prompt`, the text ends where the assistant would begin to write."""
        marks: list[str] = []
        if self._needs_parts or self._writes_images:
            messages = list(messages)
            for index, message in enumerate(messages):
                if isinstance(content := message["content"], str):
                    marks += (own := IMAGE.findall(content))
                    messages[index] = _in_parts(message) if own or self._needs_parts else message
        text = self._render(messages, tools, prompt, mark_generation, extra)
        if marks and self._writes_images and text.count(self.image_text) == len(marks):
            pieces = zip(text.split(self.image_text), [*marks, ""], strict=True)
            text = "".join(piece + mark for piece, mark in pieces)
        return self.mend(text)

    def _render(
        self,
        messages: Sequence[Message],
        tools: list[Any] | None,
        prompt: bool,
        mark_generation: bool,
        extra: Mapping[str, Any] | None = None,
    ) -> str:
        try:
            return self._template.render(
                {"documents": None, **(extra or {})},
                messages=messages,
                tools=tools,
                add_generation_prompt=prompt,
                _mark_generation=mark_generation,
            )
        except Exception as error:  # A template can fail in any way that Python can.
            raise InputError(f"the chat template refuses this conversation: {error}") from None
