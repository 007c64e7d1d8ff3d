"""How far the mean of one run's steps may be from that of the next run."""

import math
import statistics
from collections.abc import Sequence
from itertools import pairwise

# Slow steps come in bursts, so single steps are not independent. Stretches of them nearly are.
_STRETCHES = 6
MIN_STEPS = _STRETCHES
# Runs also differ in ways that no step within one shows: placement, clocks, neighbours. This share
# of a step is allowed for that. It is an assumption, since one run a side cannot measure it.
DRIFT = 0.03


def stretches(series: Sequence[float], count: int) -> list[Sequence[float]]:
    edges = [len(series) * index // count for index in range(count + 1)]
    return [series[start:end] for start, end in pairwise(edges)]


def standard_error(series: Sequence[float]) -> float | None:
    if len(series) < MIN_STEPS:
        return None
    means = [statistics.fmean(each) for each in stretches(series, _STRETCHES)]
    return statistics.stdev(means) / math.sqrt(_STRETCHES)


def margin(first_error: float, second_error: float) -> float:
    """Half of Welch's 95% interval for the difference of two means with these standard errors."""
    from scipy.special import stdtrit

    error = math.hypot(first_error, second_error)
    if not error:
        return 0.0
    freedom = (_STRETCHES - 1) / ((first_error / error) ** 4 + (second_error / error) ** 4)
    return float(stdtrit(freedom, 0.975)) * error
