"""On a noisy machine one run cannot rank two configs, so close calls are run again."""

import math
import statistics
from collections.abc import Callable, Sequence

from ..analysis.noise import stretches
from .consent import Tier
from .history import History
from .journal import Entry
from .objective import step_series

# Below this, runs differ by less than a change must be worth.
_NOISY = 0.03
_STRETCHES, _FEWEST_STEPS = 4, 16
# How many trials may take part in each round of the race.
_FIELDS = (5, 4, 3, 2)
# In standard errors.
_WITHIN_REACH = 2.0


class CloseCalls:
    def __init__(self, history: History, has_time: Callable[[], bool]) -> None:
        self._history, self.has_time = history, has_time
        series = (step_series(history.summary(entry)) for entry in history.ranked())
        drifts = [_drift(each) for each in series if len(each) >= _FEWEST_STEPS]
        # How far two runs of one config differ, judged by how far the pace drifts within a run.
        self._noise = statistics.median(drifts) if drifts else 0.0

    def race(self, measure: Callable[[Entry], float | None]) -> None:
        """Score each trial that may be the fastest by the mean of several runs."""
        runs = {entry.run: [entry.trial.step_ms or 0] for entry in self._history.ranked()}
        for number, size in enumerate(_FIELDS):
            # Each tier has a winner, however far that of a higher one leads.
            field: list[Entry] = []
            for tier in reversed(Tier):
                field += [each for each in self._field(runs, tier) if each not in field]
            for entry in field[:size][:: -1 if number % 2 else 1]:
                if self.has_time() and (step_ms := measure(entry)):
                    runs[entry.run].append(step_ms)
                    _rescore(entry, statistics.geometric_mean(runs[entry.run]))

    def is_open(self, ratios: Sequence[float], margin: float) -> bool:
        """Whether these pairs' mean could as well lie on the other side of the margin."""
        error = self._noise * math.sqrt(2 / len(ratios))
        distance = abs(math.log(statistics.geometric_mean(ratios) / margin))
        return self._noise > _NOISY and distance < error and self.has_time()

    def _field(self, runs: dict[str, list[float]], tier: Tier) -> list[Entry]:
        ranked = self._history.ranked(tier)
        if self._noise <= _NOISY or not ranked:
            return []

        def is_within_reach(entry: Entry) -> bool:
            own, leading = runs[entry.run], runs[ranked[0].run]
            error = self._noise * math.sqrt(1 / len(own) + 1 / len(leading))
            behind = statistics.geometric_mean(own) / statistics.geometric_mean(leading)
            return math.log(behind) < _WITHIN_REACH * error

        field = list(filter(is_within_reach, ranked))
        return field if len(field) > 1 else []


def _drift(series: Sequence[float]) -> float:
    """From medians, since a stall that recurs is the script's and not the machine's."""
    paces = [statistics.median(each) for each in stretches(series, _STRETCHES)]
    return statistics.stdev(paces) / statistics.fmean(paces)


def _rescore(entry: Entry, step_ms: float) -> None:
    trial = entry.trial
    if trial.samples_per_s and trial.step_ms:
        trial.samples_per_s *= trial.step_ms / step_ms
    trial.step_ms = step_ms
