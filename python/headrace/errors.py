"""The exceptions of both the engine and the front."""

import difflib
from collections.abc import Iterable


class Error(RuntimeError):
    """A failure while running, such as a full disk."""


class TransientError(Error):
    """A failure that may not happen again, so a restart is worth trying."""


class InputError(Error, ValueError):
    """A file, option or budget that cannot work. The message names the cause."""


class SettingError(InputError):
    """A field of a request, with the `param` and `code` that OpenAI's error would have."""

    def __init__(self, message: str, name: str | None = None, code: str | None = None) -> None:
        super().__init__(message)
        self.name = name
        self.code = code


class RowIndexError(InputError, IndexError):
    """A row that a table does not have."""


class RankError(TransientError):
    """Another rank has failed, or the ranks have lost contact."""


class ReportedError(Error):
    """The failure of a run, which another rank on this host is reporting."""

    def __init__(self, cause: Error) -> None:
        super().__init__(str(cause))
        self.cause = cause


def closest(name: str, known: Iterable[str], cutoff: float = 0.6) -> str | None:
    """The known name that `name` may be a slip for. A huge one costs no more than its start."""
    return next(iter(difflib.get_close_matches(name[:80], known, 1, cutoff)), None)
