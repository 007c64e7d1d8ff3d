"""What a job's processes tell the command line about the layer. native/journal.c writes it too."""

import os
import posix
from collections import defaultdict
from contextlib import suppress

from .layout import Layout

CONFINED = "confined"
UNCONFINED = "unconfined"
NOT_PRELOADED = "not preloaded"
READ_BACK = "read back"
LARGE_COPY = "large copy"
# The job looked for this in a folder of its own making, through the layer, and it was not there.
MISSING = "missing"
FAILED_CALL = "failed call"


def record(layout: Layout, event: str, detail: str = "") -> None:
    # A full disk must not fail the read or the start-up that is being recorded.
    with suppress(OSError):
        flags = posix.O_WRONLY | posix.O_CREAT | posix.O_APPEND
        descriptor = posix.open(f"{layout.state}/journal", flags, 0o600)
        try:
            posix.write(descriptor, os.fsencode(f"{event}\t{detail}\0"))
        finally:
            posix.close(descriptor)


def read(layout: Layout) -> defaultdict[str, list[str]]:
    """The details recorded for each event, in order."""
    events = defaultdict(list)
    with suppress(FileNotFoundError), open(f"{layout.state}/journal", "rb") as file:
        for entry in os.fsdecode(file.read()).split("\0")[:-1]:
            event, _, detail = entry.partition("\t")
            events[event].append(detail)
    return events
