"""What a trial is scored by, and how long it must run for that score to be true."""

import math
import statistics
from itertools import pairwise

from .. import knobs
from ..knobs.base import Config
from ..probes.schedule import Window
from ..reports.summary import Summary
from .options import Options

# Two turns of a stall that comes every eighth step.
_BASELINE_STEPS = 16
_BASELINE_SECONDS = 2.0
_TRIAL_STEPS = 6
_FEWEST_STEPS = 3
_TRIAL_SECONDS = (0.7, 2.0)
_STANDARD_ERROR = 0.015
# The first only starts the profiler up. They give the memory peak and the next diagnosis.
_TRACED_STEPS = 2
_CLEARLY_WORSE, _HOPELESS = 1.3, 2.0
# The warm-up of a script whose steps are steady from the second on.
_SHORTEST_WARMUP = 6
_SPIKE = 1.25
_LONGEST_PERIOD = 32


def sustained_ms(summary: Summary) -> float:
    """A step with its share of an epoch's restart. How much evaluation a trial saw is chance."""
    restart = next((each for each in summary.interruptions if each.kind == "epoch_restart"), None)
    if restart is None:
        return summary.step_ms
    steps = _steps_per_epoch(summary) or summary.steps / restart.count
    return summary.step_ms + restart.mean_ms / steps


def peak_bytes(summary: Summary) -> int | None:
    """What counts against the memory limit, on the fullest rank."""
    memories = (rank.memory for rank in summary.ranks if rank.memory)
    return max(filter(None, (m.process_bytes or m.peak_bytes for m in memories)), default=None)


def baseline_window(options: Options) -> Window:
    return Window(
        options.warmup,
        options.steps,
        seconds=_BASELINE_SECONDS,
        min_steps=_BASELINE_STEPS,
        traced_steps=_TRACED_STEPS,
    )


def trial_window(
    options: Options,
    baseline: Summary,
    like: Summary,
    to_beat_ms: float | None,
    traced: bool,
    config: Config | None = None,
) -> Window:
    """As many steps as a run as noisy as `like` needs, in whole periods of the baseline."""
    series = step_series(like)
    noise = statistics.pstdev(series) / statistics.fmean(series) if series else 1.0
    steps = (noise / _STANDARD_ERROR) ** 2
    shortest, longest = _TRIAL_SECONDS
    seconds = steps * like.step_ms / 1e3
    used = [(knob, config[knob.key]) for knob in knobs.used_by(config)] if config else []
    least_warmup = max((knob.least_warmup(value, baseline) for knob, value in used), default=0)
    again = config == like.environment.config
    compiles = baseline.setup and baseline.setup.compiled
    starts_slowly = least_warmup or compiles or (baseline.warmup_steps or 0) > _SHORTEST_WARMUP
    return Window(
        options.warmup,
        options.steps,
        seconds=min(max(seconds, shortest), longest),
        min_steps=min(max(math.ceil(steps), _FEWEST_STEPS), _TRIAL_STEPS)
        if again
        else _TRIAL_STEPS,
        traced_steps=_TRACED_STEPS if traced else 0,
        give_up_ms=to_beat_ms and _CLEARLY_WORSE * to_beat_ms,
        period=period_of(baseline),
        least_warmup=least_warmup,
        expected_ms=like.step_ms if again else None,
        abandon_ms=_HOPELESS * to_beat_ms if to_beat_ms and not starts_slowly else None,
    )


def period_of(summary: Summary) -> int:
    """The number of steps after which a short epoch, or a recurring stall, comes again."""
    epoch = _steps_per_epoch(summary)
    if epoch and epoch <= _LONGEST_PERIOD:
        return math.ceil(epoch)
    series = step_series(summary)
    median = statistics.median(series) if series else 0.0
    spikes = [index for index, ms in enumerate(series) if ms > _SPIKE * median]
    gaps = {after - before for before, after in pairwise(spikes)}
    # Two hiccups with quiet stretches around them are no period.
    if len(gaps) == 1 and len(series) // (gap := gaps.pop()) <= len(spikes):
        return min(gap, _LONGEST_PERIOD)
    return 1


def step_series(summary: Summary) -> list[float]:
    return summary.ranks[0].series_ms.get("step", [])


def _steps_per_epoch(summary: Summary) -> float | None:
    loaders = (loader for loader in summary.ranks[0].loaders if loader.trains)
    batches = min(filter(None, (loader.batches_per_epoch for loader in loaders)), default=None)
    return batches and batches / (summary.setup.micro_batches if summary.setup else 1)
