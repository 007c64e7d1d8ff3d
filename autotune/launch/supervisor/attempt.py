"""Runs a job, and once more with ranks if the script turns out to need them."""

import shutil
from collections.abc import Callable
from typing import Any

from ...probes import status
from ..plan import Plan, log_path
from ..target import Target
from .job import Outcome, run_job


def run_or_relaunch(
    target: Target, plan: Plan, on_relaunch: Callable[[Target], object], **options: Any
) -> tuple[Target, Outcome]:
    """Return the target as it ran in the end. `options` are those of `run_job`."""
    outcome = run_job(target, plan, **options)
    if not (target.bare and outcome.failure and outcome.failure.wants_ranks):
        return target, outcome
    shutil.rmtree(status.folder_of(outcome.folder), ignore_errors=True)
    log_path(outcome.folder, 0).unlink(missing_ok=True)
    target = target.with_a_rank_per_device()
    on_relaunch(target)
    return target, run_job(target, plan, **options)
