"""Runs the trials: first the baseline, and then what the proposer asks for."""

import math
import time
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Protocol

from ..errors import AutotuneError
from ..knobs import KNOBS
from ..launch.target import Target
from ..probes.schedule import Window
from ..probes.status import Progress
from ..reports.search import SearchResult
from ..reports.units import format_count
from .confirming import margin_over
from .consent import Tier
from .history import History
from .journal import Entry, Journal
from .judging import judge
from .memory_model import default_limit
from .objective import baseline_window, trial_window
from .options import Options
from .proof import Prover
from .proposals import Proposer
from .space import Dimensions, Space, choice_of, dimensions_of, is_lossy
from .trial_runner import Config, Measurement, TrialRunner

# For a baseline that runs out of memory, the least changed first.
_SPLIT: Config = {"accumulation_args": []}
_EVERY_EXACT: Config = {
    "sharding": "zero3",
    "accumulation_steps": 16,
    **_SPLIT,
    "activation_checkpointing": True,
}
_LADDER: tuple[Config, ...] = (
    {"sharding": "zero1"},
    {"accumulation_steps": 4, **_SPLIT},
    {"sharding": "zero3"},
    {"activation_checkpointing": True},
    {"accumulation_steps": 16, **_SPLIT},
    {"sharding": "zero3", "accumulation_steps": 4, **_SPLIT},
    {"sharding": "zero3", "accumulation_steps": 16, **_SPLIT},
    _EVERY_EXACT,
    {"precision": "bf16"},
    {**_EVERY_EXACT, "precision": "bf16"},
)
_TIMEOUT_S, _TIMEOUT_IN_BASELINES = 60.0, 10
# To verify and confirm takes about this many runs of the baseline, and of the best.
_CLOSING_BASELINES, _CLOSING_BESTS = 1.5, 6


@dataclass
class Outlook:
    """What a search is going to do."""

    step_ms: float
    diagnosis: str
    values: dict[str, list[object]]
    # Keys that apply, but to no part of the step that is worth a trial for now.
    idle: list[str]
    trials: int
    seconds: float


class Listener(Protocol):
    def progress(self, title: str, progress: Progress) -> None: ...
    def relaunching(self, target: Target) -> None: ...
    def planned(self, outlook: Outlook) -> None: ...
    def updated(self, result: SearchResult, seconds_left: float) -> None: ...


