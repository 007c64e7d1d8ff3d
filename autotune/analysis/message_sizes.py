"""Sorts a collective's calls by size, since small messages are slow on any link."""

from collections import defaultdict
from collections.abc import Iterable

from ..reports.summary import SizeClass


def size_classes(
    calls: Iterable[tuple[int | None, float]], steps: int, bus_factor: float | None
) -> list[SizeClass]:
    """From each call's bytes and the time they took to move. A class spans a factor of two."""
    classes = defaultdict(list)
    for size, ms in calls:
        if size:
            classes[size.bit_length()].append((size, ms))
    found = []
    for _, members in sorted(classes.items()):
        sizes, times_ms = map(sum, zip(*members, strict=True))
        found.append(
            SizeClass(
                bytes=sizes / len(members),
                count=len(members) / steps,
                ms=times_ms / len(members),
                bus_gb_per_s=sizes * bus_factor / times_ms / 1e6
                if bus_factor and times_ms
                else None,
            )
        )
    return found
