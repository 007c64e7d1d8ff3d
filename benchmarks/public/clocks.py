"""A script's own speed, read from what it prints. Each clock gives milliseconds, or None."""

import re
import statistics
from typing import NamedTuple


class Line(NamedTuple):
    arrived_s: float
    text: str


def _matches(pattern, lines):
    return [(line, found) for line in lines if (found := re.search(pattern, line.text))]


def _after_warm_up(values):
    return values[len(values) // 5 :]


def printed_steps(pattern, unit_ms=1):
    """The mean of the step times that the pattern's group captures, without the first fifth."""

    def clock(lines):
        times = [float(found[1]) for _, found in _matches(pattern, lines)]
        return statistics.mean(_after_warm_up(times)) * unit_ms if times else None

    return clock


def trainer_runtime(lines):
    """Trainer's `train_runtime`, which holds its evaluations and saves."""
    found = _matches(r"'train_runtime': '?([\d.]+)", lines)
    return float(found[0][1][1]) * 1000 if found else None


def between_lines(pattern):
    """For a script that prints a line in each step, but no time: the mean gap between them."""

    def clock(lines):
        times = _after_warm_up([line.arrived_s for line, _ in _matches(pattern, lines)])
        return (times[-1] - times[0]) / (len(times) - 1) * 1000 if len(times) > 1 else None

    return clock
