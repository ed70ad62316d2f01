"""How options are declared, and parsed from flags, config files and keyword arguments alike."""

import copy
import functools
import inspect
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any, ClassVar, Concatenate, Generic, ParamSpec, TypeVar, get_args

from typing_extensions import Self, dataclass_transform

from headrace import _engine
from headrace.errors import InputError, closest
from headrace.options.config_file import read_config
from headrace.options.values import Parser, as_choice, as_switch, parse_named

PathLike = str | os.PathLike[str]
Given = TypeVar("Given")
Value = TypeVar("Value")
Result = TypeVar("Result")
Keywords = ParamSpec("Keywords")


@dataclass(frozen=True)
class Parsed(Generic[Given, Value]):
    """An option that a caller gives as a `Given`, and that code reads as a `Value`."""

    default: Any
    parse: Parser
    metavar: str | None  # Without one it is a switch.
    help: str
    repeats: bool = False  # The flag may be given several times.
    is_written: bool = False  # It is a path that the command writes to.

    if TYPE_CHECKING:

        def __get__(self, options: object, owner: object = None) -> Value: ...
        def __set__(self, options: object, value: Given) -> None: ...


Option = Parsed[Value | None, Value]
Size = Parsed[int | str | None, Value]
File = Parsed[PathLike | None, Path | None]
Listed = Parsed[str | Sequence[str | Value] | None, list[Value] | None]


def option(default: Any, parse: Parser, metavar: str, text: str, **kind: bool) -> Any:
    return Parsed(default, parse, metavar, text, **kind)


def switch(text: str) -> Any:
    return Parsed(False, as_switch, None, text)


def choice(choices: list[str], text: str, has_default: bool = True) -> Any:
    """The default is the first."""
    return Parsed(choices[0] if has_default else None, as_choice(choices), "|".join(choices), text)


def flag_of(name: str) -> str:
    return "--" + name.replace("_", "-")


def _name_of(key: object) -> str:
    return str(key).lstrip("-").replace("-", "_")


# By name. `options.commands` fills it, so that a refusal can say which command takes an option.
COMMANDS: dict[str, type["Options"]] = {}


