"""Reads a finished job's layer, and says what the user should know about it."""

import os
import re
import shlex
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from . import journal
from .layout import Layout, files_of, is_within, nearest_existing
from .placement import mount_of

NOT_DATA = re.compile(
    r"ckpt|checkpoint|snapshot|model|weights|optim|best|last|latest|state|epoch|step|config"
    r"|hparams|metrics|tfevents|\.(safetensors|distcp|metadata|log|lock|ya?ml|py)$",
    re.IGNORECASE,
)
MAX_NAMED_COPIES = 3
MIN_DATA_BYTES = 64 * 1024
MIN_TIMED_BYTES = 1024 * 1024


@dataclass(frozen=True)
class ScratchReport:
    redirected: list[Path]
    """What the job left written or deleted, by the names that it used."""
    redirected_bytes: int
    kernel_enforced: bool
    notes: list[str]
    """Whole sentences, for the user."""


def build_report(layout: Layout) -> ScratchReport:
    events = journal.read(layout)
    by_root = {root: dict(_changes(files_of(root), "")) for root in layout.roots}
    sizes = {path: size for changes in by_root.values() for path, size in changes.items()}
    enforced = bool(events[journal.CONFINED]) and not events[journal.UNCONFINED]
    notes = list(_data_notes(events[journal.READ_BACK], sizes))
    notes += [
        f"{path} is large, and is copied on every run because the script moves it or opens it for "
        'writing. If it is only read, open it read-only (`mode="r"` for `numpy.memmap`).'
        for path in events[journal.LARGE_COPY][:MAX_NAMED_COPIES]
    ]
    for root, changes in by_root.items():
        notes += _other_disk_notes(root, changes)
    if not enforced:
        reason = "".join(f" ({reason})" for reason in events[journal.UNCONFINED][:1])
        if layout.library and not events[journal.NOT_PRELOADED]:
            notes.append(
                f"Landlock was not in use{reason}. File changes were redirected, but a statically "
                "linked program or a raw system call could write for real."
            )
        else:
            notes.append(
                f"Only file changes made through Python were redirected{reason}: other programs, "
                "and C code that opens files by itself, could write for real."
            )
    return ScratchReport(sorted(map(Path, sizes)), sum(sizes.values()), enforced, notes)


def _changes(tree: str, folder: str) -> Iterator[tuple[str, int]]:
    """Each changed path with its size. A new folder counts only if it is empty."""
    with suppress(OSError):
        entries = list(os.scandir(tree + folder))
        if not entries and folder and not os.path.isdir(folder):
            yield folder, 0
        for entry in entries:
            path = f"{folder}/{entry.name}"
            if not entry.is_dir(follow_symlinks=False):
                yield path, 0 if entry.is_symlink() else entry.stat().st_size
            elif entry.name != "__pycache__":
                yield from _changes(tree, path)


def _data_notes(read_back: list[str], sizes: dict[str, int]) -> Iterator[str]:
    """New files that the job read again, and that do not look like its checkpoints, are data."""
    working = os.getcwd()
    places = {
        _new_ancestor(path, working)
        for path in read_back
        if not NOT_DATA.search(os.path.relpath(path, os.path.commonpath([path, working])))
    }
    for place in sorted(places):
        size = sum(size for path, size in sizes.items() if is_within(path, place))
        if size >= MIN_DATA_BYTES:
            name = os.path.relpath(place) if is_within(place, working) else place
            yield (
                f"The script seems to download or build its data in {name} ({size / 1e6:.1f} MB), "
                "which is thrown away after every run. To keep it, add "
                f"`--allow-write {shlex.quote(name)}`."
            )


def _new_ancestor(path: str, working: str) -> str:
    """What to allow so that a new file is kept, and nothing that the user has is put at risk."""
    existing = nearest_existing(os.path.dirname(path))
    if existing != working and os.path.isdir(existing) and not os.listdir(existing):
        return existing
    return os.path.join(existing, os.path.relpath(path, existing).split("/")[0])


def _other_disk_notes(root: str, changes: dict[str, int]) -> list[str]:
    own = mount_of(root)
    large = (path for path, size in changes.items() if size >= MIN_TIMED_BYTES)
    mounts = {mount_of(nearest_existing(folder)) for folder in set(map(os.path.dirname, large))}
    return [
        f"Files meant for {mount} were written to {own} instead, so the time spent saving them "
        "may differ from a real run's."
        for mount in sorted(mounts - {own})
    ]
