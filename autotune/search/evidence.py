"""What the pairs of blocks so far say of a change, and whether that is enough to decide."""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from itertools import combinations, pairwise

from ..knobs import KNOBS
from ..knobs.base import COMPUTE
from .blocks import Block, Blocks, speedup_in
from .space import choice_of, identity
from .speedups import CLEAR_GAIN, TO_BE_SURE, Speedups
from .trial_runner import Config

# What a change from one config to another must gain.
Margin = Callable[[Config, Config], float]
# The values that go, and those that come.
_Change = tuple[set[str], set[str]]

_OWN_WORK = {*COMPUTE, "optimizer"}
_ERRORS_TO_DISAGREE = 2.0
# The parts' standard error over that of whole steps, from which on they tell no more.
_CLEARER = 0.7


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
        return self._by_parts(before, after, self.of_whole_steps(before, after))

    def of_whole_steps(self, before: Config, after: Config) -> Speedups:
        change = _change(before, after)
        ratios = [
            speedup
            for each in self._comparisons
            if each.change == change and self._are_alike(each.before, each.after, before, after)
            for speedup in each.speedups
        ]
        return Speedups(ratios, self._blocks.noise(), self._margin(before, after))

    def pooled(self, before: Config, after: Config, fresh: list[float], gains: bool) -> Speedups:
        """Earlier pairs count only where these leave it open, since changes may interact."""
        known = self.of_whole_steps(before, after)
        own = replace(known, ratios=fresh)
        whole = replace(known, ratios=[*fresh, *known.ratios]) if own.is_open(gains) else own
        return self._by_parts(before, after, whole)

    def repeats_a_gain(self, before: Config, after: Config, speedup: float) -> bool:
        """Whether this pair shows one by itself, and so have the earlier ones."""
        known = self.of_whole_steps(before, after)
        return min(known.log_odds, replace(known, ratios=[speedup]).log_odds) >= TO_BE_SURE

    def own(self, before: Config, after: Config) -> Speedups:
        """From these very configs alone."""
        return self._by_parts(before, after, self._own(before, after))

    def nearest(self, before: Config, after: Config) -> Speedups:
        """From these very configs, if their pairs settle it."""
        own, known = self._own(before, after), self.of_whole_steps(before, after)
        return self._by_parts(before, after, known if own.is_open(gains=False) else own)

    def overall(self, before: Config, after: Config) -> Speedups:
        """For the size of a gain, which the few pairs that have settled it mostly overstate.

        Other configs' pairs count too, unless they show that the change acts otherwise there.
        """
        own, known = self._own(before, after), self.of_whole_steps(before, after)
        return self._by_parts(before, after, own if own.ratios and _disagree(known, own) else known)

    def _own(self, before: Config, after: Config) -> Speedups:
        same = (each for each in self._comparisons if (each.before, each.after) == (before, after))
        ratios = [speedup for each in same for speedup in each.speedups]
        return Speedups(ratios, self._blocks.noise(), self._margin(before, after))

    def _by_parts(self, before: Config, after: Config, whole: Speedups) -> Speedups:
        """Loading and communication may jitter by more than a compute key saves.

        Where that leaves whole steps in doubt, the parts that the key acts on decide. Whole steps
        overrule them if they disagree, as when the time that is saved is spent waiting instead.
        """
        parts = _parts_acted_on(before, after)
        if not (parts and whole.ratios and abs(whole.log_odds) < TO_BE_SURE):
            return whole
        pairs = list(self._neighbours(before, after))
        if not (pairs and all(block.ms_in(parts) for pair in pairs for block in pair)):
            return whole
        ratios = [speedup_in(parts, *pair) for pair in pairs]
        found = Speedups(ratios, self._blocks.noise(parts), whole.margin, by_parts=True)
        is_clearer = found.error < _CLEARER * whole.error
        return found if is_clearer and not _disagree(found, whole) else whole

    def _neighbours(self, before: Config, after: Config) -> Iterator[tuple[Block, Block]]:
        """Blocks in a row that differ by this change. None is in two pairs."""
        change, taken = _change(before, after), None
        for first, second in pairwise(self._blocks.timed):
            if first is taken or first.launch != second.launch:
                continue
            for old, new in ((first, second), (second, first)):
                if _change(old.config, new.config) != change:
                    continue
                if self._are_alike(old.config, new.config, before, after):
                    taken = second
                    yield old, new

    def _are_alike(self, old: Config, new: Config, before: Config, after: Config) -> bool:
        # A change that was timed in mixes may have no blocks on one side.
        sides = (old, new), (before, after)
        blocks = (self._blocks.of(first) or self._blocks.of(second) for first, second in sides)
        times = [[block.ms for block in each] for each in blocks]
        if not all(times):
            return False  # A resumed search has no blocks of its earlier trials.
        faster_ms, slower_ms = sorted(map(statistics.median, times))
        return slower_ms < CLEAR_GAIN * faster_ms


def _disagree(precise: Speedups, rough: Speedups) -> bool:
    return abs(math.log(precise.typical / rough.typical)) >= _ERRORS_TO_DISAGREE * rough.error


def _change(before: Config, after: Config) -> _Change:
    old, new = ({*map(identity, choice_of(each).items())} for each in (before, after))
    return old - new, new - old


def _parts_acted_on(before: Config, after: Config) -> frozenset[str]:
    """Empty unless every key that differs speeds up a rank's own compute, and nothing else."""
    changed = (key for key in before | after if before.get(key) != after.get(key))
    each = [{*KNOBS[key].relieves} - {"memory"} if key in KNOBS else set() for key in changed]
    is_compute = all(parts and parts <= _OWN_WORK for parts in each)
    return frozenset().union(*each) if is_compute else frozenset()
