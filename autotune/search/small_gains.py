"""Lossless changes that each gain too little to count, and may reach the margin together."""

import math

from .consent import Tier
from .evidence import Evidence
from .space import MIN_GAIN, Choice, Space, choice_of
from .trial_runner import Config

SMALL_GAIN = 1.01


def with_small_gains(best: Config, space: Space, evidence: Evidence) -> Config | None:
    """None unless there are several, and they add up."""
    chosen = choice_of(best)
    added: Choice = {}
    gains: dict[str, float] = {}
    for name in (name for name in space.values if name not in chosen):
        for value in space.allowed(name):
            gain = evidence.speedup(best, space.config({**chosen, name: value}) or best)
            if space.tier(name, value) is Tier.LOSSLESS and gain > gains.get(name, SMALL_GAIN):
                added[name], gains[name] = value, gain
    adds_up = len(gains) > 1 and math.prod(gains.values()) >= MIN_GAIN
    return space.config({**chosen, **added}) if adds_up else None
