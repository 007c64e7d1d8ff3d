"""Where results go."""

import itertools
import time
from pathlib import Path

from .errors import UsageError

RUNS = Path("autotune-runs")


def check_unused(output: Path | None) -> None:
    if output is not None and output.is_dir() and any(output.iterdir()):
        raise UsageError(f"the output folder {output} is not empty: name a new one")


def new_folder(output: Path | None, name: str) -> Path:
    """Create the folder that the user named, which must be empty, or a new one under `RUNS`."""
    try:
        if output is not None:
            check_unused(output)
            output.mkdir(parents=True, exist_ok=True)
            return output
        RUNS.mkdir(exist_ok=True)
        stem = f"{time.strftime('%Y%m%d-%H%M%S')}-{name}"
        for attempt in itertools.count(1):
            folder = RUNS / (stem if attempt == 1 else f"{stem}-{attempt}")
            try:
                folder.mkdir()
            except FileExistsError:
                continue
            return folder
    except OSError as error:
        raise UsageError(f"cannot create {error.filename}: {error.strerror}") from None
    raise AssertionError
