"""Starts the runs that a verification needs, each in a folder of its own."""

import itertools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

from ..knobs.base import Config
from ..launch.local.failures import JobFailure
from ..launch.local.warm import WarmParent
from ..launch.plan import NEEDS_COLD_START, Plan
from ..launch.supervisor.attempt import run_or_relaunch
from ..launch.target import Target
from ..probes import status
from ..probes.fingerprint.format import Request, read_fingerprints
from .runs import Run, join


class RunFailed(Exception):
    def __init__(self, failure: JobFailure) -> None:
        super().__init__(failure.headline)
        self.failure = failure


@dataclass
class Runner:
    target: Target
    folder: Path
    allow_write: Sequence[Path]
    warm: WarmParent | None
    timeout_s: float | None
    on_progress: Callable[[str, status.Progress], object]
    on_relaunch: Callable[[Target], object]
    launches: int = 0

    def run(self, title: str, config: Config, request: Request) -> Run:
        """Raise `RunFailed` unless every rank has left its fingerprint."""
        plan = Plan(dict(config), str(self._new_folder(title)), fingerprint=request)
        before = self.target
        self.target, outcome = run_or_relaunch(
            self.target,
            plan,
            self.on_relaunch,
            allow_write=self.allow_write,
            timeout_s=self.timeout_s and self.timeout_s + request.epoch_seconds,
            warm=self.warm,
            on_progress=lambda progress: self.on_progress(title, progress),
        )
        self.launches += 1 + (self.target != before)
        if self.warm and status.marked(outcome.folder, NEEDS_COLD_START):
            self.warm = None
            return self.run(title, config, request)
        if outcome.failure:
            raise RunFailed(outcome.failure)
        ranks = read_fingerprints(outcome.folder)
        if not ranks:
            raise RunFailed(JobFailure("error", "the script ended without an optimizer step"))
        if len(ranks) < ranks[0].world_size:
            headline = f"only {len(ranks)} of {ranks[0].world_size} ranks left a record"
            raise RunFailed(JobFailure("error", f"{headline} in {outcome.folder}"))
        return join(ranks)

    def _new_folder(self, title: str) -> Path:
        self.folder.mkdir(parents=True, exist_ok=True)
        name = "-".join(title.replace(",", "").split())
        taken = {path.name.partition("-")[0] for path in self.folder.iterdir()}
        number = next(n for n in itertools.count(1) if f"{n:02}" not in taken)
        return self.folder.absolute() / f"{number:02}-{name}"
