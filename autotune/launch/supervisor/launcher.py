"""Runs one script again and again, and learns from its runs how it has to be started."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...probes import status
from ..plan import Plan, log_path
from ..target import Target
from .job import Outcome, RunningJob


@dataclass
class Launcher:
    # With the ranks that a bare script has turned out to want.
    target: Target
    allow_write: Sequence[Path]
    on_relaunch: Callable[[Target], object]
    launches: int = 0

    def start(self, plan: Plan) -> RunningJob:
        self.launches += 1
        return RunningJob(self.target, plan, self.allow_write)

    def run(
        self,
        plan: Plan,
        on_progress: Callable[[status.Progress], object],
        timeout_s: float | None = None,
    ) -> Outcome:
        with self.start(plan) as job:
            job.watch(timeout_s, on_progress)
            outcome = job.finish()
        return self.run(plan, on_progress, timeout_s) if self.adds_ranks(outcome) else outcome

    def adds_ranks(self, outcome: Outcome) -> bool:
        """Whether this run has shown that the script must be started again, with ranks."""
        if not (self.target.bare and outcome.failure and outcome.failure.wants_ranks):
            return False
        shutil.rmtree(status.folder_of(outcome.folder), ignore_errors=True)
        log_path(outcome.folder, 0).unlink(missing_ok=True)
        self.target = self.target.with_a_rank_per_device()
        self.on_relaunch(self.target)
        return True
