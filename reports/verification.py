"""`verify.json`: whether a config trains the same model."""

from typing import Any, Literal

from msgspec import Struct

SCHEMA = 1

# From the mildest: the same gradients up to rounding; the same distribution with other random
# draws; each epoch's samples in another order; other batch flags; less precise arithmetic.
Effect = Literal["exact", "resampled", "reordered", "recounted", "lossy"]
NEED_CONSENT: tuple[Effect, ...] = ("lossy", "reordered", "recounted")

# Only "same" passes. "inconclusive": the reference cannot be run, does not agree with itself, or
# makes draws that hide any difference.
# The last four say how the config's own run ended.
Outcome = Literal[
    "same", "different", "inconclusive", "declined", "error", "out_of_memory", "timeout", "hang"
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
    checks: list[Check] = []
    # For a run that failed: the traceback, or the end of its log.
    detail: str | None = None
