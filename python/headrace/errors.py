"""The exceptions of both the engine and the front."""


class Error(RuntimeError):
    """A failure while running, such as a full disk."""


class TransientError(Error):
    """A failure that may not happen again, so a restart is worth trying."""


class InputError(Error, ValueError):
    """A file, option or budget that cannot work. The message names the cause."""


class RowIndexError(InputError, IndexError):
    """A row that a table does not have."""


class RankError(TransientError):
    """Another rank has failed, or the ranks have lost contact."""


class ToldError(Error):
    """The failure of a run, which another rank on this host is reporting."""

    def __init__(self, cause: Error) -> None:
        super().__init__(str(cause))
        self.cause = cause
