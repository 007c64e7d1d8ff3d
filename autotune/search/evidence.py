"""What the pairs of blocks so far say of a change, and whether that is enough to decide."""

import math
import statistics
from collections.abc import Callable
from dataclasses import dataclass
from itertools import combinations

from ..knobs import KNOBS
from .blocks import Block, Blocks, Pair, pair_of
from .space import choice_of, identity
from .speedups import CLEAR_GAIN, Speedups
from .trial_runner import Config

# Log odds of 20 to 1.
_TO_BE_SURE = 3.0
# After these, no change counts as in doubt.
_MOST_PAIRS = 36
_LOCAL_PARTS = {"forward", "backward", "optimizer"}
# Local work stands in for whole steps if it has at most this share of their noise, and while they
# are within this many standard errors of it.
_QUIETER, _ERRORS_APART = 0.85, 3.0

# What a change from one config to another must gain.
Margin = Callable[[Config, Config], float]
# The values that go, and those that come.
_Change = tuple[set[str], set[str]]


@dataclass(frozen=True)
class _Comparison:
    before: Config
    change: _Change
    pairs: list[Pair]


class Evidence:
    def __init__(self, blocks: Blocks, margin: Margin) -> None:
        self._blocks, self._margin = blocks, margin
        self._comparisons: list[_Comparison] = []

    def add(self, before: Config, after: Config, pairs: list[Pair]) -> None:
        inverse = [Pair(1 / each.step, 1 / each.local) for each in pairs]
        self._comparisons += [
            _Comparison(before, _change(before, after), pairs),
            _Comparison(after, _change(after, before), inverse),
        ]

    def add_round(self, blocks: list[Block]) -> None:
        for first, second in combinations(blocks, 2):
            self.add(first.config, second.config, [pair_of([first], second)])

    def earlier(self, before: Config, after: Config) -> Speedups:
        """From that same change, also to other configs of about the same speed."""
        return self._read(before, after, self._pairs(before, after))

    def whole_steps(self, before: Config, after: Config) -> Speedups:
        """The same pairs, whatever the local work says."""
        return self._blocks.speedups([each.step for each in self._pairs(before, after)])

    def pooled(self, before: Config, after: Config, fresh: list[Pair], gains: bool) -> Speedups:
        """Earlier pairs count only where these leave it open, since changes may interact."""
        own = self._read(before, after, fresh)
        if not own.is_open(gains):
            return own
        return self._read(before, after, [*fresh, *self._pairs(before, after)])

    def repeats_a_gain(self, before: Config, after: Config, pair: Pair) -> bool:
        """Whether this pair shows one by itself, and so have the earlier ones."""
        sides = self._read(before, after, [pair]), self.earlier(before, after)
        return all(each.log_odds >= _TO_BE_SURE for each in sides)

    def doubt(self, before: Config, after: Config) -> float:
        """How far the log odds of a gain are from ruling it out. 0 if it was never timed."""
        known = self.earlier(before, after)
        if not 0 < len(known.ratios) < _MOST_PAIRS:
            return 0.0
        return max(known.log_odds + _TO_BE_SURE, 0.0)

    def _pairs(self, before: Config, after: Config) -> list[Pair]:
        change = _change(before, after)
        return [
            pair
            for each in self._comparisons
            if each.change == change and self._are_alike(each.before, before)
            for pair in each.pairs
        ]

    def _read(self, before: Config, after: Config, pairs: list[Pair]) -> Speedups:
        """Where the noise lies in the collectives, a change to the compute shows without them.

        A faster backward pass may only expose more of the transfer, so whole steps overrule that.
        """
        margin = self._margin(before, after)
        whole = Speedups([each.step for each in pairs], self._blocks.noise(), margin)
        local = Speedups([each.local for each in pairs], self._blocks.noise(local=True), margin)
        quieter = local.noise <= _QUIETER * whole.noise
        agrees = abs(math.log(whole.typical / local.typical)) <= _ERRORS_APART * whole.error
        return local if quieter and agrees and _is_local(before, after) else whole

    def _are_alike(self, first: Config, second: Config) -> bool:
        times = [[block.ms for block in self._blocks.of(each)] for each in (first, second)]
        if not all(times):
            return False  # A resumed search has no blocks of its earlier trials.
        faster_ms, slower_ms = sorted(map(statistics.median, times))
        return slower_ms < CLEAR_GAIN * faster_ms


def _change(before: Config, after: Config) -> _Change:
    old, new = ({*map(identity, choice_of(each).items())} for each in (before, after))
    return old - new, new - old


def _is_local(before: Config, after: Config) -> bool:
    """Whether the two differ only in what each rank computes by itself."""
    changed = (KNOBS[key] for key in before | after if before.get(key) != after.get(key))
    parts = [{*knob.relieves} - {"memory"} for knob in changed]
    return all(each and each <= _LOCAL_PARTS for each in parts)
