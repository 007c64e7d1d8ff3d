"""The small files through which a running job tells its supervisor how it is doing."""

import contextlib
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal, TypeVar

from .records import write_json

# What the supervisor has told the job. It is the same in all of its processes.
PLAN_VARIABLE = "AUTOTUNE_PLAN"
# The flags that a config has changed. A script may parse them, and then spawn the ranks.
REWRITTEN_VARIABLE = "AUTOTUNE_REWRITTEN_FLAGS"

Stage = Literal["starting", "warming up", "timing", "tracing", "comparing"]
Document = TypeVar("Document")


@dataclass
class Progress:
    stage: Stage = "starting"
    done: int = 0
    total: int | None = None
    # Many backward passes have gone by, and no update.
    lacks_optimizer: bool = False


@dataclass
class Failure:
    """An exception that ended one of the job's processes."""

    time: float
    rank: int | None
    # The exception's type and message, and the same with the traceback before it.
    error: str
    traceback: str
    # Set if a config key was declined.
    key: str | None = None
    reason: str | None = None


@dataclass
class Pulse:
    """How one rank stands. A thread of that rank writes it once every `beat_seconds`."""

    rank: int
    world_size: int
    host: str
    beat: int = 0
    updates: int = 0
    # The median of the latest steps, by the host's clock.
    step_s: float | None = None
    # Whether its script has ended, and whether it has written what it measured.
    ended: bool = False
    saved: bool = False
    # How long it has shown no sign of work. The rest is filled in once that is long.
    still_s: float = 0.0
    # The operation in which it waits for other ranks, and the script's line that it is on.
    waits_in: str | None = None
    line: str | None = None
    stack: list[str] = field(default_factory=list)
    # The unfinished collectives in torch's flight recorder, the oldest first.
    collectives: list[str] = field(default_factory=list)


def beat_seconds(world_size: int) -> float:
    """Longer for a large job, whose ranks may all write to one network disk."""
    return max(0.5, world_size / 200)


def folder_of(job_folder: Path) -> Path:
    return job_folder / "status"


def report_progress(folder: Path, progress: Progress) -> None:
    _write(folder, "progress.json", progress)


def read_progress(folder: Path) -> Progress:
    return next(iter(_read(folder, "progress.json", Progress)), Progress())


def report_failure(folder: Path, failure: Failure) -> None:
    # Process ids repeat from node to node.
    _write(folder, f"failure-{failure.rank}-{os.urandom(4).hex()}.json", failure)


def read_failures(folder: Path) -> list[Failure]:
    return sorted(_read(folder, "failure-*.json", Failure), key=lambda failure: failure.time)


def report_pulse(folder: Path, pulse: Pulse) -> None:
    _write(folder, f"pulse-{pulse.rank}.json", pulse)


def read_pulses(folder: Path) -> list[Pulse]:
    return sorted(_read(folder, "pulse-*.json", Pulse), key=lambda pulse: pulse.rank)


def mark(folder: Path, name: str) -> None:
    with contextlib.suppress(OSError):
        folder_of(folder).mkdir(parents=True, exist_ok=True)
        (folder_of(folder) / name).touch()


def marked(folder: Path, name: str) -> bool:
    return (folder_of(folder) / name).exists()


def mark_done(folder: Path, rank: int, world_size: int, name: str = "done") -> None:
    """Say that this rank has written all it will: by default, because we have stopped it."""
    mark(folder, f"{name}-{rank}-of-{world_size}")


def all_done(folder: Path, name: str = "done") -> bool:
    names = [path.name for path in folder_of(folder).glob(f"{name}-*")]
    return bool(names) and len(names) >= int(names[0].rpartition("-")[2])


def _write(folder: Path, name: str, document: object) -> None:
    # A full disk must not become an error in the script. The supervisor looks for one itself.
    with contextlib.suppress(OSError):
        write_json(folder_of(folder) / name, document)


def _read(folder: Path, pattern: str, kind: type[Document]) -> list[Document]:
    import msgspec  # Here, since every Python process of a job imports this module.

    found = []
    for path in folder_of(folder).glob(pattern):
        with contextlib.suppress(OSError, msgspec.DecodeError):
            found.append(msgspec.json.decode(path.read_bytes(), type=kind))
    return found
