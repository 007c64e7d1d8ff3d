"""What a trial is scored by, and how long it must run for that score to be true."""

import functools
import math
import statistics
from collections import defaultdict

from .. import knobs
from ..analysis.memory import device_of, needed_bytes
from ..knobs.base import Config
from ..probes.schedule import MIN_WARMUP, Window
from ..reports.summary import Memory, Summary
from .options import Options

# Two turns of a stall that comes every eighth step.
_BASELINE_STEPS = 16
_BASELINE_SECONDS = 2.0
_SLOW_STEP_MS = 250.0
_BLOCK_SECONDS, _BLOCK_STEPS = 0.12, (3, 12)
# The first only starts the profiler up. They give the memory peak and the next diagnosis.
_TRACED_STEPS = 2
CLEARLY_WORSE, _HOPELESS = 1.3, 2.0
# A stall, over the median step and over the other slow ones.
_SPIKE, _APART = 1.25, 1.1
_LONGEST_PERIOD = 32
_COSTLY_RESTART = 1.03


def sustained_ms(summary: Summary) -> float:
    """A step with its share of an epoch's restart. How much evaluation a trial saw is chance."""
    restart = next((each for each in summary.interruptions if each.kind == "epoch_restart"), None)
    if restart is None:
        return summary.step_ms
    steps = _steps_per_epoch(summary) or summary.steps / restart.count
    return summary.step_ms + restart.mean_ms / steps


def mean_budget_ms(summary: Summary) -> dict[str, float]:
    """Each part of the step, as a mean over the ranks."""
    means: dict[str, float] = defaultdict(float)
    for rank in summary.ranks:
        for part, ms in rank.budget_ms.items():
            means[part] += (ms or 0) / len(summary.ranks)
    return means


def peak_bytes(summary: Summary) -> int | None:
    """What counts against the memory limit, on the fullest rank."""
    needs = (needed_bytes(each, device) for device in memory_by_device(summary) for each in device)
    return max(filter(None, needs), default=None)


def memory_by_device(summary: Summary) -> list[list[Memory]]:
    """For each device, that of the ranks on it."""
    devices = defaultdict(list)
    for rank in summary.ranks:
        if rank.memory:
            devices[device_of(rank)].append(rank.memory)
    return list(devices.values())


def baseline_window(options: Options) -> Window:
    return Window(
        options.warmup,
        options.steps,
        seconds=_BASELINE_SECONDS,
        min_steps=_BASELINE_STEPS,
        max_steps=2 * _BASELINE_STEPS,
        traced_steps=_TRACED_STEPS,
        thorough=False,
    )


def block_window(
    options: Options,
    baseline: Summary,
    config: Config,
    to_beat_ms: float | None = None,
    traced: bool = False,
    known_ms: float = 0.0,
) -> Window:
    """A few steps, in whole periods of the baseline. Noise is met with more blocks, not longer.

    `known_ms` is the step time of a config that has run before.
    """
    # A new reducer has its buckets from the second step on, or the third with a static graph.
    brief = known_ms > 0 and not config.get("static_graph")
    used = [(knob, config[knob.key]) for knob in knobs.used_by(config)]
    least_warmup = max((knob.least_warmup(value, baseline) for knob, value in used), default=0)
    # These may compile at any switch, and so must be seen to settle.
    compiles = bool(config.get("compile") or (baseline.setup and baseline.setup.compiled))
    starts_slowly = least_warmup or compiles
    # Timing may begin after the switch's own step, which does not tell how many fill a block.
    filling = min(round(_BLOCK_SECONDS * 1e3 / known_ms), _BLOCK_STEPS[1]) if known_ms else 0
    return Window(
        options.warmup,
        options.steps,
        seconds=_BLOCK_SECONDS,
        min_steps=max(_BLOCK_STEPS[0] - (known_ms > _SLOW_STEP_MS), filling),
        max_steps=_BLOCK_STEPS[1],
        traced_steps=_TRACED_STEPS if traced else 0,
        thorough=False,
        traces_cuda=False,
        give_up_ms=to_beat_ms and CLEARLY_WORSE * to_beat_ms,
        period=period_of(baseline, config),
        least_warmup=max(least_warmup, MIN_WARMUP - brief),
        switched=not compiles,
        abandon_ms=_HOPELESS * to_beat_ms if to_beat_ms and not starts_slowly else None,
    )


def block_steps(window: Window, step_ms: float) -> float:
    """About how many steps a block takes, with those that settle."""
    timed = min(max(window.seconds * 1e3 / step_ms, window.min_steps), window.max_steps)
    whole = window.steps or math.ceil(timed / window.period) * window.period
    return (window.warmup or window.least_warmup) + whole + window.traced_steps


def is_slow_by_chance(summary: Summary, window: Window, to_beat_ms: float) -> bool:
    """Whether a block is the slower only for a stall, in a job that is not known to have any."""
    usual_ms = statistics.median(step_series(summary) or [summary.step_ms])
    stalled = window.period == 1 and summary.step_ms > _SPIKE * usual_ms
    return stalled and usual_ms < to_beat_ms < summary.step_ms


def period_of(summary: Summary, config: Config) -> int:
    """The number of steps after which a short epoch's costly start, or a stall, comes again."""
    epoch = _steps_per_epoch(summary)
    workers = config.get("num_workers") or queued_steps(summary)
    starts_slowly = workers or sustained_ms(summary) > _COSTLY_RESTART * summary.step_ms
    if epoch and epoch <= _LONGEST_PERIOD and starts_slowly:
        return math.ceil(epoch)
    return _stall_period(tuple(step_series(summary)))


@functools.cache  # Each block and each forecast asks for the baseline's.
def _stall_period(series: tuple[float, ...]) -> int:
    periods = range(2, min(len(series), _LONGEST_PERIOD + 1))
    return max((p for p in periods if any(_stalls(series, p, at) for at in range(p))), default=1)


def _stalls(series: tuple[float, ...], period: int, first: int) -> bool:
    """Whether these steps are all slow. Each after the second outweighs a hiccup elsewhere."""
    own = series[first::period]
    if len(own) < 2:
        return False
    others = sorted((ms for at, ms in enumerate(series) if at % period != first), reverse=True)
    return min(own) > max(_SPIKE * statistics.median(series), _APART * others[len(own) - 2])


def has_long_epochs(summary: Summary) -> bool:
    """Too long for a block to time whole ones."""
    return (_steps_per_epoch(summary) or 0) > _LONGEST_PERIOD


def queued_steps(summary: Summary) -> float:
    """How many steps the workers' full queue can feed."""
    loaders = (loader for loader in summary.ranks[0].loaders if loader.trains)
    batches = max((each.num_workers * (each.prefetch_factor or 2) for each in loaders), default=0)
    return batches / (summary.setup.micro_batches if summary.setup else 1)


def step_series(summary: Summary) -> list[float]:
    return summary.ranks[0].series_ms.get("step", [])


def _steps_per_epoch(summary: Summary) -> float | None:
    loaders = (loader for loader in summary.ranks[0].loaders if loader.trains)
    batches = min(filter(None, (loader.batches_per_epoch for loader in loaders)), default=None)
    return batches and batches / (summary.setup.micro_batches if summary.setup else 1)
