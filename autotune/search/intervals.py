"""The speed-up between two configs, from runs that alternated."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass


@dataclass(frozen=True)
class Ratio:
    estimate: float
    # A 95% interval.
    low: float
    high: float


def speedup(before_ms: Sequence[float], after_ms: Sequence[float]) -> Ratio:
    """Each pair ran back to back, so a drift in the machine's speed cancels out of its ratio."""
    from scipy.special import stdtrit

    logs = [math.log(before / after) for before, after in zip(before_ms, after_ms, strict=True)]
    mean = statistics.fmean(logs)
    error = statistics.stdev(logs) / math.sqrt(len(logs))
    half = float(stdtrit(len(logs) - 1, 0.975)) * error
    return Ratio(math.exp(mean), math.exp(mean - half), math.exp(mean + half))
