"""Runs one script again and again, and learns from its runs how it has to be started."""

import shutil
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ...probes import status
from ..local.warm import WarmParent
from ..plan import NEEDS_COLD_START, Plan, log_path
from ..target import Target
from .job import Outcome, run_job


@dataclass
class Launcher:
    # With the ranks that a bare script has turned out to want.
    target: Target
    allow_write: Sequence[Path]
    on_relaunch: Callable[[Target], object]
    # Dropped if the script's first run shows that its ranks cannot be forked.
    warm: WarmParent | None = None
    launches: int = 0
    _has_forked: bool = False

    def run(
        self,
        plan: Plan,
        on_progress: Callable[[status.Progress], object],
        timeout_s: float | None = None,
        cold: bool = False,
    ) -> Outcome:
        """With a warm parent, the plan's folder must be this run's alone."""
        warm = None if cold else self.warm
        self.launches += 1
        outcome = run_job(
            self.target,
            plan,
            allow_write=self.allow_write,
            timeout_s=timeout_s,
            warm=warm,
            on_progress=on_progress,
        )
        if self.target.bare and outcome.failure and outcome.failure.wants_ranks:
            shutil.rmtree(status.folder_of(outcome.folder), ignore_errors=True)
            log_path(outcome.folder, 0).unlink(missing_ok=True)
            self.target = self.target.with_a_rank_per_device()
            self.on_relaunch(self.target)
        elif warm and status.marked(outcome.folder, NEEDS_COLD_START):
            shutil.rmtree(outcome.folder)
            self.warm, cold = warm if self._has_forked else None, True
        else:
            self._has_forked |= bool(warm)
            return outcome
        return self.run(plan, on_progress, timeout_s, cold)
