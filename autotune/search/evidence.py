"""What the pairs of blocks so far say of a change, and whether that is enough to decide."""

import statistics
from collections.abc import Callable
from dataclasses import dataclass, replace
from itertools import combinations

from .blocks import Blocks
from .space import choice_of, identity
from .speedups import CLEAR_GAIN, TO_BE_SURE, Speedups
from .trial_runner import Config

# What a change from one config to another must gain.
Margin = Callable[[Config, Config], float]
# The values that go, and those that come.
_Change = tuple[set[str], set[str]]


@dataclass(frozen=True)
class _Comparison:
    before: Config
    after: Config
    change: _Change
    speedups: list[float]


class Evidence:
    def __init__(self, blocks: Blocks, margin: Margin) -> None:
        self._blocks, self._margin = blocks, margin
        self._comparisons: list[_Comparison] = []

    def add(self, before: Config, after: Config, speedups: list[float]) -> None:
        inverse = [1 / each for each in speedups]
        self._comparisons += [
            _Comparison(before, after, _change(before, after), speedups),
            _Comparison(after, before, _change(after, before), inverse),
        ]

    def add_round(self, configs: list[Config], times_ms: list[float]) -> None:
        for first, second in combinations(range(len(configs)), 2):
            self.add(configs[first], configs[second], [times_ms[first] / times_ms[second]])

    def earlier(self, before: Config, after: Config) -> Speedups:
        """From that same change, also to other configs of about the same speed."""
        change = _change(before, after)
        ratios = [
            speedup
            for each in self._comparisons
            if each.change == change and self._are_alike(each, before, after)
            for speedup in each.speedups
        ]
        return Speedups(ratios, self._blocks.noise(), self._margin(before, after))

    def pooled(self, before: Config, after: Config, fresh: list[float], gains: bool) -> Speedups:
        """Earlier pairs count only where these leave it open, since changes may interact."""
        known = self.earlier(before, after)
        own = replace(known, ratios=fresh)
        return replace(known, ratios=[*fresh, *known.ratios]) if own.is_open(gains) else own

    def repeats_a_gain(self, before: Config, after: Config, speedup: float) -> bool:
        """Whether this pair shows one by itself, and so have the earlier ones."""
        known = self.earlier(before, after)
        return min(known.log_odds, replace(known, ratios=[speedup]).log_odds) >= TO_BE_SURE

    def nearest(self, before: Config, after: Config) -> Speedups:
        """From these very configs, if their pairs settle it."""
        same = (each for each in self._comparisons if (each.before, each.after) == (before, after))
        known = self.earlier(before, after)
        own = replace(known, ratios=[speedup for each in same for speedup in each.speedups])
        return known if own.is_open(gains=False) else own

    def _are_alike(self, comparison: _Comparison, before: Config, after: Config) -> bool:
        # A change that was timed in mixes may have no blocks on one side.
        sides = (comparison.before, comparison.after), (before, after)
        blocks = (self._blocks.of(first) or self._blocks.of(second) for first, second in sides)
        times = [[block.ms for block in each] for each in blocks]
        if not all(times):
            return False  # A resumed search has no blocks of its earlier trials.
        faster_ms, slower_ms = sorted(map(statistics.median, times))
        return slower_ms < CLEAR_GAIN * faster_ms


def _change(before: Config, after: Config) -> _Change:
    old, new = ({*map(identity, choice_of(each).items())} for each in (before, after))
    return old - new, new - old
