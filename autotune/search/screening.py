"""Settles the changes that noise has left in doubt, several with each pair of blocks.

A round is a fold-over design. One block of a pair has some of the changes, and the other has the
rest. The pairs' signs are the rows of a Hadamard matrix, so every pair counts in full for every
change. A change's gain is its mean over the other changes' values.
"""

import math
import statistics
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

from .blocks import Blocks, Unusable
from .evidence import Evidence
from .history import History
from .journal import Entry
from .space import Space, choice_of
from .speedups import Speedups
from .trial_runner import Config

_TITLE = "Timing the changes in doubt"
_MOST_AT_ONCE = 3
# A pair counts for at most this many of its standard deviations from what was expected.
_STRAY_PAIR = 3.0


@dataclass(frozen=True)
class Change:
    """Between two configs that differ in one dimension. One of them is a best config."""

    name: str
    before: Config
    after: Config

    def value(self, sign: int) -> Any:
        return choice_of(self.after if sign > 0 else self.before).get(self.name)


@dataclass(frozen=True)
class Round:
    changes: list[Change]
    # For each row of signs: the config with the opposite ones, and the config with these.
    pairs: list[tuple[Config, Config]]


class Screening:
    def __init__(
        self,
        space: Space,
        history: History,
        blocks: Blocks,
        evidence: Evidence,
        is_cheap: Callable[[Config], bool],
    ) -> None:
        self._space, self._history, self._blocks = space, history, blocks
        self._evidence, self._is_cheap = evidence, is_cheap
        # Each further failure would cost a launch, for a gain that is in doubt.
        self._has_failed = False
        self._at_once = _MOST_AT_ONCE

    def next_round(self, fixed: Config, thorough: bool) -> Round | None:
        """For a launch with these fixed keys. See `Speedups.doubt` for `thorough`."""
        if self._has_failed:
            return None
        for best in self._history.bests(self._space.shares_launch(fixed)):
            if found := self._round_around(best.trial.config, thorough):
                return found
        return None

    def run(self, plan: Round) -> None:
        """Raises `Unusable` if a trial's config fails. Any other mix just ends the round."""
        try:
            self._run(plan)
        except Unusable as error:
            self._has_failed = True
            if self._history.find(error.config):
                raise

    def promote(self, fixed: Config) -> Entry | None:
        """Correct the step time of a trial that had lost to noise, so that it leads."""
        for best, config, speedup in self._gains(fixed):
            entry = self._history.find(config)
            # Only a later trial can take the lead.
            if entry and entry.trial.number > best.trial.number:
                entry.retime((best.trial.step_ms or 0) / speedup)
                return entry
        return None

    def untried_gains(self, fixed: Config) -> Iterator[Config]:
        return (config for _, config, _ in self._gains(fixed) if not self._history.find(config))

    def _round_around(self, base: Config, thorough: bool) -> Round | None:
        found = [(self._known(each), each) for each in self._changes(base)]
        plan = Round([], [])
        for known, change in sorted(found, key=lambda each: -each[0].doubt(thorough)):
            if not known.doubt(thorough):
                break
            if known.by_parts:
                # A mix would not show which of its changes has shortened a part.
                if not plan.changes and (alone := self._round(base, [change])):
                    return alone
            elif len(plan.changes) < self._at_once:
                plan = self._round(base, [*plan.changes, change]) or plan
        return plan if plan.changes else None

    def _run(self, plan: Round) -> None:
        known = [self._known(change) for change in plan.changes]
        rows, most = _signs(len(known)), _STRAY_PAIR * math.sqrt(2) * self._blocks.noise()
        logs, strays = [], 0
        for signs, pair in zip(rows, plan.pairs, strict=True):
            before_ms, after_ms = self._blocks.in_turn(_TITLE, list(pair), self._ms)
            expected = sum(s * math.log(each.typical) for s, each in zip(signs, known, strict=True))
            surprise = math.log(before_ms / after_ms) - expected
            strays += abs(surprise) > most
            logs.append(expected + min(max(surprise, -most), most))
        # A stall spoils one pair. Changes that act on each other spoil half of them.
        if len(known) > 1 and strays > 1:
            self._at_once = 1
            return
        for change, column in zip(plan.changes, zip(*rows, strict=True), strict=True):
            gain = math.exp(statistics.fmean(s * log for s, log in zip(column, logs, strict=True)))
            self._evidence.add(change.before, change.after, [gain] * len(rows))

    def _ms(self, title: str, config: Config) -> float:
        """The failure of a mix is not looked into, since that would cost two launches more."""
        if self._history.find(config):
            return self._blocks.ms(title, config)
        measured = self._blocks.measure(title, config)
        if measured.step_ms is None:
            raise Unusable(config, measured)
        return measured.step_ms

    def _gains(self, fixed: Config) -> Iterator[tuple[Entry, Config, float]]:
        """A tier's best, the same with a change that is worth its margin, and that speed-up."""
        history, fits = self._history, self._space.shares_launch(fixed)
        for best in history.bests(fits):
            base = best.trial.config
            found = [(self._known(e), e.after) for e in self._changes(base) if e.before == base]
            for known, config in sorted(found, key=lambda each: -each[0].typical):
                is_rival = history.best(history.consent.tier(config), fits) is best
                if is_rival and known.typical > known.margin:
                    yield best, config, known.typical

    def _known(self, change: Change) -> Speedups:
        return self._evidence.nearest(change.before, change.after)

    def _changes(self, base: Config) -> Iterator[Change]:
        """Those that it holds already may have won by luck."""
        choice = choice_of(base)
        for name in self._space.values:
            for value in self._space.allowed(name):
                is_held = choice.get(name) == value
                other = self._with(base, {name: None if is_held else value})
                if other is not None:
                    yield Change(name, other, base) if is_held else Change(name, base, other)

    def _round(self, base: Config, changes: list[Change]) -> Round | None:
        """None unless the job can switch to every mix of them."""
        if len({change.name for change in changes}) < len(changes):
            return None
        pairs = []
        for signs in _signs(len(changes)):
            signed = list(zip(changes, signs, strict=True))
            before = self._with(base, {change.name: change.value(-s) for change, s in signed})
            after = self._with(base, {change.name: change.value(s) for change, s in signed})
            if before is None or after is None:
                return None
            pairs.append((before, after))
        return Round(changes, pairs)

    def _with(self, base: Config, values: dict[str, Any]) -> Config | None:
        """A value of None takes its dimension out. None where one value undoes another."""
        choice = {k: v for k, v in (choice_of(base) | values).items() if v is not None}
        config = self._space.config(choice)
        if config is None or choice_of(config) != choice:
            return None
        known = self._history.find(config)
        runs = not known or known.trial.state == "complete"
        same_job = self._space.fixed_part(config) == self._space.fixed_part(base)
        return config if runs and same_job and self._is_cheap(config) else None


def _signs(changes: int) -> list[list[int]]:
    """Sylvester's construction. Column 0 is the order within a pair, and takes up any drift."""
    rows, columns = range(1 << changes.bit_length()), range(1, changes + 1)
    return [[(-1) ** (row & column).bit_count() for column in columns] for row in rows]
