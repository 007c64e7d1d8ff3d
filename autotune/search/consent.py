"""Which configs a search may recommend, and which it may only offer."""

from enum import IntEnum
from typing import Any

from .. import knobs
from ..reports.summary import Summary
from ..reports.verification import NEED_CONSENT, Effect, Verification
from .options import Options
from .trial_runner import Config


class Tier(IntEnum):
    """A search keeps a best config for each, which may also be one of a lower tier."""

    LOSSLESS = 0
    # Lossy, with the user's consent.
    RECOMMENDED = 1
    OFFERED = 2


class Consent:
    def __init__(self, options: Options, baseline: Summary) -> None:
        self._options, self._baseline = options, baseline
        # Worker counts that only verification showed to need consent.
        self._reordering: set[Any] = set()

    def learn(self, verification: Verification) -> None:
        if verification.reorders:
            self._reordering.add(verification.config.get("num_workers"))

    def effects(self, config: Config) -> dict[str, Effect]:
        """By key, on this script."""
        effects = {
            knob.key: knob.effect_on(config[knob.key], config, self._baseline)
            for knob in knobs.used_by(config)
        }
        if "num_workers" in config and config["num_workers"] in self._reordering:
            effects["num_workers"] = "reordered"
        return effects

    def missing(self, config: Config) -> list[Effect]:
        """The config's effects that need a consent which the user has not given."""
        effects = self.effects(config)
        unnamed = {effect for key, effect in effects.items() if not self._is_named(key, config)}
        return [each for each in NEED_CONSENT if each in unnamed - {*self._options.accept}]

    def ruled_out(self, config: Config) -> Effect | None:
        """The effect for which `--exact` does not try this config."""
        if not self._options.exact:
            return None
        if knobs.effect_of(config) == "lossy":
            return "lossy"
        return next(iter(self.missing(config)), None)

    def tier(self, config: Config) -> Tier:
        if self.missing(config):
            return Tier.OFFERED
        return Tier.RECOMMENDED if knobs.effect_of(config) == "lossy" else Tier.LOSSLESS

    def _is_named(self, key: str, config: Config) -> bool:
        if key == "accumulation_steps" and self._options.accumulation_args:
            return True
        return config[key] in self._options.tune.get(key, ())
