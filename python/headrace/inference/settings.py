"""What a caller may ask of one answer, by OpenAI's names where it has them."""

import re
import secrets
from typing import Annotated, Any, Literal, TypeVar

from pydantic import BaseModel, ConfigDict, Field, ValidationError, model_validator

from headrace import _engine
from headrace.errors import InputError
from headrace.files import read_model_config, read_object
from headrace.hub import ModelSource

Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Model = TypeVar("Model", bound=BaseModel)


class SettingError(InputError):
    def __init__(self, message: str, name: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.code = code


class Fields(BaseModel):
    """Null counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


def checked(kind: type[Model], given: Any) -> Model:
    try:
        return kind.model_validate(given)
    except ValidationError as error:
        # Of the branches of a union, the one that got furthest says most.
        faults = error.errors(include_input=False, include_url=False)
        name = faults[0]["loc"][:1]
        fault = max(
            (f for f in faults if f["loc"][:1] == name),
            key=lambda f: (len(f["loc"]), "_type" not in f["type"]),
        )
        cause = fault["msg"][:1].lower() + fault["msg"][1:]
        if not name:
            raise SettingError("expected a JSON object") from None
        # The names of a union's branches are in the path too.
        keys = [key for key in map(str, fault["loc"][1:]) if re.fullmatch(r"[a-z_\d]+", key)]
        path = ".".join([str(name[0]), *(key for key in keys if key not in ("str", "int"))])
        raise SettingError(f"{path}: {cause}", str(name[0])) from None


class Defaults(Fields):
    """The settings that generation_config.json may give."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    max_tokens: Annotated[int, Field(ge=0, lt=2**62)] | None = None


class Settings(Defaults):
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] = []
    n: Annotated[int, Field(ge=1, le=128)] = 1
    logprobs: TopCount | None = None
    echo: bool = False
    logit_bias: dict[
        Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]
    ] = {}
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] = []
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    # At most one of these.
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1)] | None = None
    grammar: str | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop))

    @property
    def constraint(self) -> tuple[str, Any] | None:
        kinds = {"json": self.json_schema, "regex": self.regex}
        kinds |= {"choice": self.choice, "grammar": self.grammar}  # type: ignore[dict-item]
        given = [(kind, value) for kind, value in kinds.items() if value is not None]
        if len(given) > 1:
            raise SettingError("give only one of a JSON schema, a regex, a choice and a grammar")
        return given[0] if given else None

    def fill(self, sampling: _engine.Sampling, defaults: Defaults, choice: int) -> None:
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            for source in (defaults, self):
                if (value := getattr(source, name)) is not None:
                    setattr(sampling, name, value)
        sampling.presence_penalty = self.presence_penalty
        sampling.frequency_penalty = self.frequency_penalty
        sampling.logit_bias = list(self.logit_bias.items())
        seed = secrets.randbits(64) if self.seed is None else self.seed
        # Far apart, so that one seed's second choice is not the next seed's first.
        sampling.seed = (seed + choice * 0x632BE59BD9B4E019) % 2**64


class Function(Fields):
    name: Annotated[str, Field(min_length=1)]


class NamedChoice(Fields):
    function: Function


class ChatFields(Fields):
    messages: Annotated[list[Any], Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=512)] = []
    tool_choice: Literal["auto", "none", "required"] | NamedChoice = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    chat_template_kwargs: dict[str, Any] = {}

    def template_kwargs(self, template: str) -> dict[str, Any]:
        """Templates know a switch, and three efforts, of which Qwen's highest is xhigh."""
        if (effort := self.reasoning_effort) in (None, "none"):
            return ({"enable_thinking": False} if effort else {}) | self.chat_template_kwargs
        top = "xhigh" if re.search("""['"]xhigh['"]""", template) else "high"
        nearest = {"minimal": "low", "low": "low", "medium": "medium"}.get(str(effort), top)
        return {"enable_thinking": True, "reasoning_effort": nearest} | self.chat_template_kwargs


def read_defaults(source: ModelSource, usual_temperature: float) -> tuple[Defaults, list[int]]:
    """Also the end tokens."""
    path = source.file("generation_config.json")
    stated = read_object(path)
    if stated.get("do_sample") is False:
        stated["temperature"] = 0
    elif stated.get("temperature") is None:
        stated["temperature"] = 1 if stated.get("do_sample") else usual_temperature
    try:
        defaults = checked(Defaults, stated | {"max_tokens": stated.get("max_new_tokens")})
    except SettingError as error:
        raise InputError(f"{path}: {error}") from None
    ends = stated.get("eos_token_id")
    if ends is None:
        ends = read_model_config(source.config).get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    return defaults, [token for token in listed if isinstance(token, int)]
