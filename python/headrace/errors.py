"""The exceptions of both the engine and the front."""


class Error(RuntimeError):
    """A failure while running, such as a disk error."""


class InputError(Error, ValueError):
    """A file, option or budget that cannot work. The message names the cause."""
