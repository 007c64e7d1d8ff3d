"""Measures the finalists again. A search's best score flatters: it is the luckiest of many."""

import math
import operator
import statistics

from ..reports.units import format_config, format_ms
from .budget import OutOfTime
from .exploring import Explorer
from .finalist import Finalist
from .intervals import (
    ERRORS_TO_PROVE,
    FEWEST_ROUNDS,
    MOST_ROUNDS,
    ROUNDS_TO_PROVE,
    USUAL_ROUNDS,
    paired,
    unpaired,
)
from .space import MIN_GAIN, choice_of
from .speedups import CLEAR_GAIN

# A config is given up when it is this many standard errors short of a provable gain: sooner, if
# more rounds would overrun the first estimate. A likely gain is beyond that one.
_ERRORS_TO_GIVE_UP, _ERRORS_WHEN_LATE, _ERRORS_OF_A_LIKELY_GAIN = 2.0, 0.5, -0.5
# Later, while there is nothing to verify and much of the first estimate is left.
_ERRORS_WHEN_IDLE = 3.5
# They share one finalist's chance of a false gain.
_MOST_RUNNERS_UP = 5
_COLD_WITHIN = 1.25
_MOST_LAUNCHES_EACH = 3


class Confirmer:
    """Its methods raise `Unusable`."""

    def __init__(self, explorer: Explorer) -> None:
        assert explorer.history.anchor is not None
        self._explorer, self._blocks, self._space = explorer, explorer.blocks, explorer.space
        self._history, self._budget = explorer.history, explorer.budget
        self._own = explorer.history.anchor.trial.config
        self.notes: list[str] = []

    def in_pairs(self, finalists: list[Finalist]) -> None:
        """Fill in their speed-ups, from new blocks in turn with the baseline's."""
        times: dict[Finalist | None, list[float]] = {None: [], **{each: [] for each in finalists}}
        noise = self._blocks.noise()
        for number in range(1, MOST_ROUNDS + 1):
            # Forth and back, so that nobody always runs first.
            order = list(times)[:: 1 if number % 2 else -1]
            configs = [each.config if each else self._own for each in order]
            timed = self._blocks.in_turn(f"Confirming, round {number}", configs)
            for each, ms in zip(order, timed, strict=True):
                times[each].append(ms)
            self._explorer.pairing.evidence.add_round(configs, timed)
            for finalist in filter(None, list(times)) if number > 1 else ():
                share = 1 / _MOST_RUNNERS_UP if finalist.runner_up else 1
                finalist.ratio = paired(times[None], times[finalist], noise, share)
                finalist.step_ms = statistics.geometric_mean(times[finalist])
                finalist.baseline_ms = finalist.step_ms * finalist.ratio.estimate
                ratios = list(map(operator.truediv, times[None], times[finalist]))
                idle = not any(each.wins for each in finalists)
                if number >= FEWEST_ROUNDS and self._is_settled(finalist, ratios, idle):
                    del times[finalist]
            if len(times) == 1 or (number >= FEWEST_ROUNDS and not self._has_time(finalists)):
                return

    def runners_up(self, refuted: list[Finalist]) -> list[Finalist]:
        """Single changes that noise has left open. They get the time that was kept to verify."""
        blocks, budget, own = self._blocks, self._budget, self._history.entries[0].trial
        if self._history.must_change or not (blocks.can_switch() and blocks.are_cheap()):
            return []
        needed_s = self._explorer.forecast.closing_s(FEWEST_ROUNDS * _MOST_RUNNERS_UP)
        if not budget.is_early() or budget.left_s() < needed_s:
            return []
        found, taken = [], [each.config for each in refuted]
        for entry in self._history.ranked():
            config, pairs = entry.trial.config, len(blocks.of(entry.trial.config))
            if len(choice_of(config)) != 1 or config in taken or self._space.fixed_part(config):
                continue
            speedup = (own.step_ms or 0) / (entry.trial.step_ms or 1)
            if pairs and self._may_gain(speedup, pairs, self._errors_to_give_up(idle=True)):
                found.append(Finalist(entry, config, entry.trial.peak_bytes, runner_up=True))
        return found[:_MOST_RUNNERS_UP]

    def check_cold(self, finalist: Finalist, others: list[Finalist]) -> None:
        """After its verification, whose cold start must bear out the running job's figure."""
        assert finalist.ratio is not None
        assert finalist.step_ms is not None
        config, title = finalist.config, "Starting the winner cold"
        last = self._blocks.of(config)[-1]
        cold_ms = None if last.switched else last.ms
        if cold_ms and cold_ms <= _COLD_WITHIN * finalist.step_ms:
            return
        try:
            # That launch met a slower machine, or was not timed. This one has the baseline too.
            self._budget.require(self._explorer.forecast.verifying_s())
            self._explorer.runner.stop()
            cold_ms, own_ms = self._blocks.ms(title, config), self._blocks.ms(title, self._own)
        except OutOfTime:
            doubt = f" Its first took {format_ms(cold_ms)} a step." if cold_ms else ""
            self.notes.append(
                f"No time was left to check {format_config(config)} from a cold start.{doubt}"
            )
            return
        if _COLD_WITHIN * own_ms / cold_ms >= finalist.ratio.estimate:
            return
        self.notes.append(
            f"From a cold start {format_config(config)} took {format_ms(cold_ms)}, and in the "
            f"running job {format_ms(finalist.step_ms)}, so the speed-up is from cold starts alone."
        )
        self.across_launches(finalist, others, cold=True)

    def across_launches(
        self, finalist: Finalist, others: list[Finalist], cold: bool = False
    ) -> None:
        """For one that cannot share a launch with the baseline. Each launch gives one figure."""
        tier = self._history.consent.tier
        rivals = (e for e in self._stand_ins(others) if tier(e.config) <= tier(finalist.config))
        if not cold:
            finalist.to_beat = max((e.ratio.estimate for e in rivals if e.ratio), default=1.0)
        while True:
            own, base = self._blocks.by_launch(finalist.config, cold), self._baselines(others)
            finalist.step_ms = statistics.geometric_mean(own.values()) if own else None
            if own and base and not self._own:
                finalist.ratio = unpaired(list(base.values()), list(own.values()))
                finalist.baseline_ms = statistics.geometric_mean(base.values())
            # A baseline from before and after shows a machine that has changed in between.
            between = bool(own) and len(base) > 1 and max(base) > min(own)
            most = min(len(own), len(base)) >= _MOST_LAUNCHES_EACH
            settled = len(own) > 1 and (finalist.wins or not finalist.may_win or most)
            if (own and self._history.must_change) or (between and settled):
                return
            if not self._budget.allows(self._explorer.forecast.verifying_s()):
                finalist.ratio = finalist.ratio if between else None
                return
            self._explorer.runner.stop()
            next_is_own = not own or (len(own) <= len(base) and max(base) > max(own))
            self._blocks.ms("Confirming", finalist.config if next_is_own else self._own)

    def _baselines(self, others: list[Finalist]) -> dict[int, float]:
        """By launch."""
        found: dict[int, float] = {}
        for other in self._stand_ins(others):
            assert other.ratio is not None
            for launch, ms in self._blocks.by_launch(other.config).items():
                found[launch] = ms * other.ratio.estimate
        return found | self._blocks.by_launch(self._own)

    def _stand_ins(self, others: list[Finalist]) -> list[Finalist]:
        """Those whose speed-up is known from pairs, and whose blocks so tell the baseline's."""
        return [each for each in others if each.wins and self._space.is_live(each.config)]

    def _is_settled(self, finalist: Finalist, ratios: list[float], idle: bool) -> bool:
        ratio, budget, rounds = finalist.ratio, self._budget, len(ratios)
        assert ratio is not None
        plain = ratio.estimate > CLEAR_GAIN and ratio.low**2 > ratio.estimate
        if self._history.must_change or plain:
            return True
        # Only more rounds can tell a stall that came by chance from one that the config causes.
        hope = max(ratio.estimate, self._blocks.speedups(ratios).typical)
        if not self._may_gain(hope, rounds, self._errors_to_give_up(idle)):
            return True
        if rounds < USUAL_ROUNDS and not finalist.runner_up:
            return False
        likely = self._may_gain(ratio.estimate, rounds, _ERRORS_OF_A_LIKELY_GAIN)
        if not self._blocks.allow_a_round(proves_a_gain=likely and not finalist.wins):
            return True
        needed_s = self._explorer.forecast.closing_s(rounds=1)
        if finalist.wins:
            # At the round that first proves it, a gain is likely to look larger than it is.
            return ratio.estimate < MIN_GAIN * ratio.low or not budget.is_early(needed_s)
        if finalist.runner_up:
            return budget.left_s() <= needed_s or not (likely or budget.is_early())
        on_time = budget.is_early() or not budget.is_late(needed_s)
        return not (on_time or self._may_gain(ratio.estimate, rounds, _ERRORS_WHEN_LATE))

    def _errors_to_give_up(self, idle: bool) -> float:
        return _ERRORS_WHEN_IDLE if idle and self._budget.is_very_early() else _ERRORS_TO_GIVE_UP

    def _may_gain(self, speedup: float, pairs: int, errors: float) -> bool:
        """Whether so many standard errors more would be a gain that could be proven."""
        spread = self._blocks.noise() * math.sqrt(2)
        provable = max(MIN_GAIN, math.exp(ERRORS_TO_PROVE * spread / math.sqrt(ROUNDS_TO_PROVE)))
        return speedup * math.exp(errors * spread / math.sqrt(pairs)) > provable

    def _has_time(self, finalists: list[Finalist]) -> bool:
        """For a round. Until a gain is proven, time kept for a long verification is of no use."""
        forecast = self._explorer.forecast
        proven = any(each.wins for each in finalists)
        return self._budget.allows(forecast.closing_s(rounds=1, at_best=not proven))
