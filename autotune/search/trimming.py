"""Takes the changes that bring nothing out of a finalist."""

import math

from ..knobs.common.values import on_cuda
from .blocks import Unusable
from .consent import Tier
from .exploring import Explorer
from .finalist import Finalist
from .intervals import USUAL_ROUNDS
from .memory_model import least_bytes
from .space import MIN_GAIN, choice_of
from .speedups import USUAL_PAIRS, Speedups
from .trial_runner import Config

_WEIGHING = "Weighing each change"


class Trimmer:
    """Its methods raise `Unusable`."""

    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self._blocks, self._space = explorer, explorer.blocks, explorer.space
        self._history, self._budget = explorer.history, explorer.budget

    def trim(self, finalist: Finalist, settled: Config) -> None:
        """Take each change out in turn, those of a high tier first, and keep those that are missed.

        The values of `settled` have earned their place already.
        """
        space, choice = self._space, choice_of(finalist.config)
        needing = {name: space.dependants(finalist.config, name) for name in choice}
        for name in sorted(choice, key=lambda n: (-space.tier(n, choice[n]), len(needing[n]))):
            config, without = finalist.config, self._without(finalist.config, name)
            # The rounds against the baseline will say what the last change is worth.
            known = without in ({}, config) or choice_of(settled).get(name) == choice[name]
            apart = space.fixed_part(without) != space.fixed_part(config)
            # Few pairs would throw out a change that has won its trial, for no better reason.
            tier = space.tier(name, choice[name])
            costly = tier is Tier.LOSSLESS and not self._blocks.are_cheap()
            if known or apart or not (self._has_time() and self._fits(without)):
                continue
            evidence = self._explorer.pairing.evidence
            if costly:
                weighed: Speedups | None = evidence.earlier(without, config)
            else:
                weighed = self._settled(config, without) or self._weigh(config, without)
            if weighed is None or (costly and len(weighed.ratios) < USUAL_PAIRS):
                continue
            # Where noise leaves it open, it costs less to keep an idle change than to lose a gain.
            spared = tier is not Tier.OFFERED and weighed.is_open(gains=True)
            if weighed.typical >= (1 if spared else weighed.margin):
                finalist.weighed[name] = without, config
            else:
                self.drop(finalist, name)

    def rebase(self, finalist: Finalist, settled: Config) -> None:
        """Put the values of its own tier on top of `settled`, unless its other values are faster.

        Verification then has the rest of it already, which saves a launch.
        """
        space, choice = self._space, choice_of(finalist.config)
        tier = self._history.consent.tier(finalist.config)
        own = {name: v for name, v in choice.items() if space.tier(name, v) is tier}
        config = space.config(choice_of(settled) | own) if own else None
        if config is None or config == finalist.config:
            return
        apart = space.fixed_part(config) != space.fixed_part(finalist.config)
        has_time = self._has_time() and self._explorer.has_time_to_compile(config, settled)
        if apart or not (has_time and self._fits(config)):
            return
        weighed = self._weigh(finalist.config, config)
        if weighed and weighed.typical < MIN_GAIN:
            finalist.config, finalist.peak_bytes = config, self._peak(config)

    def drop(self, finalist: Finalist, name: str) -> None:
        """Unless it is needed to fit in memory."""
        without = self._without(finalist.config, name)
        if without and self._fits(without):
            finalist.config, finalist.peak_bytes = without, self._peak(without)

    def _settled(self, config: Config, other: Config) -> Speedups | None:
        """What earlier pairs say, if that is enough. When late, other configs' count too."""
        evidence, is_late = self._explorer.pairing.evidence, self._explorer.spare_s() < 0
        known = (evidence.earlier if is_late else evidence.own)(other, config)
        is_enough = len(known.ratios) >= USUAL_PAIRS and not known.is_open(gains=True)
        return known if is_enough else None

    def _weigh(self, config: Config, other: Config) -> Speedups | None:
        """The config's speed-ups over the other. None if the other does not run, or not in time."""
        forecast, compiling_s = self._explorer.forecast, self._explorer.compile_time.to_run(other)
        if compiling_s and not self._budget.allows(compiling_s + forecast.closing_s()):
            return None
        spare_s = self._budget.spare_s(forecast.closing_s(USUAL_ROUNDS))
        try:
            return self._explorer.pairing.weigh(_WEIGHING, other, config, self._has_time, spare_s)
        except Unusable as error:
            if error.config == config:
                raise
            return None

    def _without(self, config: Config, name: str) -> Config:
        without = self._space.without(config, name)
        return config if without is None else without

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
