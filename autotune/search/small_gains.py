"""Exact changes that have gained too little to lead, and may count together or on a leader."""

import math

from ..knobs import KNOBS
from .evidence import Evidence
from .space import MIN_GAIN, SMALL_GAIN, Choice, Space, choice_of
from .trial_runner import Config


def with_small_gains(best: Config, space: Space, evidence: Evidence) -> Config | None:
    chosen = choice_of(best)
    added: Choice = {}
    gains: dict[str, float] = {}
    # Trimming would hold any other key to the whole margin.
    free = (key for key, knob in KNOBS.items() if knob.leaves_draws and key not in chosen)
    for name in free:
        for value in space.allowed(name):
            gain = evidence.earlier(best, space.config({**chosen, name: value}) or best).typical
            if gain > gains.get(name, SMALL_GAIN):
                added[name], gains[name] = value, gain
    adds_up = math.prod(gains.values()) >= (SMALL_GAIN if best else MIN_GAIN)
    return space.config({**chosen, **added}) if adds_up else None