@dataclass_transform(kw_only_default=True, eq_default=False)
class Options:
    """A group of options, or with `command` all of one command's. None stands for the default.

    Those of a class with `kw_only=False` are the command's arguments, in their order.
    """

    command: ClassVar[str] = ""
    declared: ClassVar[dict[str, Parsed[Any, Any]]] = {}
    arguments: ClassVar[list[str]] = []
    # Where a command would say something else than the group does, by the option's name.
    helps: ClassVar[dict[str, str]] = {}
    _own: ClassVar[dict[str, Parsed[Any, Any]]]
    _own_arguments: ClassVar[list[str]]

    def __init_subclass__(cls, kw_only: bool = True, command: str = "") -> None:
        own = {name: each for name, each in vars(cls).items() if isinstance(each, Parsed)}
        cls._own, cls._own_arguments = own, [] if kw_only else list(own)
        groups = [group for group in reversed(cls.__mro__[:-2]) if issubclass(group, Options)]
        cls.declared = {name: each for group in groups for name, each in group._own.items()}
        cls.arguments = [name for group in groups for name in group._own_arguments]
        cls.command = command

    def __init__(self, *arguments: Any, **keywords: Any) -> None:
        """What is given wins over the file that `config` names."""
        if len(arguments) > len(self.arguments):
            raise TypeError(f"too many arguments: those without a name are {self.arguments}")
        given = dict(zip(self.arguments, arguments, strict=False))
        if twice := given.keys() & keywords.keys():
            raise TypeError(f"{min(twice)} is given twice")
        given |= {_name_of(key): value for key, value in keywords.items()}
        self.refuse_others(given)
        values = self._parse(given, self._label)
        from_file = self._read_config(values["config"]) if "config" in values else {}
        variant = self._variant(from_file | values)
        variant.refuse_others(values)
        taken = {name: value for name, value in from_file.items() if name in variant.declared}
        defaults = {name: each.default for name, each in self.declared.items()}
        vars(self).update(defaults | taken | values, _from_file=taken.keys() - values.keys())
        for group in variant.__mro__:
            vars(group).get("check", lambda _: None)(self)

    @classmethod
    def _variant(cls, values: Mapping[str, Any]) -> "type[Options]":
        """For a command with several modes: the one whose options count."""
        return cls

    def check(self) -> None:
        """Refuses what would be without effect. That of each group is called."""

    def flagged(self, name: str) -> Any:
        """Its value, unless a config file gave that, which may be meant for another command."""
        return (
            self.declared[name].default if name in vars(self)["_from_file"] else getattr(self, name)
        )

    def only_with(self, is_on: object, cause: str, names: str, is_shared: bool = False) -> None:
        """With `is_shared`, a config file may have them all the same, for another command."""
        for name in () if is_on else names.split():
            value = self.flagged(name) if is_shared else getattr(self, name)
            if value != self.declared[name].default:
                raise InputError(f"{flag_of(name)} needs {cause}")

    def need(self, name: str) -> Any:
        if not (value := getattr(self, name)):
            label = self.declared[name].metavar if name in self.arguments else flag_of(name)
            text = self.helps.get(name, self.declared[name].help)
            raise InputError(f"{label} is required, here or in --config: {text}")
        return value

    def but(self, **changes: Any) -> Self:
        """A copy with these values, which are not parsed."""
        changed = copy.copy(self)
        vars(changed).update(changes)
        return changed

    def written_paths(self) -> dict[str, Path]:
        """By their flags."""
        names = [name for name, each in self.declared.items() if each.is_written]
        return {flag_of(name): path for name in names if (path := getattr(self, name))}

    @classmethod
    def _label(cls, name: str) -> str:
        return name if name in cls.arguments else flag_of(name)

    @classmethod
    def _parse(cls, given: Mapping[str, Any], label: Callable[[str], str]) -> dict[str, Any]:
        return {
            name: parse_named(label(name), cls.declared[name].parse, value)
            for name, value in given.items()
            if value is not None
        }

    @classmethod
    def refuse_others(cls, names: Iterable[str]) -> None:
        for name in sorted(set(names) - cls.declared.keys()):
            owners = [f"`{own}`" for own, each in COMMANDS.items() if name in each.declared]
            owners = [owner for owner in owners if owner != f"`{cls.command.partition(' -')[0]}`"]
            cause = f"not an option of `{cls.command}`"
            cause += f", but of {', '.join(owners)}" if owners else ""
            own = [each for each in cls.declared if each not in cls.arguments]
            close = closest(name, own)
            hint = f"\n  Did you mean {flag_of(close)}?" if close else ""
            label = "DATA" if name == "data" else flag_of(name)
            raise InputError(f"{label}: {cause}{hint}")

    @classmethod
    def _read_config(cls, path: Path) -> dict[str, Any]:
        """One file may serve several commands. Each takes its own keys, and none an unknown one."""
        stated = read_config(path)
        keys = {_name_of(key): key for key in stated}
        if len(keys) < len(stated):
            twice = next(key for key in stated if keys[_name_of(key)] != key)
            raise InputError(f"{path}: {twice} is there twice, once as {keys[_name_of(twice)]}")
        if "config" in keys:
            raise InputError(f"{path}: config: a config file cannot name another")
        if others := keys.keys() - cls.declared.keys():
            known = {name for command in COMMANDS.values() for name in command.declared}
            for name in sorted(others - known):
                close = closest(name, known)
                hint = f"\n  Did you mean {flag_of(close)[2:]}?" if close else ""
                raise InputError(f"{path}: {keys[name]}: unknown option{hint}")
        own = {name: stated[key] for name, key in keys.items() if name not in others}
        return cls._parse(own, lambda name: f"{path}: {keys[name]}")

    @classmethod
    def signature(cls) -> list[inspect.Parameter]:
        kinds = inspect.Parameter.KEYWORD_ONLY, inspect.Parameter.POSITIONAL_OR_KEYWORD
        types = {
            k: v for group in cls.__mro__[::-1] for k, v in inspect.get_annotations(group).items()
        }
        return [
            inspect.Parameter(
                name,
                kinds[name in cls.arguments],
                default=cls.declared[name].default,
                annotation=get_args(types[name])[0],
            )
            for name in dict.fromkeys([*cls.arguments, *cls.declared])
        ]


Own = TypeVar("Own", bound=Options)
Instance = TypeVar("Instance")


def _taking(kind: Any, function: Callable[..., Any], passed: int) -> Any:
    """The first `passed` arguments go to `function` as they are."""

    @functools.wraps(function)
    def call(*arguments: Any, **keywords: Any) -> Any:
        _engine.forget_peak_ram()  # The caller's earlier peak is not the command's.
        return function(*arguments[:passed], kind(*arguments[passed:], **keywords))

    signature = inspect.signature(function)
    parameters = [*list(signature.parameters.values())[:passed], *kind.signature()]
    vars(call)["__signature__"] = signature.replace(parameters=parameters)
    return call


def takes(
    kind: Callable[Keywords, Own],
) -> Callable[[Callable[[Own], Result]], Callable[Keywords, Result]]:
    """Makes a function of a command's options into one of its arguments and keyword arguments."""
    return lambda function: _taking(kind, function, 0)


def call_with(function: Callable[..., Result], options: Options) -> Result:
    """Calls what `takes` has made, with options that are parsed already."""
    result: Result = inspect.unwrap(function)(options)
    return result


def method_takes(
    kind: Callable[Keywords, Own],
) -> Callable[
    [Callable[[Instance, Own], Result]], Callable[Concatenate[Instance, Keywords], Result]
]:
    return lambda method: _taking(kind, method, 1)
