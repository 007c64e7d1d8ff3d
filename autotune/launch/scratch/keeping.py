"""Moves what a finished job may keep from its layer to the real place. It only adds files."""

import errno
import os
import shutil
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from .layout import Layout
from .view import View, is_whiteout

EVERYTHING = ()


class Keep(NamedTuple):
    path: str
    entries: tuple[str, ...]
    """Keep each entry of that folder in which one of these patterns matches, or `EVERYTHING`."""


def keep(layout: Layout, wanted: Keep) -> None:
    try:
        place, _ = View(layout).locate(wanted.path, follow=False)
    except OSError:
        return
    # If the job has put a link on the way there, the path now leads to something else.
    if not place.changed or place.path != wanted.path:
        return
    upper, real = Path(place.upper), Path(place.path)
    if wanted.entries == EVERYTHING:
        _add(upper, real)
    elif not upper.is_symlink():
        matches = (match for pattern in wanted.entries for match in upper.glob(pattern))
        for name in {match.relative_to(upper).parts[0] for match in matches}:
            _add(upper / name, real / name)


def _add(source: Path, target: Path) -> None:
    if is_whiteout(str(source)):
        return
    if source.is_dir() and not source.is_symlink():
        if not os.path.lexists(target):
            target.mkdir(parents=True, exist_ok=True)
        if target.is_dir() and not target.is_symlink():
            for child in list(source.iterdir()):
                _add(child, target / child.name)
    elif not os.path.lexists(target) and (source.is_symlink() or source.is_file()):
        target.parent.mkdir(parents=True, exist_ok=True)
        _move(source, target)


def _move(source: Path, target: Path) -> None:
    try:
        source.rename(target)
    except OSError as error:
        if error.errno != errno.EXDEV:
            raise
        # Half a file under its final name would pass for a finished download.
        partial = target.with_name(f".autotune-partial-{os.getpid()}")
        try:
            shutil.copy2(source, partial, follow_symlinks=False)
            partial.rename(target)
        finally:
            with suppress(FileNotFoundError):
                partial.unlink()
        source.unlink()
