"""`verify.json`: whether a config trains the same model."""

from typing import Any, Literal

from msgspec import Struct

SCHEMA = 1

# From the mildest: the same gradients up to rounding; the same distribution with other random
# draws; less precise arithmetic.
Effect = Literal["exact", "resampled", "lossy"]


class Verification(Struct, kw_only=True):
    schema: int = SCHEMA
    passed: bool
    updates: int
    verdict: str
    config: dict[str, Any] = {}
    # The class in which the config was shown to be equivalent, or failed to be.
    effect: Effect = "exact"
