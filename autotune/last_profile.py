"""Remembers what was last profiled from a working folder, for a bare `autotune search`.

It is kept in the user's own state folder. A result folder may have come from somebody else, so a
command found in one is never run.
"""

import contextlib
import hashlib
import os
from pathlib import Path

import msgspec

from .errors import UsageError
from .launch.target import Target
from .reports import storage

SCHEMA = 1


class LastProfile(msgspec.Struct):
    schema: int
    target: Target
    allow_write: list[str]


def remember(target: Target, allow_write: list[Path]) -> bool:
    """Return False where the state folder cannot be written, and for a job on several nodes."""
    with contextlib.suppress(OSError, RuntimeError):
        path = _path()
        if target.spans_nodes:
            # Nodes differ in their flags, and often share a home folder.
            path.unlink(missing_ok=True)
            return False
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
        storage.write_private(path, LastProfile(SCHEMA, target, list(map(str, allow_write))))
        return True
    return False


def recall() -> LastProfile:
    if not _path().exists():
        raise UsageError(
            "nothing has been profiled from this folder: "
            "name a script, or run `autotune profile` first"
        )
    try:
        last = storage.read(_path(), LastProfile, SCHEMA)
    except ValueError as error:
        raise UsageError(f"{error}. Name the script to search.") from None
    last.target.check_exists()
    return last


def _path() -> Path:
    state = os.environ.get("XDG_STATE_HOME") or Path.home() / ".local" / "state"
    name = hashlib.sha256(os.fsencode(Path.cwd())).hexdigest()[:24]
    return Path(state) / "autotune" / f"{name}.json"
