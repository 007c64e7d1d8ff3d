"""Predicts from the link's timings how much of DDP's all-reduces a bucket size leaves exposed."""

from collections.abc import Sequence
from itertools import accumulate, pairwise

from ..probes.records import LinkTiming

MIB = 1 << 20
# The likeliest first.
CAPS_MB = (25, 100, 50, 10, 5, 1, 250, 2, 0.5, 0.25, 1000)
MOST_BUCKETS = 100
# For a link that was not timed: up to this size an all-reduce takes its latency, whatever it sends.
_USUAL_LINK = (LinkTiming(64 << 10, 1.0),)


def bucket_layout(gradient_bytes: Sequence[int], cap_mb: float | None) -> list[int]:
    """The buckets that DDP builds if gradients arrive in the reverse order of the parameters."""
    limit, later = (MIB, 25 * MIB) if cap_mb is None else (int(cap_mb * MIB),) * 2
    buckets, filled = [], 0
    for size in reversed(gradient_bytes):
        filled += size
        if filled >= limit:
            buckets.append(filled)
            filled, limit = 0, later
    return [*buckets, filled] if filled else buckets


def all_reduce_ms(timings: Sequence[LinkTiming], size: float) -> float:
    """Between two timings, on the line that joins them. Above the last, at its bandwidth."""
    # A larger message is never quicker, so where it seemed so the smaller one was disturbed.
    times = list(accumulate((each.ms for each in reversed(timings)), min))[::-1]
    points = list(zip((each.bytes for each in timings), times, strict=True))
    for (low, low_ms), (high, high_ms) in pairwise([(0, times[0]), *points]):
        if size <= high:
            return low_ms + (high_ms - low_ms) * (size - low) / (high - low)
    return times[-1] * size / timings[-1].bytes


def time_left(buckets: Sequence[int], sent: float, timings: Sequence[LinkTiming] = ()) -> float:
    """The share of the all-reduces' time that is left if they send this share of their bytes."""
    before_ms, after_ms = (
        sum(all_reduce_ms(timings or _USUAL_LINK, share * size) for size in buckets)
        for share in (1.0, sent)
    )
    # A link that is rate-limited lets a short burst through, but not one in every step.
    return max(after_ms / before_ms, sent)


def exposed_ms(
    buckets: Sequence[int], timings: Sequence[LinkTiming], backward_ms: float, shares_cores: bool
) -> float:
    """What the all-reduces add to a backward pass that yields its bytes at an even pace.

    With `shares_cores`, the CPU time of a transfer is taken from the compute that would hide it.
    """
    total, end_ms, moving_ms = sum(buckets), 0.0, 0.0
    for size, ready in zip(buckets, accumulate(buckets), strict=True):
        ms = all_reduce_ms(timings, size)
        end_ms = max(end_ms, backward_ms * ready / total) + ms
        moving_ms += ms
    after_ms = end_ms - backward_ms
    return after_ms + (moving_ms - after_ms) * timings[-1].cpu_share * shares_cores


def best_cap(
    gradient_bytes: Sequence[int],
    timings: Sequence[LinkTiming],
    backward_ms: float,
    shares_cores: bool,
) -> tuple[float, float]:
    """The bucket size in MiB, and what it leaves exposed."""
    layouts = {cap: bucket_layout(gradient_bytes, cap) for cap in CAPS_MB}
    fewest = min(map(len, layouts.values()))
    costs = {
        cap: exposed_ms(buckets, timings, backward_ms, shares_cores)
        for cap, buckets in layouts.items()
        if len(buckets) <= max(MOST_BUCKETS, fewest)
    }
    return min(costs.items(), key=lambda item: item[1])
