"""What a job's processes tell the command line about the layer."""

import json
import posix
from contextlib import suppress

from .layout import Layout

CONFINED = "confined"
UNCONFINED = "unconfined"
READ_BACK = "read back"
LARGE_COPY = "large copy"


def record(layout: Layout, event: str, detail: str = "") -> None:
    # A full disk must not fail the read or the start-up that is being recorded.
    with suppress(OSError):
        flags = posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND
        descriptor = posix.open(f"{layout.state}/journal", flags, 0o600)
        try:
            posix.write(descriptor, json.dumps([event, detail]).encode() + b"\n")
        finally:
            posix.close(descriptor)


def read(layout: Layout) -> dict[str, list[str]]:
    """The details recorded for each event, in order."""
    events: dict[str, list[str]] = {CONFINED: [], UNCONFINED: [], READ_BACK: [], LARGE_COPY: []}
    with suppress(FileNotFoundError), open(f"{layout.state}/journal", "rb") as lines:
        for line in lines:
            with suppress(ValueError):
                event, detail = json.loads(line)
                events[event].append(detail)
    return events
