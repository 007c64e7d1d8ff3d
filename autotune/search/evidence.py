"""What the pairs of blocks so far say of a change, and whether that is enough to decide."""

import statistics
from dataclasses import dataclass
from itertools import combinations

from .blocks import CLEAR_GAIN, Blocks
from .space import choice_of, identity
from .trial_runner import Config

# Log odds of 20 to 1.
_TO_BE_SURE = 3.0
# After these, no change counts as in doubt.
_MOST_PAIRS = 36

# The values that go, and those that come.
_Change = tuple[set[str], set[str]]


@dataclass(frozen=True)
class _Comparison:
    before: Config
    change: _Change
    speedups: list[float]


class Evidence:
    def __init__(self, blocks: Blocks) -> None:
        self._blocks = blocks
        self._comparisons: list[_Comparison] = []

    def add(self, before: Config, after: Config, speedups: list[float]) -> None:
        inverse = [1 / each for each in speedups]
        self._comparisons += [
            _Comparison(before, _change(before, after), speedups),
            _Comparison(after, _change(after, before), inverse),
        ]

    def add_round(self, configs: list[Config], times_ms: list[float]) -> None:
        for first, second in combinations(range(len(configs)), 2):
            self.add(configs[first], configs[second], [times_ms[first] / times_ms[second]])

    def earlier(self, before: Config, after: Config) -> list[float]:
        """The speed-ups from that same change, also to other configs of about the same speed."""
        change = _change(before, after)
        return [
            speedup
            for each in self._comparisons
            if each.change == change and self._are_alike(each.before, before)
            for speedup in each.speedups
        ]

    def speedup(self, before: Config, after: Config) -> float:
        """From all those pairs. 1 if there are none."""
        return self._blocks.typical(self.earlier(before, after) or [1.0])

    def pooled(self, before: Config, after: Config, fresh: list[float], gains: bool) -> list[float]:
        """Earlier pairs count only where these leave it open, since changes may interact."""
        is_open = self._blocks.is_open(fresh, gains)
        return [*fresh, *self.earlier(before, after)] if is_open else fresh

    def repeats_a_gain(self, before: Config, after: Config, speedup: float) -> bool:
        """Whether this pair shows one by itself, and so have the earlier ones."""
        sides = [speedup], self.earlier(before, after)
        return all(each and self._blocks.log_odds(each) >= _TO_BE_SURE for each in sides)

    def doubt(self, before: Config, after: Config) -> float:
        """How far the log odds of a gain are from ruling it out. 0 if it was never timed."""
        speedups = self.earlier(before, after)
        if not 0 < len(speedups) < _MOST_PAIRS:
            return 0.0
        return max(self._blocks.log_odds(speedups) + _TO_BE_SURE, 0.0)

    def _are_alike(self, first: Config, second: Config) -> bool:
        times = [[block.ms for block in self._blocks.of(each)] for each in (first, second)]
        if not all(times):
            return False  # A resumed search has no blocks of its earlier trials.
        faster_ms, slower_ms = sorted(map(statistics.median, times))
        return slower_ms < CLEAR_GAIN * faster_ms


def _change(before: Config, after: Config) -> _Change:
    old, new = ({*map(identity, choice_of(each).items())} for each in (before, after))
    return old - new, new - old
