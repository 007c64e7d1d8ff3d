"""Measures the finalists again. A search's best score flatters: it is the luckiest of many."""

import contextlib
import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass, field
from pathlib import Path

from ..reports.units import format_config, format_ms
from .close_calls import CloseCalls
from .history import History
from .intervals import Ratio, speedup
from .journal import Entry
from .memory_model import least_bytes
from .objective import trial_window
from .options import Options
from .space import Space, choice_of, identity, is_lossy
from .trial_runner import Config, Measurement, TrialRunner

# The whole interval must lie above this. It also makes up for looking after every round.
SURE_GAIN = 1.02
# What a key must be worth to stay. One that rounds the arithmetic must be worth more.
MIN_GAIN, MIN_LOSSY_GAIN = 1.03, 1.05
_CLEAR_GAIN = 1.25
_FEWEST_PAIRS, _MOST_PAIRS = 2, 6
_ROUNDS = range(3, 17)
# More than these are run only for a gain that they are likely to prove.
_USUAL_ROUNDS = 8
_ROUNDS_FOR_A_SMALL_GAIN = 5
_COLD_WITHIN, _COLD_ATTEMPTS = 1.25, 2


class Unusable(Exception):
    """A finalist failed when it was run again."""

    def __init__(self, config: Config, measured: Measurement) -> None:
        assert measured.failure is not None
        super().__init__(f"when it was run again, {measured.failure.headline}")
        self.config = config


@dataclass
class Finalist:
    config: Config
    peak_bytes: int | None
    # By dimension. One that is missing is needed to fit in memory, or is the only one.
    worth: dict[str, float] = field(default_factory=dict)
    # Dimensions that were kept before their worth was known.
    unweighed: list[str] = field(default_factory=list)
    step_ms: float | None = None
    ratio: Ratio | None = None


