"""Measures the finalists again. A search's best score flatters: it is the luckiest of many."""

import math
import statistics
from dataclasses import dataclass, field

from ..knobs.common.values import on_cuda
from ..reports.units import format_config, format_ms
from .blocks import CLEAR_GAIN, Unusable
from .consent import Tier
from .exploring import Explorer
from .intervals import FEWEST_ROUNDS, MOST_ROUNDS, USUAL_ROUNDS, Ratio, paired, unpaired
from .journal import Entry
from .memory_model import least_bytes
from .space import MIN_GAIN, choice_of, margin_over
from .trial_runner import Config

_WEIGHING = "Weighing each change"
# A gain can be proven if it is this many standard errors after this many rounds.
_ERRORS_TO_PROVE, _ROUNDS_TO_PROVE = 2.7, 48
# A config is given up when it is this many of them short of a gain that could be proven: sooner,
# if more rounds would overrun the first estimate. A runner-up must then be beyond that gain.
_ERRORS_TO_GIVE_UP, _ERRORS_WHEN_LATE, _ERRORS_OF_A_LATE_RUNNER_UP = 2.0, 0.5, -0.5
# They share one finalist's chance of a false gain.
_MOST_RUNNERS_UP = 5
_COLD_WITHIN = 1.25
_MOST_LAUNCHES_EACH = 3


@dataclass(eq=False)
class Finalist:
    # The trial that it was trimmed from.
    source: Entry
    config: Config
    peak_bytes: int | None
    # By dimension. One that is missing is needed to fit in memory, or was not weighed.
    worth: dict[str, float] = field(default_factory=dict)
    step_ms: float | None = None
    baseline_ms: float | None = None
    ratio: Ratio | None = None
    # Whether its trial did not lead, and was only too noisy to rule a gain out.
    runner_up: bool = False

    @property
    def wins(self) -> bool:
        return self.ratio is not None and self.ratio.low > 1 and self.ratio.estimate >= MIN_GAIN