class Explorer:
    def __init__(
        self,
        runner: TrialRunner,
        journal: Journal,
        options: Options,
        folder: Path,
        listener: Listener,
    ) -> None:
        self.runner, self.options = runner, options
        self.history = History(journal.entries(), folder / "trials", options)
        self.limit = options.memory_limit_bytes
        self.timed_out = False
        self._journal, self._folder, self._listener = journal, folder, listener
        self._began = time.monotonic()
        self._started = False
        self._values: dict[str, list[object]] = {}

    def prepare(self) -> Outlook:
        """Measure the baseline, and work out from it what to try."""
        self.runner.timeout_s = self.options.trial_timeout_s
        if self.history.anchor is None:
            self._find_anchor()
        anchor = self.history.anchor
        assert anchor is not None
        self.baseline = self.history.summary(anchor)
        if self.runner.timeout_s is None:
            self.runner.timeout_s = _TIMEOUT_S + _TIMEOUT_IN_BASELINES * anchor.trial.wall_s
        if not self._started and not self._journal.get("warm", bool):
            self.runner.go_cold()
        dimensions = self._journal.get("dimensions", Dimensions)
        if dimensions is None:
            dimensions = dimensions_of(self.baseline, self.options)
            self._journal.set("dimensions", dimensions)
        self._values = dimensions.values
        self.space = Space(dimensions, self.baseline, self.options, self.history.consent)
        self.space.declined += [each for entry in self.history.entries for each in entry.declined]
        self.limit = self.limit or default_limit(self.baseline)
        self.prover = Prover(
            self.runner, self.space, self.history, self._folder / "verify", self._listener.progress
        )
        self._proposer = Proposer(self.space, self.history, self.limit, self.options.seed)
        relevant = self._proposer.relevant(self.baseline)
        idle = [name for name in self._values if name not in relevant]
        return Outlook(
            anchor.trial.step_ms or 0,
            self.baseline.verdict,
            dict(self._values),
            idle if anchor.trial.state == "complete" else [],
            self.options.trials,
            self.seconds_left(),
        )

    def explore(self) -> Iterator[Entry]:
        while len(self.history) < self.options.trials and (config := self._proposer.next()):
            remaining_s = self._remaining_s(self._closing_s())
            entry = self._try(config, remaining_s) if remaining_s != 0 else None
            if entry is None:
                self.timed_out = True
                return
            yield entry

    def relevant(self) -> list[str]:
        """The dimensions that the diagnosis of some tier's best config makes worth a trial."""
        bests = filter(None, map(self.history.best, Tier))
        summaries = [self.history.summary(best) for best in bests] or [self.baseline]
        return [name for summary in summaries for name in self._proposer.relevant(summary)]

    def seconds_left(self) -> float:
        """At most: a search ends early when nothing worthwhile is left."""
        walls = [trial.wall_s for trial in self.history]
        each_s = sum(walls[1:]) / len(walls[1:]) if walls[1:] else walls[0] / 2
        exploring_s = max(self.options.trials - len(walls), 0) * each_s
        remaining_s = self._remaining_s(self._closing_s())
        if remaining_s is not None:
            exploring_s = min(exploring_s, remaining_s)
        return exploring_s + self._closing_s()

    def has_time(self) -> bool:
        """Whether `--timeout` leaves any, beside what it takes to confirm the best."""
        return self._remaining_s(self._closing_s()) != 0

    def _closing_s(self) -> float:
        anchor = self.history.anchor
        assert anchor is not None
        best = self.history.best() or anchor
        best_s = best.trial.wall_s / (2 if best is anchor else 1)
        return _CLOSING_BASELINES * anchor.trial.wall_s + _CLOSING_BESTS * best_s

    def _remaining_s(self, reserved_s: float = 0.0) -> float | None:
        budget_s = self.options.timeout_s
        if budget_s is None:
            return None
        return max(budget_s - min(reserved_s, budget_s / 2) - (time.monotonic() - self._began), 0)

    def _find_anchor(self) -> None:
        window = baseline_window(self.options)
        # Lazily, since each trial may decline a value of the later ones.
        for config in map(self._allowed_part, ({}, *_LADDER)):
            if self.history.find(config):
                continue
            if config and (len(self.history) >= self.options.trials or self._remaining_s() == 0):
                raise AutotuneError(
                    f"{self._nothing_runs()} To try more, raise --trials or --timeout."
                )
            title = f"Trial {len(self.history)}" if config else "Measuring the baseline"
            run = self.runner.measure if self._started else self.runner.first
            measured = run(title, config, window, self.history.folder, self._remaining_s())
            self._started = True
            if not config and measured.failure and measured.failure.kind != "out_of_memory":
                problem = "the script does not run as it is"
                if measured.failure.kind == "timeout":
                    problem = (
                        "the baseline needs a longer --timeout or --trial-timeout, or it hangs"
                    )
                raise AutotuneError(
                    f"{problem}: {measured.failure.as_error()}\n\n"
                    f"Its output is in {measured.folder / 'logs'}."
                )
            self._journal.set("warm", self.runner.warm is not None)
            self._journal.set("ranks", self.runner.target.nproc_per_node)
            self._record(self._judge(config, window, measured), measured)
            if self.history.anchor:
                return
        raise AutotuneError(self._nothing_runs())

    def _nothing_runs(self) -> str:
        own, *others = self.history
        tried = f", and nothing ran in {format_count(len(others), 'trial')} to make it fit"
        return (
            f"the script runs out of memory ({own.reason}){tried if others else ''}. "
            f"The output is in {self.history.folder}."
        )

    def _allowed_part(self, config: Config) -> Config:
        declined = [(d.key, d.value) for entry in self.history.entries for d in entry.declined]
        kept = {
            key: value
            for key, value in choice_of(config).items()
            if key in (self.options.knobs or KNOBS)
            and (key, value) not in declined
            and not (self.options.exact and is_lossy(key, value))
        }
        return {**kept, **_SPLIT} if "accumulation_steps" in kept else kept

    def _try(self, config: Config, limit_s: float | None) -> Entry | None:
        """None if the search's own time ran out during the trial."""
        best = self.history.best(self.history.consent.tier(config))
        best_ms = best.trial.step_ms if best else None
        like = self.history.summary(best) if best else self.baseline
        window = trial_window(
            self.options, self.baseline, like, best_ms, traced=True, config=config
        )
        title = f"Trial {len(self.history)}"
        measured = self.runner.measure(title, config, window, self.history.folder, limit_s)
        if limit_s and measured.failure and measured.wall_s >= limit_s:
            return None
        entry = self._judge(config, window, measured)
        trial = entry.trial
        # Only what is clearly faster than the best is verified, and then built upon.
        margin = margin_over(best.trial.config if best else {}, config)
        if trial.state == "complete" and margin * (trial.step_ms or 0) < (best_ms or math.inf):
            self.verify(entry)
        self._record(entry, measured)
        self.space.declined += entry.declined
        return entry

    def verify(self, entry: Entry) -> bool:
        """Reject the trial unless it trains the same model."""
        result = self.prover.check(entry.trial.config)
        if result.passed:
            entry.verification = result
        else:
            entry.trial.state, entry.trial.reason = "rejected", result.verdict
            entry.declined = self.prover.blame(entry.trial.config)
        return result.passed

    def _judge(self, config: Config, window: Window, measured: Measurement) -> Entry:
        anchor = self.history.anchor
        baseline = self.history.summary(anchor) if anchor else None
        return judge(len(self.history), config, window, measured, baseline, self.limit)

    def _record(self, entry: Entry, measured: Measurement) -> None:
        self.history.add(entry, measured.summary)
        self._journal.add(entry, self._values)
