"""Runs the trials: first the baseline, and then what the proposer asks for, launch by launch."""

import itertools
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager
from pathlib import Path

from ..errors import AutotuneError
from ..reports.search import Trial
from .anchor import BASELINE, find_anchor
from .blocks import Blocks, Unusable
from .budget import Budget, OutOfTime
from .compile_time import CompileTime, compiles
from .consent import Tier
from .forecast import Forecast
from .history import History
from .journal import Entry, Journal
from .judging import blame, judge
from .memory_model import default_limit
from .options import Options
from .pairing import Pairing
from .proof import Prover
from .proposals import Proposer
from .screening import Screening
from .small_gains import with_small_gains
from .space import Dimensions, Space, dimensions_of
from .trial_runner import Config, Measurement, TrialRunner

_TIMEOUT_S, _TIMEOUT_IN_BASELINES = 60.0, 10
# A block that takes this many trials' time may be stopped, to leave enough for verification.
_OVERDUE_TRIALS = 3
# One for a gain that it finds, and one for `compile`, which comes last.
_TRIALS_AFTER_SCREENING = 2
# Where a block is quick, the baseline is timed this many times more.
_QUICK_BLOCK_S, _NOISE_BLOCKS = 1.0, 6


class Explorer:
    def __init__(
        self, runner: TrialRunner, journal: Journal, options: Options, folder: Path, budget: Budget
    ) -> None:
        self.runner, self.options, self.budget = runner, options, budget
        self.history = History(journal.entries(), folder / "trials", options)
        self.limit = options.memory_limit_bytes
        self.on_trial: Callable[[], object] = lambda: None
        self.journal, self._folder = journal, folder
        # The configs that had run before, and have failed in this run.
        self.refuted: list[Config] = []
        self._values: dict[str, list[object]] = {}

    def prepare(self) -> None:
        """Measure the baseline, and work out from it what to try."""
        runner, history, journal = self.runner, self.history, self.journal
        runner.timeout_s, first = self.options.trial_timeout_s, None
        if history.anchor is None:
            first = find_anchor(runner, history, self.options, self._record)
            journal.set("short", first.cut_short)
            journal.set("startup_s", runner.startup_s)
        anchor = history.anchor
        assert anchor is not None
        self.baseline = history.summary(anchor)
        runner.startup_s = journal.get("startup_s", float) or anchor.trial.wall_s
        if runner.timeout_s is None:
            runner.timeout_s = _TIMEOUT_S + _TIMEOUT_IN_BASELINES * anchor.trial.wall_s
        dimensions = journal.get("dimensions", Dimensions)
        if dimensions is None:
            dimensions = dimensions_of(self.baseline, self.options)
            journal.set("dimensions", dimensions)
        self._values = dimensions.values
        self.space = Space(dimensions, self.baseline, self.options, history.consent)
        self.space.declined += [each for entry in history.entries for each in entry.declined]
        self.space.switches = not journal.get("short", bool)
        self.limit = self.limit or default_limit(self.baseline)
        self.blocks = Blocks(runner, self.space, self.baseline, self.options)
        self.pairing = Pairing(self.blocks, history.margin, self._has_time)
        if first:
            self.blocks.add(anchor.trial.config, first)
        self.prover = Prover(runner, self.space, history, self.blocks, self.options)
        self.compile_time = CompileTime(history, self.blocks)
        self._proposer = Proposer(
            self.space,
            history,
            self.limit,
            self.options.seed,
            self.compile_time,
            self._has_time_to_try,
        )
        self._screening = Screening(
            self.space, history, self.blocks, self.pairing.evidence, self._proposer.is_cheap
        )
        self.forecast = Forecast(
            runner, self.space, history, self.blocks, self._proposer, self.budget, self.compile_time
        )

    def explore(self) -> Iterator[Config]:
        """Yields the fixed keys of each launch as it is done with it, while that still runs."""
        best = self.history.best(Tier.LOSSLESS) or self.history.anchor
        assert best is not None
        fixed = self.space.fixed_part(best.trial.config)
        while True:
            try:
                with self._reserving():
                    self._screen(fixed)
                config = self._next(fixed) if len(self.history) < self.options.trials else None
                if not config:
                    break
                wanted = self.space.fixed_part(config)
                if not self._has_time(self.forecast.trial_s(launches=wanted != fixed)):
                    break
                if wanted != fixed:
                    yield fixed
                    fixed = wanted
                with self._reserving():
                    self._try(config)
            except Unusable as error:
                self.rule_out(error)
            except OutOfTime:
                break
            self.excuse_trials()
            self.on_trial()
        yield fixed

    def relevant(self, launches: bool = False) -> list[str]:
        """The dimensions that the diagnosis of some tier's best config makes worth a trial."""
        summaries = list(map(self.history.summary, self.history.bests())) or [self.baseline]
        return [name for each in summaries for name in self._proposer.relevant(each, launches)]

    def spare_s(self) -> float:
        return self.budget.spare_s(self.forecast.whole_s(self.options.trials))

    def has_time_to_compile(self, config: Config, *others: Config) -> bool:
        """To run it, and then to verify it and the others. True of one that compiles nothing."""
        if not compiles(config):
            return True
        closing_s = self.forecast.closing_s(configs=[config, *others])
        return self.budget.allows(self.compile_time.to_run(config) + closing_s)

    def rule_out(self, error: Unusable, entry: Entry | None = None) -> None:
        if not error.config:
            raise AutotuneError(f"the script does not always run: {error}") from None
        entry = entry or self.history.find(error.config)
        assert entry is not None
        blame(entry, error.measured)
        entry.trial.reason = str(error)
        self.refuted.append(error.config)
        self.amend(entry)

    def excuse_trials(self) -> bool:
        """Those that the script's own failure has cut off. Their changes may then come again."""
        entries = filter(None, map(self.history.find, self.blocks.crashes.excuse()))
        cut_off = [entry for entry in entries if entry.trial.step_ms is None]
        for entry in cut_off:
            entry.excused = True
            entry.trial.reason = f"the script's own failure cut it off: {entry.trial.reason}"
            self.amend(entry)
        return bool(cut_off)

    def amend(self, entry: Entry) -> None:
        self.space.declined += entry.declined
        self.journal.amend(entry)

    def measure_noise(self) -> None:
        """Blocks differ by more than the steps of one do, and that sets what a search costs."""
        if not self.blocks.timed:
            return  # It has resumed, and no job is running.
        anchor = self.blocks.timed[0].config
        quick = self.blocks.seconds(self.baseline.step_ms) <= _QUICK_BLOCK_S
        switches = self.space.switches and self.blocks.can_switch()
        if anchor or not (quick and switches and self.options.trials > 1):
            return
        try:
            for _ in range(_NOISE_BLOCKS):
                self.blocks.ms(BASELINE, anchor)
        except Unusable as error:
            self.rule_out(error)
        except OutOfTime:
            pass  # The baseline is still worth writing.

    def _next(self, fixed: Config) -> Config | None:
        bests = self.history.bests()
        if not bests:
            return self._proposer.to_fit()
        left, config = self.options.trials - len(self.history), None
        if self._has_room(fixed):
            explores = self.blocks.are_cheap() and self.spare_s() > 0
            config = self._first_trial(fixed) or self._with_a_gain(fixed)
            config = config or self._proposer.within(fixed, explores)
            config = config or self._with_small_gains(fixed)
        owed = self._proposer.first_trials()
        here = (each for each in owed if self.space.fixed_part(each) == fixed)
        config = config or next(here, None) or next(self._proposer.launches(), None)
        # Each key that the user names has a trial before the last ones go to anything else.
        untried = self._proposer.untried()
        if config and (left > len(untried) or config.keys() & untried):
            return config
        return min(owed, key=lambda each: self.space.fixed_part(each) != fixed, default=config)

    def _leads(self, fixed: Config) -> bool:
        return any(self.space.fixed_part(e.trial.config) == fixed for e in self.history.bests())

    def _has_room(self, fixed: Config) -> bool:
        """Trials are kept back for what needs a launch: half, or all that the user asks for."""
        left = self.options.trials - len(self.history)
        waiting = self._waiting()
        asked = sum(self._proposer.is_asked_for(self.space.fixed_part(each)) for each in waiting)
        kept = max(asked, min(len(waiting), (self.options.trials - 1) // 2))
        return left > kept and self._leads(fixed)

    def _waiting(self) -> list[Config]:
        left = max(self.options.trials - len(self.history), 0)
        return list(itertools.islice(self._proposer.launches(sampled=False), left))

    def _first_trial(self, fixed: Config) -> Config | None:
        """These go before any repeats, which might leave them no time."""
        config = self._proposer.within(fixed, explores=False)
        return None if config is None or self.compile_time.to_run(config) else config

    def _screen(self, fixed: Config) -> None:
        if not self._leads(fixed) or (self._has_room(fixed) and self._first_trial(fixed)):
            return
        # What another launch finds may make a small gain in this one pointless.
        is_last = not self._waiting()
        trials = min(len(self.history) + _TRIALS_AFTER_SCREENING, self.options.trials)
        while self.blocks.are_cheap():
            if self.budget.is_late(self.forecast.whole_s(len(self.history))):
                break
            is_early = self.budget.is_early(self.forecast.whole_s(trials))
            plan = self._screening.next_round(fixed, thorough=is_last and is_early)
            if not (plan and self._has_time(len(plan.pairs) * self.forecast.trial_s())):
                break
            self._screening.run(plan)
        while entry := self._screening.promote(fixed):
            self.amend(entry)

    def _with_a_gain(self, fixed: Config) -> Config | None:
        return next(filter(self._has_time_to_try, self._screening.untried_gains(fixed)), None)

    def _reserving(self) -> AbstractContextManager[None]:
        patience_s = _OVERDUE_TRIALS * self.forecast.trial_s()
        return self.budget.reserving(self._closing_s(relaunch=True), patience_s)

    def _with_small_gains(self, fixed: Config) -> Config | None:
        best = self.history.best(Tier.LOSSLESS, self.space.shares_launch(fixed))
        config = best and with_small_gains(best.trial.config, self.space, self.pairing.evidence)
        is_new = config and not self.history.find(config)
        return config if config and is_new and self.space.fixed_part(config) == fixed else None

    def _try(self, config: Config) -> None:
        history, fixed, began = self.history, self.space.fixed_part(config), self.budget.spent_s()
        title, tier = f"Trial {len(history)}", history.consent.tier(config)
        rival = history.best(tier, self.space.shares_launch(fixed))
        if rival:
            measured, step_ms = self.pairing.beside(title, config, rival.trial, self.spare_s())
        else:
            rival = history.best(tier)
            measured, step_ms = self.pairing.apart(title, config, rival.trial if rival else None)
        trial = Trial(number=len(history), config=config, state="complete", step_ms=step_ms)
        trial.wall_s = self.budget.spent_s() - began
        to_beat_ms = rival.trial.step_ms if rival else None
        entry = judge(trial, measured, self.baseline, self.limit, to_beat_ms)
        self._record(entry, measured)
        self.space.declined += entry.declined

    def _has_time_to_try(self, config: Config) -> bool:
        """A slow trial must not cost another tier its verification."""
        tier, bests = self.history.consent.tier, (e.trial.config for e in self.history.bests())
        others = (each for each in bests if each and tier(each) is not tier(config))
        return self.has_time_to_compile(config, *others)

    def _has_time(self, seconds: float = 0.0) -> bool:
        return self.budget.allows(seconds + self._closing_s())

    def _closing_s(self, relaunch: bool = False) -> float:
        """What it takes to confirm and verify the best so far, once there is one."""
        if not any(best.trial.config for best in self.history.bests()):
            return 0.0
        closing_s = self.forecast.closing_s(self.forecast.rounds_to_keep())
        return closing_s + relaunch * (self.runner.startup_s or 0)

    def _record(self, entry: Entry, measured: Measurement) -> None:
        self.history.add(entry, measured.summary)
        self.journal.add(entry, self._values)
        self.journal.set("ranks", self.runner.target.nproc_per_node)
