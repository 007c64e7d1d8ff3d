"""The speed-up between two configs, and how sure it is."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import pairwise

# A confirmation may stop after any number of rounds from the first of these to the last.
FEWEST_ROUNDS, USUAL_ROUNDS, MOST_ROUNDS = 3, 6, 96
# A gain can be proven if it is this many standard errors after this many rounds.
ERRORS_TO_PROVE, ROUNDS_TO_PROVE = 2.7, 48
# The interval's chance to miss, and what each of those rounds may have of it (Pocock's boundary).
_ALPHA, _ALPHA_A_ROUND = 0.05, 0.004
# How far two launches of one config are taken to differ, and for how many launches that counts.
_LAUNCH_SPREAD, _LAUNCH_WEIGHT = 0.05, 2
_MOST_CORRELATION = 0.6
# For how many degrees of freedom the noise of earlier blocks counts.
_NOISE_WEIGHT = 2
# For this many pairs, the highest ratio and the lowest are set aside.
_PAIRS_PER_CUT = 6


@dataclass(frozen=True)
class Ratio:
    estimate: float
    # A 95% interval.
    low: float
    high: float


def paired(
    before_ms: Sequence[float], after_ms: Sequence[float], noise: float, alpha_share: float = 1
) -> Ratio:
    """From two or more pairs of neighbouring blocks, so that a drift cancels out of each ratio.

    `noise` is the standard deviation that other blocks of this job have shown, in logs.
    """
    logs = [math.log(before / after) for before, after in zip(before_ms, after_ms, strict=True)]
    # Yuen's method: a few stray blocks would widen the interval of a plain mean for good.
    cut = len(logs) // _PAIRS_PER_CUT
    kept = sorted(logs)[cut : len(logs) - cut]
    winsorized = [min(max(each, kept[0]), kept[-1]) for each in logs]
    correlation = _correlation(winsorized)
    effective = len(kept) * (1 - correlation) / (1 + correlation)
    freedom = min(max(effective - 1, 2), len(kept) - 1)
    variance = statistics.pvariance(winsorized) * len(logs) / (len(kept) - 1)
    variance = (freedom * variance + _NOISE_WEIGHT * 2 * noise**2) / (freedom + _NOISE_WEIGHT)
    error, alpha = math.sqrt(variance / effective), alpha_share * _ALPHA_A_ROUND
    # Rare stalls cost time too, so the interval lies around the mean with them and without.
    whole, trimmed = (
        _ratio(statistics.fmean(each), error, freedom + _NOISE_WEIGHT, alpha)
        for each in (logs, kept)
    )
    # A stall before is mostly chance, and would pass for gain.
    estimate = min(whole.estimate, trimmed.estimate)
    return Ratio(estimate, min(whole.low, trimmed.low), max(whole.high, trimmed.high))


def unpaired(before_ms: Sequence[float], after_ms: Sequence[float]) -> Ratio:
    """From one figure for each launch. A few launches may agree by chance, hence the prior."""
    sides = [list(map(math.log, each)) for each in (before_ms, after_ms)]
    squares = sum(len(side) * statistics.pvariance(side) for side in sides)
    freedom = sum(map(len, sides)) - 2 + _LAUNCH_WEIGHT
    variance = (squares + _LAUNCH_WEIGHT * _LAUNCH_SPREAD**2) / freedom
    error = math.sqrt(variance * sum(1 / len(side) for side in sides))
    before, after = map(statistics.fmean, sides)
    return _ratio(before - after, error, freedom, _ALPHA / 2)


def _correlation(logs: Sequence[float]) -> float:
    """A load that lasts for several pairs, and slows one config more, makes them tell less."""
    mean, variance = statistics.fmean(logs), statistics.variance(logs)
    lagged = sum((a - mean) * (b - mean) for a, b in pairwise(logs)) / (len(logs) - 1)
    correlation = lagged / variance if variance else 0.0
    # From few pairs it comes out too low.
    return min(max(correlation + (1 + 3 * correlation) / len(logs), 0), _MOST_CORRELATION)


def _ratio(mean: float, error: float, freedom: float, alpha: float) -> Ratio:
    from scipy.special import stdtrit

    half = float(stdtrit(freedom, 1 - alpha / 2)) * error
    return Ratio(math.exp(mean), math.exp(mean - half), math.exp(mean + half))
