"""Says what came of a trial."""

from ..reports.search import DeclinedValue, Trial
from ..reports.summary import Summary
from ..reports.units import format_bytes, format_ms
from .journal import Entry
from .objective import CLEARLY_WORSE, peak_bytes, queued_steps
from .space import choice_of
from .trial_runner import Config, Measurement


def judge(
    trial: Trial,
    measured: Measurement,
    baseline: Summary | None,
    limit: int | None,
    to_beat_ms: float | None = None,
) -> Entry:
    """The trial comes with its step time, unless it has failed."""
    entry, summary = Entry(trial, ""), measured.summary
    if measured.failure:
        blame(entry, measured)
        return entry
    assert summary is not None
    assert trial.step_ms is not None
    trial.peak_bytes = measured.peak_bytes
    trial.compile_ms = measured.compile_ms
    # A block that begins in mid-run may miscount what a loader has read ahead.
    batch = baseline.global_batch if baseline and measured.switched else summary.global_batch
    trial.samples_per_s = batch and batch * 1e3 / trial.step_ms
    own = baseline and baseline.global_batch
    if own and batch and batch != own:
        trial.state = "rejected"
        trial.reason = f"it changes the global batch from {own} to {batch}"
    elif limit and trial.peak_bytes and trial.peak_bytes > limit:
        trial.state = "out_of_memory"
        trial.reason = f"it needs {format_bytes(trial.peak_bytes)}, over {format_bytes(limit)}"
    elif to_beat_ms and trial.step_ms > CLEARLY_WORSE * to_beat_ms:
        trial.state, trial.reason = "pruned", f"slower than {format_ms(CLEARLY_WORSE * to_beat_ms)}"
    elif baseline and measured.cut_short and _was_fed_from_a_queue(summary, baseline):
        trial.state = "rejected"
        trial.reason = "the script ends before it empties the workers' prefetch queue"
    elif limit and baseline and trial.peak_bytes is None and (peak_bytes(baseline) or 0) > limit:
        trial.state, trial.reason = "failed", "its memory was not measured, so it may not fit"
    return entry


def blame(entry: Entry, measured: Measurement) -> None:
    """For a block that has failed."""
    trial, failure = entry.trial, measured.failure
    assert failure is not None
    trial.state = "out_of_memory" if failure.kind == "out_of_memory" else "failed"
    trial.reason, trial.detail = failure.headline, failure.detail or None
    trial.log, trial.output = measured.log, measured.output
    if declined := failure.declined:
        trial.state = "rejected"
        entry.declined = declined_values(trial.config, declined.key, declined.reason)


def _was_fed_from_a_queue(summary: Summary, baseline: Summary) -> bool:
    """A script this short gets all its batches while it starts up, which is not timed."""
    updates = (summary.warmup_steps or 0) + summary.steps
    more = queued_steps(summary) > queued_steps(baseline)
    return more and updates <= queued_steps(summary)


def declined_values(config: Config, key: str, reason: str) -> list[DeclinedValue]:
    if key == "script_args":
        flags = choice_of({key: config.get(key, {})})
        named = {n: v for n, v in flags.items() if f"`{n.lstrip('-')}`" in reason}
        return [DeclinedValue(key=n, value=v, reason=reason) for n, v in (named or flags).items()]
    return [DeclinedValue(key=key, value=config.get(key), reason=reason)]
