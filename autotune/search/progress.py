"""Tells the terminal and the tab how a search stands: its phase, its figures and its time left."""

import time
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..launch.target import Target
from ..probes.status import Progress
from ..reports.page import PAGE
from ..reports.search import HEARTBEAT_S, Baseline, Recommendation, Running, SearchResult
from . import results
from .budget import Budget
from .exploring import Explorer
from .objective import sustained_ms


@dataclass
class Outlook:
    """What a search is going to do."""

    # As the diagnosis has it, and as trials do: with its share of an epoch's restart.
    step_ms: float
    sustained_ms: float
    diagnosis: str
    values: dict[str, list[object]]
    # Keys that apply, but to no part of the step that is worth a trial for now.
    idle: list[str]
    trials: int
    # For the whole search, with the baseline and the verification.
    seconds: float
    # What each launch of the verification adds.
    launch_seconds: float


class Listener(Protocol):
    def progress(self, title: str, progress: Progress) -> None: ...
    def relaunching(self, target: Target) -> None: ...
    def planned(self, outlook: Outlook) -> None: ...
    def updated(self, result: SearchResult, seconds_left: float) -> None: ...


def outlook_of(explorer: Explorer) -> Outlook:
    history, values = explorer.history, explorer.space.values
    relevant = explorer.relevant(launches=True)
    return Outlook(
        explorer.baseline.step_ms,
        sustained_ms(explorer.baseline),
        explorer.baseline.verdict,
        dict(values),
        [] if history.must_change else [name for name in values if name not in relevant],
        explorer.options.trials,
        explorer.budget.spent_s() + _seconds_left(explorer),
        explorer.forecast.verifying_s(),
    )


def _seconds_left(explorer: Explorer) -> float:
    return max(min(explorer.forecast.whole_s(explorer.options.trials), explorer.budget.left_s()), 0)


class Reporter:
    def __init__(self, target: Target, folder: Path, listener: Listener, budget: Budget) -> None:
        self._folder, self._listener, self._budget = folder, listener, budget
        self.relaunching = listener.relaunching
        self._explorer: Explorer | None = None
        self._phase, self._written_at = "", 0.0
        self._ends_s: float | None = None
        self._result = SearchResult(
            verdict="Not finished: the baseline has not been measured.",
            command=target.arguments(),
            world_size=target.local_ranks,
            baseline=Baseline(step_ms=None),
            recommended=Recommendation(config={}, step_ms=None),
            trials=[],
        )

    def follow(self, explorer: Explorer) -> None:
        """Once it has its baseline."""
        outlook = outlook_of(explorer)
        self._explorer, self._budget.estimate_s = explorer, outlook.seconds
        (self._folder / PAGE).unlink(missing_ok=True)
        explorer.on_trial = self._tried
        self._listener.planned(outlook)
        self._tried()

    def progress(self, title: str, progress: Progress) -> None:
        self._listener.progress(title, progress)
        # The rounds of a confirmation are one phase.
        phase = title.partition(",")[0]
        if phase != self._phase or time.time() > self._written_at + HEARTBEAT_S / 2:
            self._phase = phase
            if self._explorer and self._ends_s and self._ends_s < self._budget.spent_s():
                self._expect(min(self._explorer.forecast.closing_s(), self._budget.left_s()))
            self._write()

    def give_up(self) -> None:
        """The search ends without a result, and must not seem to be running."""
        if self._written_at:
            self._result.running, self._result.interrupted = None, True
            results.save_progress(self._folder, self._result)

    def _tried(self) -> None:
        assert self._explorer is not None
        self._result = results.so_far(self._explorer)
        self._expect(_seconds_left(self._explorer))
        self._write()

    def _expect(self, left_s: float) -> None:
        self._ends_s = self._budget.spent_s() + left_s
        self._listener.updated(self._result, left_s)

    def _write(self) -> None:
        result, self._written_at = self._result, time.time()
        result.wall_s, result.estimate_s = self._budget.spent_s(), self._budget.estimate_s
        left_s = self._ends_s and max(self._ends_s - result.wall_s, 0)
        phase = self._phase or "Resuming"
        result.running = Running(phase=phase, seconds_left=left_s, written_at=self._written_at)
        results.save_progress(self._folder, result)
