"""Decides which steps are warm-up, timed and traced. Importable without torch."""

import math
import statistics
from collections.abc import Sequence
from dataclasses import dataclass

# DDP rebuilds its buckets during the first three steps.
MIN_WARMUP = 3
_MAX_WARMUP = 40
_MAX_WARMUP_SECONDS = 60.0
_STEPS_COMPARED = 2
_SETTLED_WITHIN = 1.1
_SWITCHED_WARMUP_SECONDS = 0.02
_STEPS_WHEN_GIVING_UP = 3
_LONGEST_PERIOD = 48
_SAMPLED_SECONDS = 0.5


@dataclass
class Window:
    """What to measure."""

    # Without `warmup`, until step times settle.
    warmup: int | None = None
    # Without `steps`, as many as fill `seconds`, between the two bounds.
    steps: int | None = None
    seconds: float = 4.0
    min_steps: int = 24
    max_steps: int = 300
    # For the lines. Without a number, a quarter of the timed ones, or more if they are quick.
    sampled_steps: int | None = None
    # The first of them only starts the profiler up.
    traced_steps: int = 4
    # False for a search, which needs no lines.
    thorough: bool = True
    # False for a job that goes on being timed: CUDA can stay slow after a trace (pytorch#146604).
    traces_cuda: bool = True
    # When settled steps take longer than this, time only a few and trace none.
    give_up_ms: float | None = None
    # The script is known to repeat itself after this many steps, so whole periods are timed.
    period: int = 1
    # These three only matter without `warmup`, which is never shorter than the first.
    least_warmup: int = 0
    # The job has been training, and has only switched its config, so `least_warmup` is enough.
    switched: bool = False
    # When even the quickest of the first steps takes longer than this, time one and trace none.
    abandon_ms: float | None = None
    # The loader's workers are known to keep ahead, so they go on, and a full queue hides nothing.
    keeps_workers: bool = False

    @property
    def explains(self) -> bool:
        """Whether the diagnosis goes down to the line."""
        return self.thorough and self.traced_steps > 0


@dataclass(frozen=True)
class Schedule:
    """Update counts at which timing starts, timing ends and measuring ends."""

    start: int
    trace: int
    end: int
    # So many steps after the timed ones are sampled, and the rest are traced.
    sampled: int = 0
    # The first steps looked hopeless, so only a few are timed.
    gives_up: bool = False


def decide(
    window: Window, seconds: Sequence[float], queued_steps: int = 0, period: int = 1
) -> Schedule | None:
    """Given the duration of each step so far, schedule timing from the end of the next one.

    `queued_steps` is how many steps a full prefetch queue can feed: they may be faster than the
    loader can sustain. Stalls repeat every `period` steps, so whole periods are timed.
    """
    if window.keeps_workers:
        queued_steps, period = 0, 1
    start = len(seconds) + 1
    seen = _STEPS_COMPARED if window.switched else MIN_WARMUP
    if window.warmup is not None:
        if start < window.warmup:
            return None
    elif start < window.least_warmup:
        return None
    elif len(seconds) >= seen and min(seconds[1:]) * 1e3 > (window.abandon_ms or math.inf):
        return Schedule(start, start + 1, start + 1, gives_up=True)
    elif not (_has_filled if window.switched else _settled)(seconds, queued_steps):
        return None
    both = math.lcm(period, window.period)
    period = both if both <= _LONGEST_PERIOD else max(period, window.period)
    recent = seconds[1:][-max(period, 2 * _STEPS_COMPARED) :]
    step_s = statistics.fmean(recent) if recent else math.inf
    hopeless = bool(recent and window.give_up_ms and min(recent) * 1e3 > window.give_up_ms)
    if hopeless:
        end = start + _STEPS_WHEN_GIVING_UP
        return Schedule(start, end, end, gives_up=True)
    steps = window.steps
    if steps is None:
        steps = min(max(round(window.seconds / step_s), window.min_steps), window.max_steps)
        steps = math.ceil(steps / period) * period
    sampled = window.sampled_steps
    if sampled is None:
        quick = 0 if window.steps else min(round(_SAMPLED_SECONDS / step_s), window.max_steps)
        sampled = max(steps // 4, quick, 1) if window.explains else 0
    return Schedule(start, start + steps, start + steps + sampled + window.traced_steps, sampled)


def _has_filled(seconds: Sequence[float], queued_steps: int) -> bool:
    """New workers load faster, and take more of the cores, until their queue is full."""
    long_enough = sum(seconds) >= _SWITCHED_WARMUP_SECONDS or len(seconds) >= 2 * MIN_WARMUP
    return long_enough and len(seconds) + 1 >= queued_steps


def _settled(seconds: Sequence[float], queued_steps: int) -> bool:
    # The first step holds start-up, and maybe a compilation of any length.
    steady = seconds[1:]
    if len(seconds) < MIN_WARMUP:
        return False
    if len(seconds) >= _MAX_WARMUP or sum(steady[1:]) > _MAX_WARMUP_SECONDS:
        return True
    if len(steady) < max(2 * _STEPS_COMPARED, queued_steps):
        return False
    earlier = min(steady[-2 * _STEPS_COMPARED : -_STEPS_COMPARED])
    return earlier <= _SETTLED_WITHIN * min(steady[-_STEPS_COMPARED:])
