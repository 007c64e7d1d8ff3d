"""Says what came of a measurement."""

from ..probes.schedule import Window
from ..reports.search import DeclinedValue, Trial
from ..reports.summary import Summary
from ..reports.units import format_bytes, format_ms
from .journal import Entry
from .objective import peak_bytes
from .space import choice_of
from .trial_runner import Config, Measurement


def judge(
    number: int,
    config: Config,
    window: Window,
    measured: Measurement,
    baseline: Summary | None,
    limit: int | None,
) -> Entry:
    trial = Trial(number=number, config=config, state="complete", wall_s=measured.wall_s)
    entry = Entry(trial, measured.folder.name)
    if failure := measured.failure:
        trial.state = "out_of_memory" if failure.kind == "out_of_memory" else "failed"
        trial.reason = failure.headline
        if declined := failure.declined:
            trial.state = "rejected"
            entry.declined = _declined(config, declined.key, declined.reason)
        return entry
    summary, step_ms = measured.summary, measured.step_ms
    assert summary is not None
    assert step_ms is not None
    trial.step_ms, trial.peak_bytes = step_ms, measured.peak_bytes
    trial.compile_ms = summary.compile_ms
    trial.samples_per_s = summary.global_batch and summary.global_batch * 1e3 / step_ms
    own = baseline and baseline.global_batch
    if own and summary.global_batch and summary.global_batch != own:
        trial.state = "rejected"
        trial.reason = f"it changes the global batch from {own} to {summary.global_batch}"
    elif limit and trial.peak_bytes and trial.peak_bytes > limit:
        trial.state = "out_of_memory"
        trial.reason = f"it needs {format_bytes(trial.peak_bytes)}, over {format_bytes(limit)}"
    elif window.give_up_ms and step_ms > window.give_up_ms:
        trial.state, trial.reason = "pruned", f"slower than {format_ms(window.give_up_ms)}"
    elif baseline and summary.steps < min(window.steps or window.min_steps, baseline.steps):
        # It was cut short, and so few steps prove nothing.
        trial.state, trial.reason = "pruned", "its first steps were slow, or the script ended"
    elif baseline and _was_fed_from_a_queue(summary, baseline, window):
        trial.state = "rejected"
        trial.reason = "the script ends before it empties the workers' prefetch queue"
    elif limit and baseline and trial.peak_bytes is None and (peak_bytes(baseline) or 0) > limit:
        trial.state, trial.reason = "failed", "its memory was not measured, so it may not fit"
    return entry


def _was_fed_from_a_queue(summary: Summary, baseline: Summary, window: Window) -> bool:
    """A script this short gets all its batches while it starts up, which is not timed."""

    def queued_steps(measured: Summary) -> float:
        loaders = (loader for loader in measured.ranks[0].loaders if loader.trains)
        batches = max(
            (each.num_workers * (each.prefetch_factor or 2) for each in loaders), default=0
        )
        return batches / (measured.setup.micro_batches if measured.setup else 1)

    updates = (summary.warmup_steps or 0) + summary.steps
    more = queued_steps(summary) > queued_steps(baseline)
    return window.warmup is None and more and updates <= queued_steps(summary)


def _declined(config: Config, key: str, reason: str) -> list[DeclinedValue]:
    if key == "script_args":
        flags = choice_of({key: config.get(key, {})})
        named = {n: v for n, v in flags.items() if f"`{n.lstrip('-')}`" in reason}
        return [DeclinedValue(key=n, value=v, reason=reason) for n, v in (named or flags).items()]
    return [DeclinedValue(key=key, value=config.get(key), reason=reason)]
