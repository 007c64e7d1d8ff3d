"""Finds what all else is compared with: the script's own settings or, failing those, a stand-in."""

from collections.abc import Callable

from ..errors import AutotuneError
from ..knobs import KNOBS
from ..reports.search import Trial
from ..reports.units import format_count
from .budget import OutOfTime
from .history import History
from .journal import Entry
from .judging import judge
from .objective import baseline_window
from .options import Options
from .space import choice_of, is_lossy
from .trial_runner import Config, Measurement, TrialRunner

# For a baseline that runs out of memory, the least changed first.
_SPLIT: Config = {"accumulation_args": []}
_EVERY_EXACT: Config = {
    "sharding": "zero3",
    "accumulation_steps": 16,
    **_SPLIT,
    "activation_checkpointing": True,
}
_LADDER: tuple[Config, ...] = (
    {"sharding": "zero1"},
    {"accumulation_steps": 4, **_SPLIT},
    {"sharding": "zero3"},
    {"activation_checkpointing": True},
    {"accumulation_steps": 16, **_SPLIT},
    {"sharding": "zero3", "accumulation_steps": 4, **_SPLIT},
    {"sharding": "zero3", "accumulation_steps": 16, **_SPLIT},
    _EVERY_EXACT,
    {"precision": "bf16"},
    {**_EVERY_EXACT, "precision": "bf16"},
)
BASELINE = "Measuring the baseline"
_TOO_SLOW = "the baseline needs a longer --timeout or --trial-timeout, or it hangs"


def find_anchor(
    runner: TrialRunner,
    history: History,
    options: Options,
    record: Callable[[Entry, Measurement], None],
) -> Measurement:
    """Its launch is left running, where that can go on being timed."""
    window, launches = baseline_window(options), history.folder.parent / "launches"
    # Lazily, since each trial may decline a value of the later ones.
    for config in (_allowed_part(each, history, options) for each in ({}, *_LADDER)):
        if history.find(config):
            continue
        try:
            if config and len(history) >= options.trials:
                raise OutOfTime
            measured = runner.first(f"Trial {len(history)}" if config else BASELINE, config, window)
        except OutOfTime:
            if config:
                more = "To try more, raise --trials or --timeout."
                raise AutotuneError(f"{_nothing_runs(history)} {more}") from None
            raise AutotuneError(f"{_TOO_SLOW}. Its output is in {launches}.") from None
        if not config and measured.failure and measured.failure.kind != "out_of_memory":
            timed_out = measured.failure.kind == "timeout"
            problem = _TOO_SLOW if timed_out else "the script does not run as it is"
            problem = "the baseline cannot be measured" if runner.script_ends else problem
            logs = (history.folder.parent / (measured.log or "")).parent
            raise AutotuneError(
                f"{problem}: {measured.failure.as_error()}\n\nIts output is in {logs}."
            )
        trial = Trial(number=len(history), config=config, state="complete", wall_s=measured.wall_s)
        trial.step_ms = measured.step_ms
        record(judge(trial, measured, None, options.memory_limit_bytes), measured)
        if history.anchor:
            return measured
    raise AutotuneError(_nothing_runs(history))


def _nothing_runs(history: History) -> str:
    own, *others = history
    tried = f", and nothing ran in {format_count(len(others), 'trial')} to make it fit"
    return (
        f"the script runs out of memory ({own.reason}){tried if others else ''}. "
        f"The output is in {history.folder.parent / 'launches'}."
    )


def _allowed_part(config: Config, history: History, options: Options) -> Config:
    declined = [(d.key, d.value) for entry in history.entries for d in entry.declined]
    kept = {
        key: value
        for key, value in choice_of(config).items()
        if key in (options.knobs or KNOBS)
        and (key, value) not in declined
        and not (options.exact and is_lossy(key, value))
    }
    return {**kept, **_SPLIT} if "accumulation_steps" in kept else kept
