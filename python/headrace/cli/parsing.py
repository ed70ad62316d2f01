"""From the words of a command line to the command's options."""

import argparse
from collections.abc import Sequence
from typing import Any, NoReturn

from headrace import __version__
from headrace._engine import format_size
from headrace.errors import InputError
from headrace.options.commands import COMMANDS, USES
from headrace.options.common import Common
from headrace.options.declaring import Options, flag_of

# A flag with such values adds to them when it is given again.
_JOINED = ("LIST", "MAP")


class _Parser(argparse.ArgumentParser):
    def error(self, message: str) -> NoReturn:
        raise InputError(f"{message}\n  See `{self.prog} --help`.")


def _parser_of(command: type[Options]) -> _Parser:
    usage, text = USES[command]
    name = f"headrace {command.command}"
    usage = " ".join(f"{name} {usage} [options]".split())
    parser = _Parser(name, usage, text, allow_abbrev=False)
    common = parser.add_argument_group("options of every command")
    for name in dict.fromkeys([*command.arguments, *command.declared]):
        option = command.declared[name]
        text = command.helps.get(name, option.help).replace("%", "%%")
        group = common if name in Common.declared else parser
        if name in command.arguments:
            count = "*" if option.repeats else "?"
            parser.add_argument(name, metavar=option.metavar, nargs=count, help=text)
        elif option.metavar is None:
            group.add_argument(flag_of(name), action="store_true", default=None, help=text)
        else:
            if (usual := option.default) is not None:
                text += f" (default: {format_size(usual) if option.metavar == 'SIZE' else usual})"
            action = "append" if option.repeats or option.metavar in _JOINED else "store"
            group.add_argument(flag_of(name), action=action, metavar=option.metavar, help=text)
    return parser


def _refuse_command(words: Sequence[str]) -> NoReturn:
    """Or prints the help or the version, and exits."""
    text = "Fine-tune and serve models bigger than your memory."
    parser = _Parser("headrace", description=text, allow_abbrev=False)
    parser.add_argument("--version", action="version", version=f"headrace {__version__}")
    commands = parser.add_subparsers(metavar="COMMAND", required=True)
    for command, (_, purpose) in USES.items():
        commands.add_parser(command.command.split()[0], help=purpose)
    parser.parse_args(words[:1])
    parser.error("the command comes first")


def _check_held_out(words: list[str], data: list[str]) -> None:
    """A second held-out file, as from a shell's pattern, would be dropped or pass for DATA."""
    places = [at for at, word in enumerate(words) if word.partition("=")[0] == "--eval-data"]
    after = [word for at in places for word in words[at + 1 + ("=" not in words[at]) :][:1]]
    if len(places) > 1 or (after and after[0] in data and (len(data) > 1 or "--config" in words)):
        raise InputError(
            "--eval-data takes one file or folder\n"
            "  Put several held-out files in a folder of their own, and DATA before the flag."
        )


def parse(words: Sequence[str]) -> Options:
    name = next((name for name in COMMANDS if name.split()[:1] == list(words[:1])), None)
    if name is None:
        _refuse_command(words)
    command, rest = COMMANDS[name], list(words[1:])
    parser = _parser_of(command)
    for action in name.split()[1:]:
        if rest[:1] == [action]:
            del rest[0]
        elif not {"-h", "--help"} & set(rest):
            parser.error(f"expected `headrace {name}`")
    # Such a flag's value would pass for an argument, and so be refused for the wrong reason.
    flags = [word.partition("=")[0] for word in rest[: [*rest, "--"].index("--")]]
    names = {flag[2:].replace("-", "_") for flag in flags if flag[:2] == "--" and " " not in flag}
    if "help" not in names:
        command.refuse_others(names)
    given: dict[str, Any] = vars(parser.parse_intermixed_args(rest))
    for key, value in given.items():
        if isinstance(value, list):
            is_joined = value and command.declared[key].metavar in _JOINED
            given[key] = ",".join(value) if is_joined else value or None
    _check_held_out(rest, given.get("data") or [])
    return command(**given)
