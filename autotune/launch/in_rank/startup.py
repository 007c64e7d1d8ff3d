"""Carries out the plan inside each Python process of a job.

Launchers, loader workers and compile workers come through here too. They take no optimizer step,
so nothing ever happens in them. Other children of the script are left out: see `children.py`.
"""

import faulthandler
import functools
import os
import sys
from collections.abc import Callable
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

from ...probes import status
from ...probes.fingerprint.seeding import seed_by_default
from ...probes.flags import ScriptFlags
from ...probes.runtime.patching import Patcher, when_imported
from ...provenance import warn_if_elsewhere
from .. import scratch
from ..plan import APPLIED, CONFIRMATION, LOGGED_VARIABLE, RESTARTED, WATCHING_OFF, Plan, log_path
from .children import Lineage
from .exceptions import report_exceptions

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...probes.runtime.ranks import Peers


def start() -> Lineage:
    plan, lineage = Plan.from_environment(), Lineage()
    folder = Path(plan.folder) if plan.folder else None
    real_run = not (plan.logs or plan.window or plan.fingerprint)
    if folder and real_run and not folder.is_dir():
        folder = None  # We are on another node, where nobody would read it or remove it.
    if lineage.left_out:
        _stand_aside(plan)
        return lineage
    if folder and (plan.window or plan.fingerprint):
        _refuse_restart(folder)
    if folder and plan.logs:
        if os.environ.get("RANK", "").isdigit():
            _log_to_file(folder, int(os.environ["RANK"]))
        # A crash in C code would otherwise leave no trace in the log.
        faulthandler.enable(2, all_threads=False)
    report_exceptions(folder, lineage, saves=bool(plan.window))
    scratch.enter()
    if plan.fingerprint:
        seed_by_default()
    patcher = Patcher()
    if plan.config:
        from ... import knobs

        knobs.prepare(plan.config, patcher)
    # After the knobs, to see the flags as the script gets them.
    flags = ScriptFlags(patcher) if plan.window else None

    with_torch = Patcher()

    def leave() -> None:
        """The flags stay as they are, since this child shares the script's globals."""
        with_torch.undo()
        if plan.config:
            knobs.release(plan.config)

    lineage.watch_multiprocessing(patcher, leave)

    def torch_imported(torch: ModuleType) -> None:
        from ...probes.runtime.sources import new_runtime
        from .forking import pause_before_forks
        from .teardown import Teardown

        if lineage.left_out:
            return
        runtime = new_runtime()
        with_torch.on_undo(runtime.close)
        lineage.follow(runtime)
        pause_before_forks()
        _at_first_update(runtime, Teardown(runtime).training_began)
        if folder and (plan.window or plan.fingerprint):
            from .measuring import Measuring

            Measuring(plan, folder, runtime, flags, functools.partial(_log_as_rank, folder))
        elif plan.config:
            knobs.install(plan.config, runtime)
        if plan.config and real_run:
            _at_first_update(runtime, functools.partial(_confirm, folder))
        if plan.watch:
            _watch(Path(plan.watch), runtime)
        if plan.tuned_on:
            warn_if_elsewhere(plan.tuned_on, runtime)

    # Where torch is there before the script asks for it, the caller tells `lineage` when that does.
    if "torch" not in sys.modules:
        when_imported("torch", lambda torch: lineage.imported_torch())
    when_imported("torch", torch_imported)
    return lineage


def _stand_aside(plan: Plan) -> None:
    """Neither tune nor measure this process, but keep it off the user's files."""
    scratch.enter()
    if plan.fingerprint:
        seed_by_default()  # It may make the script's data.
    if plan.config:
        from ... import knobs

        knobs.release(plan.config)
        knobs.prepare_child(plan.config, Patcher())


def _refuse_restart(folder: Path) -> None:
    """A second attempt would resume from the first one's files, and pass for a run that worked."""
    if "LOCAL_RANK" in os.environ and os.environ.get("TORCHELASTIC_RESTART_COUNT", "0") != "0":
        status.mark(folder, RESTARTED)
        os._exit(1)


def _watch(folder: Path, runtime: "Runtime") -> None:
    try:
        from .watching import Watching

        Watching(folder, runtime)
    except Exception as error:
        reason = f"{type(error).__name__}: {error}"
        print(WATCHING_OFF.format(reason=reason), file=sys.stderr, flush=True)


def _at_first_update(runtime: "Runtime", callback: Callable[[], object]) -> None:
    scope = runtime.scope()

    def updated(optimizer: object) -> None:
        scope.close()
        callback()

    scope.on_update(updated)


def _confirm(folder: Path | None) -> None:
    """Tell `autotune run` that the config has arrived or, if that is out of reach, the user."""
    import torch.distributed as dist

    if folder and folder.is_dir():
        status.mark(folder, APPLIED)
    elif not (dist.is_available() and dist.is_initialized() and dist.get_rank()):
        print(CONFIRMATION, file=sys.stderr, flush=True)


def _log_as_rank(folder: Path, peers: "Peers") -> None:
    if peers.world_size > 1:
        _log_to_file(folder, peers.rank)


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