class Confirmer:
    def __init__(
        self,
        runner: TrialRunner,
        space: Space,
        history: History,
        options: Options,
        folder: Path,
        limit: int | None,
        has_time: Callable[[], bool] = lambda: True,
    ) -> None:
        assert history.anchor is not None
        self._runner, self._space, self._history = runner, space, history
        self._options, self._folder, self._limit = options, folder, limit
        self._anchor = history.anchor
        self._baseline = history.summary(history.anchor)
        self._runs: dict[str, list[Measurement]] = {}
        # Changes whose place in one finalist was so plain that another need not try without them.
        self._plainly_earned: set[str] = set()
        self.baseline_ms: float | None = None
        self.notes: list[str] = []
        self._close_calls = CloseCalls(history, has_time)

    def rank(self) -> None:
        """Run the leading trials again, if noise may have put them in their order."""

        def measure(entry: Entry) -> float | None:
            try:
                return self._ms("Running close calls again", entry.trial.config)
            except Unusable as error:
                if entry is not self._anchor:
                    entry.trial.state, entry.trial.reason = "failed", str(error)
                return None

        self._close_calls.race(measure)

    def trim(self, config: Config, rival: Config | None = None) -> Finalist:
        """Take each change out in turn, those of a high tier first, and keep those that are missed.

        `rival` is another finalist. If it only lacks one change, the rounds will weigh that one.
        """
        finalist = Finalist(config, self._peak(config))
        choice = choice_of(config)
        for name in sorted(choice, key=lambda each: -self._space.tier(each, choice[each])):
            without = self._without(finalist.config, name)
            # The rounds against the baseline will say what the last change is worth.
            if not without or without == finalist.config:
                continue
            if without == rival or identity([name, choice[name]]) in self._plainly_earned:
                finalist.unweighed.append(name)
                continue
            worth = self._worth(finalist.config, without)
            if worth is None:
                continue
            if worth >= _CLEAR_GAIN:
                # The figure itself may rest on one lucky trial, so it waits for the fresh runs.
                self._plainly_earned.add(identity([name, choice[name]]))
                finalist.unweighed.append(name)
            elif worth >= margin_over(without, finalist.config):
                finalist.worth[name] = worth
            else:
                finalist.config, finalist.peak_bytes = without, self._peak(without)
        return finalist

    def weigh(self, winner: Finalist, finalists: list[Finalist]) -> None:
        """Fill in what `trim` did not have to measure in order to keep a change."""
        for name in winner.unweighed:
            without = self._without(winner.config, name)
            if not without or without == winner.config:
                continue
            rival = next((each for each in finalists if each.config == without), None)
            if rival and rival.step_ms and winner.step_ms:
                winner.worth[name] = rival.step_ms / winner.step_ms
            else:
                with contextlib.suppress(Unusable):
                    if worth := self._worth(winner.config, without):
                        winner.worth[name] = worth

    def _without(self, config: Config, name: str) -> Config | None:
        return self._space.config({k: v for k, v in choice_of(config).items() if k != name})

    def confirm(self, finalists: list[Finalist]) -> None:
        """Fill in their step times and speed-ups, from new runs in turn with the baseline."""
        self._rounds(finalists, cold=False)
        leader = min(finalists, key=lambda finalist: finalist.step_ms or 0)
        if not self._runner.warm or (self._anchor.trial.state == "complete" and not wins(leader)):
            return
        assert leader.step_ms is not None
        # One slow run may be a hiccup, and all the rounds cost many.
        for _ in range(_COLD_ATTEMPTS):
            cold_ms = self._ms("Starting the winner cold", leader.config, cold=True)
            if cold_ms <= _COLD_WITHIN * leader.step_ms:
                return
        self.notes.append(
            f"From a cold start {format_config(leader.config)} took {format_ms(cold_ms)}, and "
            f"forked {format_ms(leader.step_ms)}, so the speed-up is from cold starts alone."
        )
        self._rounds(finalists, cold=True)

    def _rounds(self, finalists: list[Finalist], cold: bool) -> None:
        own = self._anchor.trial.config
        # A baseline that cannot run is no opponent, and neither is its stand-in.
        configs = [*([] if own else [own]), *(finalist.config for finalist in finalists)]
        times: list[list[float]] = [[] for _ in configs]
        for number in range(1, _ROUNDS.stop):
            # Forth and back, so that nobody always runs first.
            for index in range(len(configs))[:: 1 if number % 2 else -1]:
                times[index].append(self._ms(f"Confirming, round {number}", configs[index], cold))
            for finalist, measured in zip(finalists, times[-len(finalists) :], strict=True):
                finalist.step_ms = statistics.geometric_mean(measured)
                if number in _ROUNDS and not own:
                    finalist.ratio = speedup(times[0], measured)
            if own or (number in _ROUNDS and all(self._is_settled(f, number) for f in finalists)):
                break
        self.baseline_ms = None if own else statistics.geometric_mean(times[0])

    def _is_settled(self, finalist: Finalist, rounds: int) -> bool:
        """To stop as soon as the interval looks narrow would make it too narrow."""
        ratio = finalist.ratio
        assert ratio is not None
        if self._anchor.trial.state != "complete":
            return True
        plain = ratio.estimate > _CLEAR_GAIN and ratio.low**2 > ratio.estimate
        sure = ratio.low > SURE_GAIN and (plain or rounds >= _ROUNDS_FOR_A_SMALL_GAIN)
        if sure or ratio.estimate < SURE_GAIN:
            return True
        # Where the interval would begin after the last round, if the runs went on like these.
        narrowing = math.sqrt(rounds / _ROUNDS[-1])
        promising = ratio.estimate * (ratio.low / ratio.estimate) ** narrowing > SURE_GAIN
        return rounds >= _USUAL_ROUNDS and not (promising and self._close_calls.has_time())

    def _worth(self, config: Config, without: Config) -> float | None:
        """None if it cannot do without."""
        known = self._history.find(without)
        if known and known.trial.state not in ("complete", "pruned"):
            return None
        if self._limit and least_bytes(self._baseline, without) > self._limit:
            return None
        title = "Weighing each change"
        known_ms = self._known_ms(config)
        try:
            if identity(without) not in self._runs and not (known and known.trial.peak_bytes):
                # A run that is clearly worse ends early and untraced, so its peak stays unknown.
                to_beat_ms = known_ms if self._anchor.trial.state == "complete" else None
                self._ms(title, without, traced=True, to_beat_ms=to_beat_ms)
        except Unusable:
            return None
        if self._limit and (self._peak(without) or 0) > self._limit:
            return None
        if (rough := self._known_ms(without) / known_ms) >= _CLEAR_GAIN:
            return rough
        ratios: list[float] = []
        for done in range(_MOST_PAIRS):
            margin = margin_over(without, config)
            if done >= _FEWEST_PAIRS and not self._close_calls.is_open(ratios, margin):
                break
            with_ms = self._ms(title, config)
            try:
                ratios.append(self._ms(title, without) / with_ms)
            except Unusable:
                return None
        return statistics.geometric_mean(ratios)

    def _known_ms(self, config: Config) -> float:
        entry = self._history.find(config)
        runs = [run.step_ms for run in self._runs.get(identity(config), [])]
        return statistics.median(filter(None, [*runs, entry.trial.step_ms if entry else None]))

    def _peak(self, config: Config) -> int | None:
        entry = self._history.find(config)
        peaks = [run.peak_bytes for run in self._runs.get(identity(config), [])]
        return max(filter(None, [*peaks, entry.trial.peak_bytes if entry else None]), default=None)

    def _ms(
        self,
        title: str,
        config: Config,
        cold: bool = False,
        traced: bool = False,
        to_beat_ms: float | None = None,
    ) -> float:
        entry = self._history.find(config)
        if not (entry and entry.trial.state == "complete"):
            entry = self._history.best(self._history.consent.tier(config)) or self._anchor
        like = self._history.summary(entry)
        window = trial_window(self._options, self._baseline, like, to_beat_ms, traced, config)
        # What a change is worth is quoted, and one step is too few for that.
        window.abandon_ms = None
        measured = self._runner.measure(title, config, window, self._folder, cold=cold)
        if measured.failure and not config:
            # A finalist that fails is dropped. One mishap of the baseline must not end it all.
            measured = self._runner.measure(title, config, window, self._folder, cold=cold)
        if measured.step_ms is None:
            raise Unusable(config, measured)
        self._runs.setdefault(identity(config), []).append(measured)
        return measured.step_ms


def wins(finalist: Finalist) -> bool:
    return finalist.ratio is not None and finalist.ratio.low > SURE_GAIN


def margin_over(config: Config, other: Config) -> float:
    """How much faster `other` must be, to be taken instead."""
    own = choice_of(config)
    loses = any(is_lossy(k, v) and own.get(k) != v for k, v in choice_of(other).items())
    return MIN_LOSSY_GAIN if loses else MIN_GAIN
