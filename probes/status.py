"""The small files through which a running job tells its supervisor how it is doing."""

import json
import os
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from .records import write_json

Stage = Literal["starting", "warming up", "timing", "tracing", "comparing"]


@dataclass
class Progress:
    stage: Stage = "starting"
    done: int = 0
    total: int | None = None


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


def folder_of(job_folder: Path) -> Path:
    return job_folder / "status"


def report_progress(folder: Path, progress: Progress) -> None:
    write_json(folder_of(folder) / "progress.json", progress)


def read_progress(folder: Path) -> Progress:
    try:
        return Progress(**json.loads((folder_of(folder) / "progress.json").read_text()))
    except FileNotFoundError:
        return Progress()


def report_failure(folder: Path, failure: Failure) -> None:
    write_json(folder_of(folder) / f"failure-{os.getpid()}.json", failure)


def read_failures(folder: Path) -> list[Failure]:
    paths = folder_of(folder).glob("failure-*.json")
    return sorted((Failure(**json.loads(p.read_text())) for p in paths), key=lambda f: f.time)


def mark(folder: Path, name: str) -> None:
    folder_of(folder).mkdir(parents=True, exist_ok=True)
    (folder_of(folder) / name).touch()


def marked(folder: Path, name: str) -> bool:
    return (folder_of(folder) / name).exists()


def mark_done(folder: Path, rank: int, world_size: int) -> None:
    """Say that this rank has written all it will, and that we stopped it."""
    mark(folder, f"done-{rank}-of-{world_size}")


def all_done(folder: Path) -> bool:
    names = [path.name for path in folder_of(folder).glob("done-*")]
    return bool(names) and len(names) >= int(names[0].rpartition("-")[2])
