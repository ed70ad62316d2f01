"""What a caller may ask of one answer, by OpenAI's names where it has them."""

import math
import re
import secrets
from typing import Annotated, Any, Literal, TypeVar

from pydantic import (
    BaseModel,
    ConfigDict,
    Discriminator,
    Field,
    Tag,
    ValidationError,
    ValidationInfo,
    field_validator,
    model_validator,
)

from headrace import _engine
from headrace.errors import SettingError
from headrace.files import read_model_config, read_object
from headrace.hub import ModelSource
from headrace.text.messages import show

Stop = Annotated[str, Field(max_length=256)]
Penalty = Annotated[float, Field(ge=-2, le=2)]
TopCount = Annotated[int, Field(ge=0, le=20)]
TokenId = Annotated[int, Field(ge=0, lt=2**31, strict=True)]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
Model = TypeVar("Model", bound=BaseModel)

# Transformers' settings that would change an answer and are not supported, with the values at which
# they do nothing. Its others are honoured by Defaults, or are harmless: see docs/requests.md.
_OF_DRAWS = {"typical_p": (1,), "top_h": (1,), "epsilon_cutoff": (0,), "eta_cutoff": (0,)}
NEUTRAL_KEYS: dict[str, tuple[Any, ...]] = _OF_DRAWS | {
    "num_beams": (1,),
    "penalty_alpha": (0,),
    "guidance_scale": (1,),
    "min_length": (0, 1),
    "min_new_tokens": (0,),
    "no_repeat_ngram_size": (0,),
    "encoder_no_repeat_ngram_size": (0,),
    "encoder_repetition_penalty": (1,),
    "token_healing": (False,),
}
NEUTRAL_KEYS |= dict.fromkeys(
    """bad_words_ids begin_suppress_tokens constraints dola_layers force_words_ids sequence_bias
    forced_bos_token_id forced_eos_token_id exponential_decay_length_penalty
    watermarking_config""".split(),  # noqa: SIM905
    ([],),
)
# At these values they leave every token in the draw.
_FILTERS = {"top_p": (None, 1), "top_k": (None, -1, 0), "min_p": (None, 0)}
# A template may write a variable once for each message.
_MAX_VARIABLE_CHARACTERS = 2**23
_NO_VARIABLES = re.compile(
    r"messages|tools|add_generation_prompt|chat_template|continue_final_message|(bos|eos)_token"
    r"|_.*|range|dict|namespace|raise_exception|strftime_now"
)


