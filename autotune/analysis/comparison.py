"""What changed from one profile to another, and whether it is more than noise."""

import math
import shlex
import statistics
from collections.abc import Iterator
from typing import Any

from msgspec.structs import asdict

from ..reports.comparison import (
    Comparison,
    FigureChange,
    Gate,
    LineChange,
    Outcome,
    SettingChange,
    SizeChange,
    TimeChange,
)
from ..reports.rank_outline import memory_parts
from ..reports.summary import PARTS, Kind, Part, Summary
from ..reports.units import format_count, format_ms, format_speedup
from .noise import DRIFT, MIN_STEPS, margin, standard_error

_LOADER_SETTINGS = (
    "batch_size",
    "num_workers",
    "prefetch_factor",
    "persistent_workers",
    "pin_memory",
)
# Too long to read, and they follow from the others.
_LISTS = ("gradient_sizes_bytes", "bucket_sizes_bytes")
_THROUGHPUT = ("tokens_per_s", "padding_share", "flops_per_step", "mfu")
_MAX_LINES = 5


def compare(
    before: Summary, after: Summary, names: tuple[str, str], fail_below: float | None = None
) -> Comparison:
    batch_ratio = 1.0
    if before.global_batch and after.global_batch:
        batch_ratio = after.global_batch / before.global_batch
    step_ratio = before.step_ms / after.step_ms
    speedup = step_ratio * batch_ratio
    step = TimeChange(before_ms=before.step_ms, after_ms=after.step_ms)
    interval = None
    errors = standard_error(_series(before, "step")), standard_error(_series(after, "step"))
    if errors[0] is not None and errors[1] is not None:
        factor = math.exp(margin(errors[0] / before.step_ms, errors[1] / after.step_ms) + DRIFT)
        interval = speedup / factor, speedup * factor
        # The same test in milliseconds, so that the table cannot contradict the verdict.
        step.noise_ms = min(before.step_ms, after.step_ms) * (factor - 1)
        step.beyond_noise = abs(after.step_ms - before.step_ms) > step.noise_ms
    kinds = _kinds(before), _kinds(after)
    result = Comparison(
        verdict="",
        before=names[0],
        after=names[1],
        speedup=speedup,
        speedup_of="steps" if batch_ratio == 1 else "samples",
        speedup_interval=interval,
        outcome=_outcome(interval),
        step=step,
        budget={part: _part(before, after, part) for part in PARTS},
        memory=_memory(before, after),
        throughput=_throughput(before, after),
        hot_spots=_hot_spots(before, after),
        settings=_changed_settings(before, after),
        findings_gone=[kind for kind in kinds[0] if kind not in kinds[1]],
        findings_new=[kind for kind in kinds[1] if kind not in kinds[0]],
        notes=list(_notes(before, after)),
    )
    result.verdict = _verdict(result)
    if fail_below is not None:
        decisive = interval is not None and not interval[0] < fail_below <= interval[1]
        result.gate = Gate(fail_below=fail_below, passed=speedup >= fail_below, decisive=decisive)
    return result


def _series(summary: Summary, name: str) -> list[float]:
    """One figure for each step: ranks wait for each other, so they are no further samples."""
    by_rank = [rank.series_ms[name] for rank in summary.ranks if name in rank.series_ms]
    return [statistics.fmean(step) for step in zip(*by_rank, strict=False)]


def _outcome(interval: tuple[float, float] | None) -> Outcome:
    if interval is None:
        return "unknown"
    if interval[0] > 1:
        return "faster"
    return "slower" if interval[1] < 1 else "within_noise"


def _part(before: Summary, after: Summary, part: Part) -> TimeChange:
    def mean_ms(summary: Summary) -> float | None:
        seen = [ms for rank in summary.ranks if (ms := rank.budget_ms.get(part)) is not None]
        return statistics.fmean(seen) if seen else None

    change = TimeChange(before_ms=mean_ms(before), after_ms=mean_ms(after))
    first, second = standard_error(_series(before, part)), standard_error(_series(after, part))
    if first is None or second is None or change.before_ms is None or change.after_ms is None:
        return change
    change.noise_ms = margin(first, second) + DRIFT * min(before.step_ms, after.step_ms)
    change.beyond_noise = abs(change.after_ms - change.before_ms) > change.noise_ms
    return change


def _sizes(summary: Summary) -> dict[str, int | None]:
    memories = [rank.memory for rank in summary.ranks if rank.memory]
    if not memories:
        return {}
    highest = max(memories, key=lambda memory: memory.peak_bytes or 0)
    return {
        "tensor_peak": highest.peak_bytes,
        **{f"{name}_at_peak": size for name, size in memory_parts(highest).items()},
        "reserved": max(memory.reserved_bytes or 0 for memory in memories) or None,
        "host_peak": max(memory.host_peak_bytes or 0 for memory in memories) or None,
    }