class Confirmer:
    """Its methods raise `Unusable`."""

    def __init__(self, explorer: Explorer) -> None:
        assert explorer.history.anchor is not None
        self._explorer, self._blocks, self._space = explorer, explorer.blocks, explorer.space
        self._history, self._budget = explorer.history, explorer.budget
        self._own = explorer.history.anchor.trial.config
        self.notes: list[str] = []

    def trim(self, finalist: Finalist, settled: Config) -> None:
        """Take each change out in turn, those of a high tier first, and keep those that are missed.

        The values of `settled` have earned their place already.
        """
        space, choice = self._space, choice_of(finalist.config)
        needing = {name: {*choice} - {*choice_of(self._without(finalist, name))} for name in choice}
        for name in sorted(choice, key=lambda n: (-space.tier(n, choice[n]), len(needing[n]))):
            config, without = finalist.config, self._without(finalist, name)
            # The rounds against the baseline will say what the last change is worth.
            known = without in ({}, config) or choice_of(settled).get(name) == choice[name]
            apart = space.fixed_part(without) != space.fixed_part(config)
            # Few pairs would throw out a change that has won its trial, for no better reason.
            costly = (
                not self._blocks.are_cheap() and space.tier(name, choice[name]) is Tier.LOSSLESS
            )
            if known or apart or costly or not (self._has_time() and self._fits(without)):
                continue
            margin = margin_over(without, config)
            ratios = self._weigh(config, without)
            if not ratios:
                continue
            worth = self._blocks.typical(ratios)
            # Where noise leaves it open, it costs less to keep an idle change than to lose a gain.
            spared = margin == MIN_GAIN and self._blocks.is_open(ratios, margin, gains=True)
            if worth >= (1 if spared else margin):
                dependants = needing[name] - {name}
                finalist.worth[name] = worth / math.prod(
                    finalist.worth.get(n, 1) for n in dependants
                )
            else:
                self.drop(finalist, name)

    def rebase(self, offer: Finalist, settled: Config) -> None:
        """Put what needs consent on top of `settled`, unless the offer's other values are faster.

        Verification then has the rest of the offer already, which saves a launch.
        """
        space, choice = self._space, choice_of(offer.config)
        own = {name: v for name, v in choice.items() if space.tier(name, v) is Tier.OFFERED}
        config = space.config(choice_of(settled) | own) if own else None
        if config is None or config == offer.config:
            return
        apart = space.fixed_part(config) != space.fixed_part(offer.config)
        if apart or not (self._has_time() and self._fits(config)):
            return
        ratios = self._weigh(offer.config, config)
        if ratios and self._blocks.typical(ratios) < margin_over(config, offer.config):
            offer.config, offer.peak_bytes = config, self._peak(config)

    def drop(self, finalist: Finalist, name: str) -> None:
        """Unless it is needed to fit in memory."""
        without = self._without(finalist, name)
        if without and self._fits(without):
            finalist.config, finalist.peak_bytes = without, self._peak(without)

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
            for finalist in filter(None, list(times)) if number > 1 else ():
                share = 1 / _MOST_RUNNERS_UP if finalist.runner_up else 1
                finalist.ratio = paired(times[None], times[finalist], noise, share)
                finalist.step_ms = statistics.geometric_mean(times[finalist])
                finalist.baseline_ms = statistics.geometric_mean(times[None])
                if number >= FEWEST_ROUNDS and self._is_settled(finalist, number):
                    del times[finalist]
            if len(times) == 1 or (number >= FEWEST_ROUNDS and not self._has_time_for_a_round()):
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
            if pairs and self._may_gain(speedup, pairs, _ERRORS_TO_GIVE_UP):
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
        if self._has_time_for_a_launch():
            # That launch met a slower machine, or was not timed. This one has the baseline too.
            self._explorer.runner.stop()
            cold_ms = self._blocks.ms(title, config)
            if (
                _COLD_WITHIN * self._blocks.ms(title, self._own) / cold_ms
                >= finalist.ratio.estimate
            ):
                return
        if cold_ms is None:
            self.notes.append(
                f"No time was left to check {format_config(config)} from a cold start."
            )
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
        while True:
            own, base = self._blocks.by_launch(finalist.config, cold), self._baselines(others)
            finalist.step_ms = statistics.geometric_mean(own.values()) if own else None
            if own and base and not self._own:
                finalist.ratio = unpaired(list(base.values()), list(own.values()))
                finalist.baseline_ms = statistics.geometric_mean(base.values())
            # A baseline from before and after shows a machine that has changed in between.
            enough = len(own) > 1 and len(base) > 1 and max(base) > min(own)
            most = min(len(own), len(base)) >= _MOST_LAUNCHES_EACH
            ratio = finalist.ratio
            settled = ratio and (finalist.wins or ratio.estimate < MIN_GAIN or most)
            if (own and self._history.must_change) or (enough and settled):
                return
            if not self._has_time_for_a_launch():
                return
            self._explorer.runner.stop()
            next_is_own = not own or (len(own) <= len(base) and max(base) > max(own))
            self._blocks.ms("Confirming", finalist.config if next_is_own else self._own)

    def _baselines(self, others: list[Finalist]) -> dict[int, float]:
        """By launch. A config whose speed-up is known from pairs stands in for the baseline."""
        found: dict[int, float] = {}
        for other in others:
            if other.ratio and other.wins and not self._space.fixed_part(other.config):
                for launch, ms in self._blocks.by_launch(other.config).items():
                    found[launch] = ms * other.ratio.estimate
        return found | self._blocks.by_launch(self._own)

    def _is_settled(self, finalist: Finalist, rounds: int) -> bool:
        ratio, budget = finalist.ratio, self._budget
        assert ratio is not None
        plain = ratio.estimate > CLEAR_GAIN and ratio.low**2 > ratio.estimate
        if self._history.must_change or plain:
            return True
        if not self._may_gain(ratio.estimate, rounds, _ERRORS_TO_GIVE_UP):
            return True
        if rounds < USUAL_ROUNDS and not finalist.runner_up:
            return False
        if not self._blocks.are_cheap(to_confirm=True):
            return True
        needed_s = self._explorer.forecast.closing_s(rounds=1)
        if finalist.wins:
            # At the round that first proves it, a gain is likely to look larger than it is.
            return ratio.estimate < MIN_GAIN * ratio.low or not budget.is_early(needed_s)
        if finalist.runner_up:
            likely = self._may_gain(ratio.estimate, rounds, _ERRORS_OF_A_LATE_RUNNER_UP)
            return budget.left_s() <= needed_s or not (likely or budget.is_early())
        on_time = budget.is_early() or not budget.is_late(needed_s)
        return not (on_time or self._may_gain(ratio.estimate, rounds, _ERRORS_WHEN_LATE))

    def _may_gain(self, speedup: float, pairs: int, errors: float) -> bool:
        """Whether so many standard errors more would be a gain that could be proven."""
        spread = self._blocks.noise() * math.sqrt(2)
        provable = max(MIN_GAIN, math.exp(_ERRORS_TO_PROVE * spread / math.sqrt(_ROUNDS_TO_PROVE)))
        return speedup * math.exp(errors * spread / math.sqrt(pairs)) > provable

    def _weigh(self, config: Config, other: Config) -> list[float]:
        """The config's speed-ups over the other. There are none if the other does not run."""
        spare_s = self._budget.spare_s(self._explorer.forecast.closing_s(USUAL_ROUNDS))
        try:
            return self._blocks.ratios(_WEIGHING, other, config, self._has_time, spare_s)
        except Unusable as error:
            if error.config == config:
                raise
            return []

    def _without(self, finalist: Finalist, name: str) -> Config:
        without = self._space.without(finalist.config, name)
        return finalist.config if without is None else without

    def _fits(self, config: Config) -> bool:
        known, limit = self._history.find(config), self._explorer.limit
        if known and known.trial.state not in ("complete", "pruned"):
            return False
        asked = self._history.must_change or self._explorer.options.memory_limit_bytes
        if not (limit and (asked or on_cuda(self._explorer.baseline))):
            return (self._peak(config) or 0) <= (limit or math.inf)
        if least_bytes(self._explorer.baseline, config) > limit:
            return False
        if self._peak(config) is None:
            self._blocks.measure(_WEIGHING, config, traced=True)
        return (self._peak(config) or math.inf) <= limit

    def _peak(self, config: Config) -> int | None:
        entry = self._history.find(config)
        peaks = [block.peak_bytes for block in self._blocks.of(config)]
        return max(filter(None, [*peaks, entry.trial.peak_bytes if entry else None]), default=None)

    def _has_time(self) -> bool:
        forecast = self._explorer.forecast
        return self._budget.allows(forecast.closing_s() + forecast.trial_s())

    def _has_time_for_a_round(self) -> bool:
        return self._budget.allows(self._explorer.forecast.closing_s(rounds=1))

    def _has_time_for_a_launch(self) -> bool:
        return self._budget.allows(self._explorer.forecast.verifying_s())