class Fields(BaseModel):
    """Null counts as absent."""

    model_config = ConfigDict(allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _without_nulls(cls, given: Any) -> Any:
        if not isinstance(given, dict):
            return given
        return {key: value for key, value in given.items() if value is not None}


class Nested(Fields):
    """The value of a field, which has no keys but these."""

    @model_validator(mode="before")
    @classmethod
    def _without_others(cls, given: Any) -> Any:
        """pydantic's own check would make an error for each of any number of keys."""
        known = {field.alias or name for name, field in cls.model_fields.items()}
        for key, value in given.items() if isinstance(given, dict) else ():
            if key not in known and value is not None:
                raise ValueError(f"{show(key)} is not a field here")
        return given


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
        cause = (fault["msg"][:1].lower() + fault["msg"][1:]).removeprefix("value error, ")
        cause = cause.partition(" or instance of ")[0]
        if not name:
            raise SettingError("expected a JSON object") from None
        # The names of a union's branches are in the path too.
        keys = [key for key in map(str, fault["loc"][1:]) if re.fullmatch(r"[a-z_\d]{1,80}", key)]
        path = ".".join([str(name[0]), *(key for key in keys if key not in ("str", "int"))])
        raise SettingError(f"{path}: {cause}", str(name[0])) from None


class _Choosing(Fields):
    """The settings that both a request and generation_config.json may give."""

    temperature: Annotated[float, Field(ge=0, le=100)] | None = None
    top_p: Annotated[float, Field(ge=0, le=1)] | None = None
    top_k: Annotated[int, Field(ge=-1, lt=2**31)] | None = None
    min_p: Annotated[float, Field(ge=0, le=1)] | None = None
    repetition_penalty: Annotated[float, Field(ge=0.01, le=100)] | None = None
    max_tokens: Annotated[int, Field(ge=0, lt=2**62)] | None = None
    stop: Stop | Annotated[list[Stop], Field(max_length=32)] | None = None
    suppress_tokens: Annotated[list[TokenId], Field(fail_fast=True)] | None = None


class Defaults(_Choosing):
    """What generation_config.json says."""

    drawing_temperature: float = 1  # For a request that asks for a draw from a greedy model.
    faults: dict[str, str] = {}  # By the field that would override the key.


class Settings(_Choosing):
    presence_penalty: Penalty = 0
    frequency_penalty: Penalty = 0
    seed: Annotated[int, Field(ge=-(2**63), lt=2**64)] | None = None
    n: Annotated[int, Field(ge=1, le=128)] = 1
    logprobs: TopCount | None = None
    echo: bool = False
    logit_bias: Annotated[
        dict[Annotated[int, Field(ge=0, lt=2**31)], Annotated[float, Field(ge=-100, le=100)]],
        Field(fail_fast=True),
    ] = {}
    suppress_tokens: Annotated[list[TokenId], Field(max_length=1024)] | None = None
    ignore_eos: bool = False
    skip_special_tokens: bool = True
    add_special_tokens: bool | None = None
    neutral: list[str] = []  # Those of NEUTRAL_KEYS that the request switches off.
    stop_token_ids: Annotated[list[TokenId], Field(max_length=256)] = []
    cache_salt: Annotated[str, Field(max_length=1024)] = ""
    # At most one of these.
    json_schema: dict[str, Any] | None = None
    regex: str | None = None
    choice: Annotated[list[str], Field(min_length=1, fail_fast=True)] | None = None
    grammar: str | None = None

    @property
    def stops(self) -> list[str]:
        return list(filter(None, [self.stop] if isinstance(self.stop, str) else self.stop or ()))

    @property
    def constraint(self) -> tuple[str, Any] | None:
        kinds = {"json": self.json_schema, "regex": self.regex}
        kinds |= {"choice": self.choice, "grammar": self.grammar}  # type: ignore[dict-item]
        given = [(kind, value) for kind, value in kinds.items() if value is not None]
        if len(given) > 1:
            raise SettingError("give only one of a JSON schema, a regex, a choice and a grammar")
        return given[0] if given else None

    @property
    def asks_for_a_draw(self) -> bool:
        return any(getattr(self, name) not in off for name, off in _FILTERS.items())

    def over(self, defaults: Defaults) -> "Settings":
        """With the model's defaults, except `max_tokens`. Refuses those that are not supported."""
        names = _Choosing.model_fields.keys() - {"max_tokens"}
        usual = {name: getattr(defaults, name) for name in names if getattr(self, name) is None}
        if self.temperature is None and not defaults.temperature and self.asks_for_a_draw:
            usual["temperature"] = defaults.drawing_temperature
        whole = self.model_copy(update=usual)
        for name, fault in defaults.faults.items() if self.max_tokens != 0 else ():
            is_idle = whole.temperature == 0 and name in (*_OF_DRAWS, *_FILTERS)
            if not (is_idle or name in self.neutral or getattr(self, name, None) is not None):
                hint = f"Give --no-generation-config, or a request its own {name}."
                raise SettingError(f"generation_config.json: {fault}\n  {hint}", name)
        return whole

    def fill(self, sampling: _engine.Sampling, defaults: Defaults, choice: int) -> None:
        for name in ("temperature", "top_p", "top_k", "min_p", "repetition_penalty"):
            for source in (defaults, self):
                if (value := getattr(source, name)) is not None:
                    setattr(sampling, name, value)
        sampling.presence_penalty = self.presence_penalty
        sampling.frequency_penalty = self.frequency_penalty
        suppressed = dict.fromkeys(self.suppress_tokens or (), -math.inf)
        sampling.logit_bias = list((self.logit_bias | suppressed).items())
        seed = secrets.randbits(64) if self.seed is None else self.seed
        # Far apart, so that one seed's second choice is not the next seed's first.
        sampling.seed = (seed + choice * 0x632BE59BD9B4E019) % 2**64


class Function(Nested):
    name: Annotated[str, Field(min_length=1)]


class NamedChoice(Nested):
    type: Literal["function"] = "function"
    function: Function


class _Allowed(Nested):
    mode: Literal["auto", "required"]
    tools: Annotated[list[dict[str, Any]], Field(max_length=512)]


class AllowedChoice(Nested):
    type: Literal["allowed_tools"]
    allowed_tools: _Allowed


def _choice_kind(given: Any) -> str:
    if not isinstance(given, dict | BaseModel):
        return "Word"
    return "Allowed" if dict(given).get("type") == "allowed_tools" else "Named"


class ChatFields(Fields):
    messages: Annotated[list[Any], Field(min_length=1)]
    tools: Annotated[list[dict[str, Any]], Field(max_length=512)] = []
    tool_choice: Annotated[
        Annotated[Literal["auto", "none", "required"], Tag("Word")]
        | Annotated[NamedChoice, Tag("Named")]
        | Annotated[AllowedChoice, Tag("Allowed")],
        Discriminator(_choice_kind),
    ] = "auto"
    parallel_tool_calls: bool = True
    add_generation_prompt: bool = True
    reasoning_effort: Effort | None = None
    documents: list[Any] = []
    chat_template_kwargs: dict[str, Any] = {}

    @field_validator("chat_template_kwargs")
    @classmethod
    def _check_variables(cls, given: dict[str, Any], info: ValidationInfo) -> dict[str, Any]:
        for name in filter(_NO_VARIABLES.fullmatch, given):
            raise ValueError(f"{show(name)} is not for a request to set")
        most = _MAX_VARIABLE_CHARACTERS // (len(info.data.get("messages", ())) + 1)
        if len(repr(given)) > most:
            raise ValueError(f"over the limit of {most:,} characters for this many messages")
        return given

    def template_kwargs(self, template: str) -> dict[str, Any]:
        """Templates know a switch, and three efforts, of which Qwen's highest is xhigh."""
        if self.documents and "documents" not in template:
            raise SettingError("documents: the chat template does not show them", "documents")
        own = ({"documents": self.documents} if self.documents else {}) | self.chat_template_kwargs
        if (effort := self.reasoning_effort) in (None, "none"):
            return ({"enable_thinking": False} if effort else {}) | own
        top = "xhigh" if re.search("""['"]xhigh['"]""", template) else "high"
        nearest = {"minimal": "low", "low": "low", "medium": "medium"}.get(str(effort), top)
        return {"enable_thinking": True, "reasoning_effort": nearest} | own


def _defaults_of(stated: dict[str, Any], usual_temperature: float, vocabulary: int) -> Defaults:
    """A key that cannot be honoured is a fault only for the requests that do not override it."""
    faults = {
        key: f"{key} is {show(stated[key])}, which is not supported"
        for key, neutral in NEUTRAL_KEYS.items()
        if stated.get(key) not in (None, *neutral)
    }
    keys = {"max_tokens": "max_new_tokens", "stop": "stop_strings"}
    own: dict[str, Any] = {}
    for name in _Choosing.model_fields:
        try:
            own[name] = getattr(checked(Defaults, {name: stated.get(keys.get(name, name))}), name)
        except SettingError as error:
            faults[name] = str(error).replace(name, keys.get(name, name), 1)
    drawing = own.get("temperature")
    if stated.get("do_sample"):
        own["temperature"] = 1 if drawing is None else drawing
    else:
        is_silent = stated.get("do_sample") is stated.get("temperature") is None
        own["temperature"] = usual_temperature if is_silent else 0
        faults.pop("temperature", None)
    # Transformers passes over those that the model lacks.
    own["suppress_tokens"] = [t for t in own.get("suppress_tokens") or () if t < vocabulary]
    return Defaults(**own, drawing_temperature=drawing or 1, faults=faults)


def read_defaults(
    source: ModelSource, usual_temperature: float, only_ends: bool = False
) -> tuple[Defaults, list[int]]:
    """Also the end tokens."""
    stated = read_object(source.file("generation_config.json"))
    defaults = _defaults_of({} if only_ends else stated, usual_temperature, source.shape.vocabulary)
    ends = stated.get("eos_token_id")
    if ends is None:
        ends = read_model_config(source.config).get("eos_token_id")
    listed = ends if isinstance(ends, list) else [ends]
    return defaults, [token for token in listed if isinstance(token, int)]
