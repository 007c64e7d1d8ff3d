"""`record.json`: what `verify --record` has kept, apart from the fingerprints."""

import statistics
from typing import Any

from msgspec import Struct

from .units import format_count, format_ms
from .verification_outline import format_error

# Raise it too when a fingerprint of the same script comes out otherwise: a record outlives us.
SCHEMA = 1


class Timing(Struct, kw_only=True):
    # The mean step time of each launch.
    step_ms: list[float]
    torch: str | None = None
    device_name: str | None = None
    cpus: float | None = None


class Steadying(Struct, frozen=True, kw_only=True):
    """What keeps a deep net from amplifying rounding. The names are those of `Request`."""

    float32: bool = False
    smooth: bool = False

    def describe(self) -> str:
        """Empty if it changes nothing."""
        changes = ["autocast and TF32 off"] * self.float32
        return ", and ".join(changes + ["any ReLU and max-pool smoothed"] * self.smooth)


class Record(Struct, kw_only=True):
    schema: int = SCHEMA
    # For the reader only. Paths are relative to the working folder, or cut to their last part.
    command: list[str]
    config: dict[str, Any] = {}
    # The keys of the config that lower precision.
    lossy: dict[str, Any] = {}
    world_size: int
    # How many were asked for. The script may have ended sooner.
    updates: int
    # See `Request` for both.
    fixed_seeds: bool = False
    kept_seeds: list[int] | None = None
    # Of all its runs but two.
    steadying: Steadying = Steadying()
    # The largest distance of a gradient from that of the script's own repeat, relative to its size.
    noise_floor: float | None = None
    timing: Timing
    # Of the fingerprints' file, so that one from another record is not taken for it.
    sha256: str = ""


def describe_record(record: Record) -> str:
    text = f"Recorded up to {format_count(record.updates, 'update')} on "
    text += f"{format_count(record.world_size, 'rank')}, "
    text += f"with a noise floor of {format_error(record.noise_floor)}."
    if changes := record.steadying.describe():
        text += f" That is with {changes}, since the script amplifies rounding too much otherwise."
    if not record.timing.step_ms:
        return f"{text} The script ends too soon for its steps to be timed."
    return f"{text} A step takes {format_ms(statistics.geometric_mean(record.timing.step_ms))}."
