"""The two ways in which sharding stops a run."""

from typing import NoReturn

from ...errors import Declined
from .constants import KEY


def give_up(reason: str) -> NoReturn:
    """For what follows from a failure elsewhere, which a `Declined` would hide from the user."""
    raise RuntimeError(f"cannot go on with `{KEY}`: {reason}")


def decline(reason: str) -> NoReturn:
    raise Declined(KEY, reason)
