"""`search.json`: the result of `search`."""

from typing import Any, Literal

from msgspec import Struct

from .verification import Effect, Verification

SCHEMA = 1
HEARTBEAT_S = 20.0

State = Literal["complete", "pruned", "out_of_memory", "failed", "rejected"]


class Baseline(Struct, kw_only=True):
    step_ms: float | None
    peak_bytes: int | None = None
    samples_per_s: float | None = None


class Trial(Struct, kw_only=True):
    number: int
    config: dict[str, Any]
    state: State
    step_ms: float | None = None
    peak_bytes: int | None = None
    samples_per_s: float | None = None
    wall_s: float = 0.0
    # What torch.compile took before the timed steps. Later trials find its results in a cache.
    compile_ms: float | None = None
    # Why it is not `complete`.
    reason: str | None = None
    # Of a trial that failed: the traceback or the ranks' stacks, the log's path in the search's
    # folder, and the end of that log.
    detail: str | None = None
    log: str | None = None
    output: str | None = None
    # Why it is not recommended, though its step time is below that of the recommended config.
    passed_over: str | None = None


class Change(Struct, kw_only=True):
    """One key of a recommended config."""

    key: str
    value: Any
    effect: Effect
    # The edit to the script that does the same.
    hand_edit: str
    # The step time without this key, divided by the step time with it: 1 to the whole speed-up.
    worth: float | None = None
    # What may stop a long run that a short trial could not see.
    warning: str | None = None


class Recommendation(Struct, kw_only=True):
    # Empty when nothing wins.
    config: dict[str, Any]
    step_ms: float | None
    peak_bytes: int | None = None
    # From fresh blocks of steps that alternate with the baseline, with a 95% interval.
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
    effect: Effect = "exact"
    verification: Verification | None = None
    changes: list[Change] = []
    # Of an offered config: the effects that the user has not consented to.
    needs: list[Effect] = []


class DeclinedValue(Struct, kw_only=True):
    key: str
    value: Any
    reason: str


class Family(Struct, kw_only=True):
    """What became of one family of settings."""

    name: str
    status: Literal["tried", "declined", "skipped"]
    reason: str


class Running(Struct, kw_only=True):
    """How a search stands. One that runs writes this anew at least every `HEARTBEAT_S`."""

    phase: str
    # None until the baseline has been measured.
    seconds_left: float | None = None
    # In seconds since 1970.
    written_at: float


class SearchResult(Struct, kw_only=True):
    schema: int = SCHEMA
    verdict: str
    command: list[str]
    world_size: int
    baseline: Baseline
    recommended: Recommendation
    # When `recommended` is lossy, the best config that is not.
    best_exact: Recommendation | None = None
    # A config that is faster still, and needs the user's consent.
    offered: Recommendation | None = None
    # Empty while the baseline is being measured.
    trials: list[Trial]
    declined: list[DeclinedValue] = []
    families: list[Family] = []
    wall_s: float = 0.0
    # How often the script was started. Like `wall_s`, since the search was last resumed.
    launches: int | None = None
    # The first estimate of `wall_s`.
    estimate_s: float | None = None
    # The comment that ends each config file, such as "# Tuned on: 8 x NVIDIA H100".
    tuned_on: str | None = None
    # None once the search has ended or was interrupted. One that was killed leaves its last.
    running: Running | None = None
    interrupted: bool = False
    # What is wrong with the script itself, under any config.
    script_faults: list[str] = []
    notes: list[str] = []