def _memory(before: Summary, after: Summary) -> dict[str, SizeChange]:
    first, second = _sizes(before), _sizes(after)
    return {
        name: SizeChange(before_bytes=first.get(name), after_bytes=second.get(name))
        for name in first | second
        if first.get(name) or second.get(name)
    }


def _throughput(before: Summary, after: Summary) -> dict[str, FigureChange]:
    return {
        name: FigureChange(before=getattr(before, name), after=getattr(after, name))
        for name in _THROUGHPUT
        if getattr(before, name) or getattr(after, name)
    }


def _hot_spots(before: Summary, after: Summary) -> list[LineChange]:
    """A line is known by its file and its code, since an edit moves the lines below it."""
    if not (before.hot_spots and after.hot_spots):
        return []
    lines: dict[tuple[str, str], LineChange] = {}
    for field, summary in (("after_ms", after), ("before_ms", before)):
        for spot in summary.hot_spots:
            key = spot.where.rpartition(":")[0], spot.code or spot.where
            line = lines.setdefault(key, LineChange(where=spot.where, code=spot.code))
            setattr(line, field, (getattr(line, field) or 0) + spot.ms)

    def change_ms(line: LineChange) -> float:
        return abs((line.after_ms or 0) - (line.before_ms or 0))

    least_ms = DRIFT * min(before.step_ms, after.step_ms)
    changed = [line for line in lines.values() if change_ms(line) > least_ms]
    return sorted(changed, key=change_ms, reverse=True)[:_MAX_LINES]


def _settings(summary: Summary) -> dict[str, Any]:
    """As they were seen in the run, and under "config." as they were asked for."""
    found: dict[str, Any] = {
        "world_size": summary.world_size,
        "global_batch": summary.global_batch,
        **asdict(summary.environment),
        "command": shlex.join(summary.environment.command) or None,
    }
    del found["custom_trainer_loss"]  # It is no setting, and not every summary has it.
    if summary.setup:
        found |= {key: value for key, value in asdict(summary.setup).items() if key not in _LISTS}
    loaders = [loader for rank in summary.ranks[:1] for loader in rank.loaders if loader.trains]
    for index, loader in enumerate(loaders):
        prefix = f"loader{index + 1 if index else ''}"
        found |= {f"{prefix}.{name}": getattr(loader, name) for name in _LOADER_SETTINGS}
    for group in ("config", "flags"):
        found |= {f"{group}.{key}": value for key, value in (found.pop(group, None) or {}).items()}
    return found


def _changed_settings(before: Summary, after: Summary) -> list[SettingChange]:
    first, second = _settings(before), _settings(after)
    return [
        SettingChange(name=name, before=first.get(name), after=second.get(name))
        for name in first | second
        if first.get(name) != second.get(name)
    ]


def _kinds(summary: Summary) -> list[Kind]:
    return list(dict.fromkeys(finding.kind for finding in summary.findings))


def _notes(before: Summary, after: Summary) -> Iterator[str]:
    batches = before.global_batch, after.global_batch
    if all(batches) and batches[0] != batches[1]:
        yield (
            f"The global batch went from {batches[0]} to {batches[1]}, so the speed-up is in "
            "samples per second, and the two runs do not train the same model."
        )
    elif not all(batches) and before.world_size != after.world_size:
        yield "The runs differ in ranks and their global batch is not known: a step may do more."
    if (before.warmup_steps is None) != (after.warmup_steps is None):
        yield "One run's times come from a trace, and tracing slows a step."
    whole_ms = before.end_to_end_step_ms, after.end_to_end_step_ms
    if (before.interruptions or after.interruptions) and all(whole_ms):
        yield (
            "Evaluation and epoch restarts are left out. With them, a step goes from "
            f"{format_ms(whole_ms[0])} to {format_ms(whole_ms[1])}."
        )


def _verdict(result: Comparison) -> str:
    before, after = format_ms(result.step.before_ms), format_ms(result.step.after_ms)
    steps = f"a step goes from {before} to {after}"
    speed = f"{format_speedup(result.speedup)} the speed"
    if result.speedup_of == "samples":
        speed = f"{format_speedup(result.speedup)} the samples per second"
    if result.speedup_interval is None:
        needed = format_count(MIN_STEPS, "step")
        return f"{speed}: {steps}. Whether that is noise is unknown: each run needs {needed}."
    low, high = map(format_speedup, result.speedup_interval)
    head = "No change" if result.outcome == "within_noise" else f"{result.outcome.title()},"
    return f"{head} beyond noise: {speed} ({low} to {high}); {steps}."
