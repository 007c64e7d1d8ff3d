"""`verify.json`: whether a config, or an edit, trains the same model."""

from typing import Any, Literal

from msgspec import Struct

SCHEMA = 1

# From the mildest: the same gradients up to rounding; the same distribution with other random
# draws; each epoch's samples in another order; other micro-batches; less precise arithmetic.
Effect = Literal["exact", "resampled", "reordered", "recounted", "lossy"]
NEED_CONSENT: tuple[Effect, ...] = ("lossy", "reordered", "recounted")

# Only "same" passes. "inconclusive": the reference cannot be run, does not agree with itself, or
# makes draws that hide any difference.
# The last four say how the config's own run ended.
Outcome = Literal[
    "same", "different", "inconclusive", "declined", "error", "out_of_memory", "timeout", "hang"
]

DifferenceKind = Literal[
    "samples",
    "loss scale",
    "schedule",
    "start",
    "gradient sync",
    "precision",
    "model or loss",
    "optimizer",
    "checkpoint",
]


class Check(Struct, kw_only=True):
    """One thing that was compared."""

    name: str
    passed: bool
    # What was seen, as a clause.
    detail: str
    # The first update that failed or, for a figure that passed, the one nearest its tolerance.
    update: int | None = None
    # Relative to the reference's size. `noise` is the reference's distance from its own repeat.
    error: float | None = None
    tolerance: float | None = None
    noise: float | None = None
    # For a figure that passed, the last update at which it was compared.
    through: int | None = None
    # For one that failed: the tensor furthest off and, if all are off alike, by what factor.
    tensor: str | None = None
    factor: float | None = None


class Difference(Struct, kw_only=True):
    """Where two runs first part, and the likely cause."""

    update: int
    tensor: str | None
    kind: DifferenceKind


class Verification(Struct, kw_only=True):
    schema: int = SCHEMA
    passed: bool
    updates: int
    verdict: str
    config: dict[str, Any] = {}
    # The class in which the config was shown to be equivalent, or failed to be.
    effect: Effect = "exact"
    outcome: Outcome | None = None
    # What the config was compared with. Empty for the script's own settings.
    reference: dict[str, Any] = {}
    world_size: int | None = None
    # True if the runs went to the script's own end.
    to_the_end: bool = False
    # True if a stream's workers differ so that its samples may come in another order.
    reorders: bool = False
    # True if it passed with other micro-batches, which may come to matter after these updates.
    recounts: bool = False
    checks: list[Check] = []
    # For a run that failed: the traceback, or the end of its log.
    detail: str | None = None
    # The rest is for `--against`. The record's folder, as it was named.
    record: str | None = None
    difference: Difference | None = None
    # The record's step time over the script's now, and its interval of 95% or more.
    speedup: float | None = None
    speedup_interval: tuple[float, float] | None = None
