"""What each command takes. An option is declared once, in a group, and a command is its groups.

That one declaration makes the flag, its help, the key of a config file, the typed keyword argument
and the attribute that code reads. So a command cannot take an option that is not its own.
"""

from headrace.options.commands import COMMANDS

__all__ = ["COMMANDS"]
