"""What to try next: what the diagnosis asks for, then one change at a time, then the sampler's."""

import itertools
from collections.abc import Callable, Iterator
from typing import Any

from ..knobs import KNOBS
from ..knobs.common.values import on_cuda
from ..reports.summary import Summary
from .compile_time import CompileTime, compiles
from .consent import Tier
from .history import History
from .journal import Entry
from .memory_model import least_bytes
from .sampling import draw_mixes
from .space import REAL_CHANCE, WORTHWHILE, Choice, Space, choice_of, identity, saves_memory
from .trial_runner import Config

# Each value of a key that did not help makes its next value this much less promising.
_AFTER_A_TIE, _AFTER_A_LOSS = 0.4, 0.1
_LOSS = 1.1
# A saving too small to see may show once the step is this many times shorter.
_SHORTER = 1.5
# The sampler stops after this many of its trials in a row have found nothing better. No diagnosis
# says how the values that a user names go together, so those get more.
_PATIENCE, _PATIENCE_WHEN_TUNING = 3, 4
# For keys that cannot switch, unless the user or the memory limit asks for more.
_MOST_LAUNCHES = 2


class Proposer:
    def __init__(
        self,
        space: Space,
        history: History,
        limit: int | None,
        seed: int,
        compile_time: CompileTime,
        has_time_for: Callable[[Config], bool],
    ) -> None:
        assert history.anchor is not None
        self._space, self._history, self._limit, self._seed = space, history, limit, seed
        self._compile_time, self._has_time_for = compile_time, has_time_for
        self._baseline = history.summary(history.anchor)
        self._sampled_since: dict[tuple[int, bool], int] = {}

    def to_fit(self) -> Config | None:
        """While nothing fits in memory."""
        return next(self._usable(self._savings()), None)

    def within(self, fixed: Config, explores: bool) -> Config | None:
        """What a launch with these fixed keys can switch to. None if nothing is worthwhile.

        Unless it `explores`, a key that has not helped needs a real chance to be tried again.
        """
        fits = self._space.shares_launch(fixed)
        found = {tier: self._history.best(tier, fits) for tier in Tier}
        if found[Tier.OFFERED] is None:
            return None
        bests = {tier: best or next(filter(None, found.values())) for tier, best in found.items()}
        choices = itertools.chain(
            self._diagnosed(bests, launches=False),
            self._other_savers(),
            self._changes(bests, launches=False, retries=explores),
        )
        mixes = self._usable(self._sampled(bests[Tier.OFFERED], launches=False))
        configs = itertools.chain(
            self._usable(choices), filter(self._is_worth_a_shot, mixes) if explores else ()
        )
        return next(filter(fits, configs), None)

    def launches(self, sampled: bool = True) -> Iterator[Config]:
        """Configs that are worth a launch of their own, the most promising first."""
        best = self._history.best()
        assert best is not None
        bests = {tier: self._history.best(tier) or best for tier in Tier}
        tried = [self._space.fixed_part(trial.config) for trial in self._history]
        unasked = {identity(each) for each in tried if each and not self.is_asked_for(each)}
        choices = itertools.chain(
            self._diagnosed(bests, launches=True),
            self._other_savers(),
            self._changes(bests, launches=True, retries=True),
            self._sampled(best, launches=True) if sampled and self._space.tuned else (),
        )
        for config in self._usable(choices):
            fixed = self._space.fixed_part(config)
            if fixed not in tried and (len(unasked) < _MOST_LAUNCHES or self.is_asked_for(fixed)):
                tried.append(fixed)
                yield config

    def untried(self) -> list[str]:
        """The keys that the user has named, and that no trial has had so far."""
        tried = {name for trial in self._history for name in choice_of(trial.config)}
        named = filter(self._space.allowed, self._space.values)
        return [name for name in named if name in self._space.named - tried]

    def first_trials(self) -> list[Config]:
        """Configs with one of those keys: added to the best, or else to what the script needs."""
        best = self._history.best(Tier.LOSSLESS) or self._history.best()
        assert best is not None
        untried = self.untried()
        choices = (
            {**choice_of(base), name: value}
            for base in (best.trial.config, self._baseline.environment.config)
            for name in untried
            for value in self._space.allowed(name)
        )
        # A key that means nothing beside the others is dropped from its config.
        return [config for config in self._usable(choices) if config.keys() & untried]

    def is_asked_for(self, fixed: Config) -> bool:
        named = self._space.tuned | self._space.named
        return self._history.must_change or bool(named & choice_of(fixed).keys())

    def is_cheap(self, config: Config) -> bool:
        """Whether it may fit, and needs no compiling."""
        return self._may_fit(config) and not self._compile_time.to_run(config)

    def patience_left(self, dimensions: int) -> int:
        """How many mixes the sampler will try, if none of them wins. Two keys have only one."""
        left = _PATIENCE - max(self._sampled_since.values(), default=0)
        return max(min(left, dimensions - 1), 0)

    def gain(self, name: str, value: Any, summary: Summary) -> float:
        """The share of the step that this value may save."""
        if name in self._space.tuned:
            return 1.0
        # On CUDA, only the baseline's trace tells a sharded model's communication from its compute.
        setup = summary.setup
        hidden = on_cuda(summary) and setup and setup.parallelism in ("fsdp", "tensor")
        known = (summary, self._baseline) if hidden else (summary,)
        return max(KNOBS[name].gain(value, each) for each in known)

    def relevant(self, summary: Summary, launches: bool = False) -> list[str]:
        """With `launches`, a value that needs one must be worth it."""

        def is_worth_it(name: str, value: Any) -> bool:
            costly = launches and self._space.needs_launch(name, value)
            least = self._space.least_chance(name, value) if costly else WORTHWHILE
            return self.gain(name, value, summary) >= least

        return [
            name
            for name, values in self._space.values.items()
            if name in self._space.named or any(is_worth_it(name, value) for value in values)
        ]

    def _usable(self, choices: Iterator[Choice]) -> Iterator[Config]:
        for choice in choices:
            config = self._space.config(choice)
            if config is None or self._history.find(config):
                continue
            if self._may_fit(config) and self._has_time_for(config):
                yield config

    def _is_worth_a_shot(self, config: Config) -> bool:
        """A long shot is not worth compiling for, unless the user tunes its values."""
        return bool(self._space.tuned) or not self._compile_time.to_run(config)

    def _may_fit(self, config: Config) -> bool:
        return self._limit is None or least_bytes(self._baseline, config) <= self._limit

    def _savings(self) -> Iterator[Choice]:
        """Nothing fits yet: every mix of the keys that save memory, the least changed first."""
        names = [
            name for name in self._space.values if name in self._space.tuned or saves_memory(name)
        ]
        mixes = (
            {name: value for name, value in zip(names, values, strict=True) if value is not None}
            for values in itertools.product(*([None, *self._space.allowed(n)] for n in names))
        )
        floor = choice_of(self._baseline.environment.config)
        ordered = sorted(mixes, key=lambda mix: (self._lossless(mix) != mix, len(mix)))
        # A change that saved too little stays, and the next is added to it.
        measured = [t for t in self._history if t.state == "out_of_memory" and t.peak_bytes]
        smallest = min(measured, key=lambda trial: trial.peak_bytes or 0, default=None)
        kept = self._lossless(choice_of(smallest.config)) if smallest else {}
        return ({**floor, **base, **mix} for mix in ordered for base in (kept, {}))

    def _other_savers(self) -> Iterator[Choice]:
        """What made the script fit first may not be the fastest way to."""
        if self._history.must_change:
            for name in filter(saves_memory, self._space.values):
                yield from ({name: value} for value in self._space.allowed(name)[:1])

    def _lossless(self, choice: Choice) -> Choice:
        return {k: v for k, v in choice.items() if self._space.tier(k, v) is Tier.LOSSLESS}

    def _diagnosed(self, bests: dict[Tier, Entry], launches: bool) -> Iterator[Choice]:
        """Every remedy of the best trial's findings at once, those of higher tiers last."""
        exact = bests[Tier.LOSSLESS]
        base = choice_of(exact.trial.config)
        remedies: Choice = {}
        for finding in reversed(self._history.summary(exact).findings):
            for name, wanted in finding.config.items():
                value = self._space.nearest(name, wanted)
                if value is not None and (launches or not self._space.needs_launch(name, value)):
                    remedies[name] = value
        yield {**base, **self._lossless(remedies)}
        if launches:
            return
        # A lossy value that has led may have been overtaken by a config without it.
        overtaken = (each for tier in Tier for each in self._lossy_leaders(tier)[-1:])
        for best in (*bests.values(), *overtaken):
            choice = choice_of(best.trial.config)
            lossless = self._lossless(choice)
            yield {**base, **{name: choice[name] for name in choice if name not in lossless}}

    def _lossy_leaders(self, tier: Tier) -> list[Entry]:
        tier_of = self._history.consent.tier
        return [e for e in self._history.leaders(tier) if tier_of(e.trial.config) > Tier.LOSSLESS]

    def _changes(self, bests: dict[Tier, Entry], launches: bool, retries: bool) -> Iterator[Choice]:
        exact = bests[Tier.LOSSLESS]
        ranked: list[tuple[tuple[int, float], Choice]] = []
        # A key that has helped may have lost its meaning since, and get it back from a change.
        helped: Choice = {}
        for entry in self._history.leaders(Tier.LOSSLESS):
            helped.update(choice_of(entry.trial.config))
        in_use = choice_of(exact.trial.config)
        dormant = {
            name: value
            for name, value in helped.items()
            if self._space.config({name: value, **in_use}) == exact.trial.config
        }
        changes = (
            (name, *each)
            for name in self._space.values
            for each in enumerate(self._space.allowed(name))
        )
        for name, order, value in changes:
            for base in self._bases(bests, self._space.tier(name, value), launches):
                choice = choice_of(base.trial.config)
                promise = self._promise(name, value, choice, base)
                costly = launches and name not in self._space.named | self._space.tuned
                least = self._space.least_chance(name, value) if costly else WORTHWHILE
                if not retries and self._discount(name, value, choice, base) < 1:
                    least = REAL_CHANCE
                if promise >= least:
                    rank = self._turn({name: value}, base), -promise * 0.99**order
                    ranked.append((rank, {**dormant, **choice, name: value}))
        return (choice for _, choice in sorted(ranked, key=lambda each: each[0]))

    def _turn(self, change: Choice, base: Entry) -> int:
        """Compiling waits for the other keys to settle, and begins with what may be recommended."""
        order = Tier.RECOMMENDED, Tier.LOSSLESS, Tier.OFFERED
        tier = self._history.consent.tier(base.trial.config)
        return 1 + order.index(tier) if compiles(change) else 0

    def _bases(self, bests: dict[Tier, Entry], tier: Tier, launches: bool) -> list[Entry]:
        """Its tier's best, and any far faster one above: in bf16, the bottleneck may be another."""
        own_ms = bests[tier].trial.step_ms or 0
        above = (bests[each] for each in Tier if each > tier and not launches)
        return [bests[tier], *(e for e in above if _SHORTER * (e.trial.step_ms or 0) < own_ms)]

    def _promise(self, name: str, value: Any, choice: Choice, base: Entry) -> float:
        summary = self._history.summary(base)
        promise = self.gain(name, value, summary)
        tried = self._history.with_key(name)
        if name in self._space.tuned and all(choice_of(t.config)[name] != value for t in tried):
            return promise
        promise *= 2.0 if any(f.config.get(name) == value for f in summary.findings) else 1.0
        return promise * self._discount(name, value, choice, base)

    def _discount(self, name: str, value: Any, choice: Choice, base: Entry) -> float:
        """What is left of a value's promise after the key's trials that did not help."""
        tier, left = self._space.tier(name, value), 1.0
        same_job = self._space.shares_launch(self._space.fixed_part(base.trial.config))
        switches = not self._space.needs_launch(name, value)
        for trial in self._history.with_key(name):
            own = choice_of(trial.config)[name]
            # A value of another tier was in another race.
            if own == choice.get(name) or self._space.tier(name, own) != tier:
                continue
            if own != value and trial.state == "rejected" and trial.step_ms is None:
                continue  # It declined, which says nothing of another value's speed.
            if switches and trial.state in ("complete", "pruned") and not same_job(trial.config):
                continue  # What lost with small micro-batches, say, may win with merged ones.
            before = self._history.find(self._space.without(trial.config, name) or {})
            before_ms = (before or base).trial.step_ms or 0
            lost = trial.state != "complete" or (trial.step_ms or 0) > _LOSS * before_ms
            if not lost and before_ms > _SHORTER * (base.trial.step_ms or 0):
                continue
            # That very value was tried on another base, which says more than its siblings do.
            left *= (_AFTER_A_LOSS if lost else _AFTER_A_TIE) ** (2 if own == value else 1)
        return left

    def _sampled(self, best: Entry, launches: bool) -> Iterator[Choice]:
        """Mixes that no single change leads to."""
        number, chosen = (best.trial.number, launches), choice_of(best.trial.config)
        self._sampled_since[number] = self._sampled_since.get(number, 0) + 1
        summary, named = self._history.summary(best), self._space.tuned if launches else ()
        values = {
            name: [
                value
                for value in self._space.allowed(name)
                if value == chosen.get(name)
                or (
                    self.gain(name, value, summary) >= WORTHWHILE
                    and self._promise(name, value, chosen, best) >= WORTHWHILE * _AFTER_A_TIE**2
                    and (name in named or not self._space.needs_launch(name, value))
                )
            ]
            for name in self._space.values
        }
        # A change that has helped, and has no rival left, stays in every mix.
        fixed = {name: value for name, value in chosen.items() if values.get(name) == [value]}
        values = {name: each for name, each in values.items() if each and name not in fixed}
        patience = _PATIENCE_WHEN_TUNING if self._space.tuned else _PATIENCE
        if self._sampled_since[number] > patience or len(values) < 2:
            return
        floor = {**choice_of(self._baseline.environment.config), **fixed}
        for drawn in draw_mixes(values, fixed, self._history, self._seed):
            yield {**floor, **drawn}
