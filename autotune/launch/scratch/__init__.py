"""Keeps a job's writes, renames and deletions away from the user's files.

`Scratch` owns one job's layer from the command line's process. Inside the job, the leader calls
`confine` once and every Python process calls `enter`.
"""

from typing import TYPE_CHECKING, Any

from .startup import confine, enter, note_failure

if TYPE_CHECKING:
    from .report import ScratchReport
    from .session import Scratch

__all__ = ["Scratch", "ScratchReport", "confine", "enter", "note_failure"]


def __getattr__(name: str) -> Any:
    # Every Python process of a job imports this package, and none of them needs these two.
    if name in ("Scratch", "ScratchReport"):
        from . import session

        return getattr(session, name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
