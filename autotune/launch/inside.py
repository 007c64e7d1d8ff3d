"""Carries out the plan inside each Python process of a job.

Launchers, loader workers and compile workers come through here too. They take no optimizer step,
so nothing ever happens in them.
"""

import atexit
import os
import sys
import time
import traceback
from collections.abc import Callable
from pathlib import Path
from types import ModuleType, TracebackType
from typing import TYPE_CHECKING

from ..errors import Declined
from ..probes import status
from ..probes.fingerprint.seeding import seed_by_default
from ..probes.flags import watch_flags
from ..probes.runtime.patching import Patcher, when_imported
from . import scratch
from .plan import LOGGED_VARIABLE, Plan, log_path

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..probes.runtime.ranks import Peers


def start() -> None:
    plan = Plan.from_environment()
    folder = Path(plan.folder) if plan.folder else None
    if folder and plan.logs and "RANK" in os.environ:
        _log_to_file(folder, int(os.environ["RANK"]))
    _report_exceptions(folder)
    scratch.enter()
    if plan.fingerprint:
        seed_by_default()
    patcher = Patcher()
    if plan.config:
        from .. import knobs

        knobs.prepare(plan.config, patcher)
    # After the knobs, to see the flags as the script gets them.
    flags = watch_flags(patcher) if plan.window else {}

    def torch_imported(torch: ModuleType) -> None:
        from ..probes.runtime.events import Runtime

        runtime = Runtime()
        attach_recorder = _record(plan, folder, runtime) if folder and plan.fingerprint else None
        if plan.config:
            knobs.install(plan.config, runtime)
        if attach_recorder:
            attach_recorder()
        if folder and plan.window:
            _measure(plan, folder, runtime, flags)

    when_imported("torch", torch_imported)


def _measure(plan: Plan, folder: Path, runtime: "Runtime", flags: dict[str, int]) -> None:
    from ..probes.session import Session

    assert plan.window is not None
    session = Session(
        runtime,
        plan.window,
        folder,
        flags,
        on_first_update=lambda peers: training_began(folder, peers, session.finish),
        on_complete=lambda peers: peers.stop_together(folder),
    )
    runtime.on_update(session.update)


def _record(plan: Plan, folder: Path, runtime: "Runtime") -> Callable[[], None]:
    """Return what is left to do once the knobs are installed."""
    from ..probes.fingerprint.recorder import Recorder

    assert plan.fingerprint is not None
    recorder = Recorder(runtime, plan.fingerprint, folder)
    return lambda: recorder.attach(lambda peers: training_began(folder, peers, recorder.finish))


def training_began(folder: Path, peers: "Peers", at_exit: Callable[[], None]) -> None:
    """This process is a rank: give it its log, and call `at_exit` if its script ends by itself."""
    from multiprocessing.util import Finalize

    if peers.world_size > 1:
        _log_to_file(folder, peers.rank)
    pid = os.getpid()

    def finish() -> None:
        if os.getpid() == pid:
            at_exit()

    atexit.register(finish)
    # A rank that multiprocessing forked runs these, and no exit handlers.
    Finalize(None, finish, exitpriority=0)


def _log_to_file(folder: Path, rank: int) -> None:
    if os.environ.get(LOGGED_VARIABLE) == str(rank):
        return
    os.environ[LOGGED_VARIABLE] = str(rank)
    path = log_path(folder, rank)
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("ab") as log:
        for stream, number in ((sys.stdout, 1), (sys.stderr, 2)):
            stream.flush()
            os.dup2(log.fileno(), number)


def _report_exceptions(folder: Path | None) -> None:
    previous = sys.excepthook

    def hook(kind: type[BaseException], error: BaseException, frames: TracebackType | None) -> None:
        declined = error if isinstance(error, Declined) else None
        if folder and not isinstance(error, KeyboardInterrupt):
            rank = os.environ.get("RANK", "")
            failure = status.Failure(
                time=time.time(),
                rank=int(rank) if rank.isdigit() else None,
                error="".join(traceback.format_exception_only(error)).strip(),
                traceback=_without_our_frames(error),
                key=declined and declined.key,
                reason=declined and declined.reason,
            )
            status.report_failure(folder, failure)
        if declined:
            print(f"autotune: {declined}", file=sys.stderr)
        else:
            previous(kind, error, frames)

    sys.excepthook = hook


def _without_our_frames(error: BaseException) -> str:
    """The traceback that the script would have printed, unless the error is ours."""
    ours = (str(Path(__file__).parent), str(Path(status.__file__).parent))
    described = traceback.TracebackException.from_exception(error)
    *outer, innermost = described.stack or [None]
    if innermost:
        kept = [frame for frame in outer if not frame.filename.startswith(ours)]
        described.stack = traceback.StackSummary.from_list([*kept, innermost])
    return "".join(described.format()).strip()
