"""Tells the supervisor which exception has ended a process."""

import contextlib
import os
import signal
import sys
import time
import traceback
from pathlib import Path
from types import TracebackType

from ...errors import Declined
from ...probes import status
from ...probes.runtime.patching import Function, Patcher
from .. import scratch
from ..plan import LOGGED_VARIABLE
from .children import Lineage


def report_exceptions(folder: Path | None, lineage: Lineage, saves: bool) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        declined = _decline_behind(error)
        if folder and not lineage.left_out and not isinstance(error, KeyboardInterrupt):
            if saves:
                # A launcher ends the other ranks when one fails, before they have saved.
                with contextlib.suppress(ValueError):
                    signal.signal(signal.SIGTERM, signal.SIG_IGN)
            rank = os.environ.get(LOGGED_VARIABLE) or os.environ.get("RANK", "")
            failure = status.Failure(
                time=time.time(),
                rank=int(rank) if rank.isdigit() else None,
                error="".join(traceback.format_exception_only(error)).strip(),
                traceback=_without_our_frames(error),
                key=declined.key if declined else None,
                reason=declined.reason if declined else None,
            )
            scratch.note_failure(error)
            status.report_failure(folder, failure)
        if declined:
            print(f"autotune: {declined}", file=sys.stderr)
        else:
            previous(kind, error, frames)

    def exiting(original: Function, /, *args: object) -> None:
        """Hydra, like many a script, prints what it has caught and exits, so no hook sees it."""
        if declined := _decline_behind(sys.exception()):
            hook(Declined, declined, declined.__traceback__)
        original(*args)

    sys.excepthook = hook
    Patcher().wrap(sys, "exit", exiting)


def _decline_behind(error: BaseException | None) -> Declined | None:
    """Hydra's `instantiate` raises an error of its own from whatever it meets."""
    cause = error.__cause__ if error else None
    return next((each for each in (error, cause) if isinstance(each, Declined)), None)


def _without_our_frames(error: BaseException) -> str:
    """The traceback that the script would have printed, unless the error is ours."""
    ours = (str(Path(__file__).parents[1]), str(Path(status.__file__).parent))
    described = traceback.TracebackException.from_exception(error)
    kept = [frame for frame in described.stack[:-1] if not frame.filename.startswith(ours)]
    described.stack = traceback.StackSummary.from_list([*kept, *described.stack[-1:]])
    return "".join(described.format()).strip()
