"""The errors that a user is meant to read. The command line catches them once, in `main`."""

INTERRUPTED = 130


class AutotuneError(Exception):
    """A failure with a message that names its cause."""

    exit_code = 1


class UsageError(AutotuneError, ValueError):
    """A bad option, target or config."""

    exit_code = 2


class Declined(UsageError):
    """A config key that cannot be honoured for this script."""

    def __init__(self, key: str, reason: str) -> None:
        super().__init__(key, reason)
        self.key = key
        self.reason = reason

    def __str__(self) -> str:
        return f"cannot apply `{self.key}`: {self.reason}"
