"""Runs one profile or trial as its own process tree, in a scratch layer, and says how it ended."""

import contextlib
import dataclasses
import math
import select
import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...probes import status
from ...reports.redaction import without_secrets
from ..local import failures
from ..local.failures import JobFailure
from ..local.processes import Exit, Processes
from ..local.results import redacting_logs
from ..local.tree import Placement, build_tree, reserved_port
from ..local.warm import WarmParent
from ..nodes.followers import Follower, current_cluster
from ..plan import OWN_LAUNCH, RESTARTED, SALVAGE, USERS_LAUNCH, Plan, log_path
from ..scratch import Scratch, ScratchReport
from ..target import Target
from .hangs import Watchdog

_POLL_S = 0.1
# How long a launcher may carry on after all its ranks have been stopped.
_AFTER_DONE_S = 1.0
# Once a rank has failed: how long the others get to report their own errors, and to save.
_TO_REPORT_S, _TO_SAVE_S = 0.5, 10.0


@dataclass
class Outcome:
    folder: Path
    wall_s: float
    failure: JobFailure | None
    scratch: ScratchReport


def run_job(
    target: Target,
    plan: Plan,
    *,
    allow_write: Sequence[Path] = (),
    timeout_s: float | None = None,
    warm: WarmParent | None = None,
    on_progress: Callable[[status.Progress], object] = lambda progress: None,
) -> Outcome:
    """`warm` is used if we start the ranks ourselves. Ctrl-C ends the tree, and then propagates.

    A target that spans nodes runs on all of them, so it needs `nodes.lead` around the call.
    """
    assert plan.folder is not None
    folder, began = Path(plan.folder), time.monotonic()
    cluster = current_cluster() if target.spans_nodes else None
    followers = cluster.followers if cluster else []
    placement = cluster.placement if cluster else Placement(target.local_ranks)
    watchdog = Watchdog(folder)
    log_path(folder, None).parent.mkdir(parents=True, exist_ok=True)
    status.mark(folder, USERS_LAUNCH if target.kind == "command" else OWN_LAUNCH)
    with Scratch([*allow_write, folder]) as scratch, reserved_port() as port:
        extra = {**plan.environment(), **scratch.environment()}
        tree = build_tree(target, folder, extra, placement, port)
        with (
            redacting_logs(folder, target.words, plan),
            cluster.running(plan, port, warm is not None) if cluster else contextlib.nullcontext(),
            Processes(tree, warm) as local,
        ):
            supervisor = _Supervisor(folder, local, followers, watchdog)
            ending = supervisor.watch(timeout_s, on_progress)
        failure = None
        if ending and not status.all_done(folder):
            failure = failures.explain(folder, ending)
            advice = [failures.blame_on_layer(folder, scratch), *(f.advice for f in followers)]
            if failure.kind == "error" and (found := next(filter(None, advice), None)):
                failure.headline = f"{failure.headline.rstrip('.')}. {without_secrets(found)}"
        elif cluster and (lost := cluster.lost):
            failure = JobFailure("error", lost)
        report = _merged(scratch.report(), followers)
        return Outcome(folder, time.monotonic() - began, failure, report)


def _merged(report: ScratchReport, followers: Sequence[Follower]) -> ScratchReport:
    notes = [*report.notes, *(note for follower in followers for note in follower.notes)]
    enforced = report.kernel_enforced and all(each.kernel_enforced for each in followers)
    return dataclasses.replace(report, notes=list(dict.fromkeys(notes)), kernel_enforced=enforced)


@dataclass
class _Supervisor:
    folder: Path
    local: Processes
    followers: Sequence[Follower]
    watchdog: Watchdog

    def __post_init__(self) -> None:
        self._nodes: list[Processes | Follower] = [self.local, *self.followers]

    def watch(
        self, timeout_s: float | None, on_progress: Callable[[status.Progress], object]
    ) -> Exit | JobFailure | None:
        """Return once the job has ended or has to be, with what went wrong."""
        deadline = time.monotonic() + (timeout_s or math.inf)
        done_at = math.inf
        while True:
            running = self._wait()
            if lost := next((each.lost for each in self.followers if each.lost), None):
                self._salvage(None)
                return JobFailure("error", lost)
            if failed := next((node.failed for node in self._nodes if node.failed), None):
                self._salvage(failed.rank)
                return failed
            if status.marked(self.folder, RESTARTED):
                return JobFailure("error", "a rank failed, and the launcher restarted the job")
            if not running or time.monotonic() > done_at + _AFTER_DONE_S or self.watchdog.lingers():
                return None
            if status.all_done(self.folder):
                done_at = min(done_at, time.monotonic())
            elif hang := self.watchdog.hang():
                self._salvage(None)
                return JobFailure("hang", hang.headline, hang.detail)
            elif time.monotonic() > deadline:
                return failures.timed_out(self.folder, timeout_s, self.watchdog.rank_stacks())
            else:
                on_progress(status.read_progress(self.folder))

    def _wait(self) -> bool:
        """Pause briefly, and return whether anything is still running."""
        until = time.monotonic() + _POLL_S
        while running := [node for node in self._nodes if not node.ended]:
            if (left_s := until - time.monotonic()) <= 0:
                break
            for node in select.select(running, [], [], left_s)[0]:
                node.read()
        self.watchdog.listen()
        return bool(running)

    def _salvage(self, dead_rank: int | None) -> None:
        """Have the ranks that are left write what they have measured."""
        status.mark(self.folder, SALVAGE)
        for follower in self.followers:
            follower.salvage()
        began = time.monotonic()
        while self._wait():
            patience_s = _TO_SAVE_S if self.watchdog.saving(but=dead_rank) else _TO_REPORT_S
            if time.monotonic() - began > patience_s:
                return
