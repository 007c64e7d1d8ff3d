"""Tells all processes of a job on this node which checkpoints are still being written.

Each has a small file in shared memory, locked by its writer, so that a kill ends the wait too. They
are reached through `posix`, which neither the scratch layer nor our own guard replaces.
"""

import contextlib
import fcntl
import os
import posix
import stat
import time
from collections.abc import Callable

from ...remedies.node import POLL_S, CheckpointFailed, job_name

# It exists only while it holds a notice, so most of the script's file calls pay one failed lookup.
_FOLDER = f"{'/dev/shm' if os.path.isdir('/dev/shm') else '/tmp'}/autotune-saves-{os.geteuid()}"
_WRITING, _WRITTEN, _FAILED = b"w", b"d", b"f"
_MOST_BYTES = 16384


class Notice:
    """Of one write in this process. Raises `OSError` if it cannot be put up."""

    def __init__(self, path: str, partial: str) -> None:
        self.path, self.state = path, _WRITING
        self.name = f"{job_name()}-{os.urandom(6).hex()}"
        # Before the file is there: opening and closing it in this process would drop its lock.
        _own[self.name] = self
        self._file = -1
        try:
            self._file = _create(self.name)
            # Unlike flock's, this lock does not pass to forked workers.
            fcntl.lockf(self._file, fcntl.LOCK_EX)
            os.write(self._file, b"\0".join((_WRITING, os.fsencode(path), os.fsencode(partial))))
        except OSError:
            self.withdraw()
            raise

    def ended(self, error: BaseException | None) -> None:
        self.state = _FAILED if error else _WRITTEN
        with contextlib.suppress(OSError):
            os.pwrite(self._file, self.state, 0)
        if not error:
            self.withdraw()

    def withdraw(self) -> None:
        _remove(self.name)
        if _own.pop(self.name, None) and self._file >= 0:
            os.close(self._file)


_own: dict[str, Notice] = {}
os.register_at_fork(after_in_child=_own.clear)


def _create(name: str) -> int:
    while True:
        with contextlib.suppress(FileExistsError):
            posix.mkdir(_FOLDER, 0o700)
        # Another process may have just taken the last notice away, and the folder with it.
        with contextlib.suppress(FileNotFoundError):
            found = posix.lstat(_FOLDER)
            if not stat.S_ISDIR(found.st_mode) or found.st_uid != os.geteuid():
                raise PermissionError(f"{_FOLDER} is not this user's folder")
            return posix.open(f"{_FOLDER}/{name}", os.O_RDWR | os.O_CREAT | os.O_EXCL, 0o600)


def _remove(name: str) -> None:
    with contextlib.suppress(OSError):
        posix.unlink(f"{_FOLDER}/{name}")
        posix.rmdir(_FOLDER)


def names() -> list[str]:
    """Of the notices of all this user's jobs. Nearly always there are none."""
    try:
        return posix.listdir(_FOLDER) or [*_own]
    except OSError:
        return [*_own]


def wait_for(listed: list[str], concerns: Callable[[str], bool]) -> None:
    """Wait for this job's checkpoints whose path is of concern. Raise if one was not written."""
    ours = job_name()
    for notice in list(_own.values()):
        if concerns(notice.path):
            while notice.state == _WRITING:
                time.sleep(POLL_S)
            if notice.state == _FAILED:
                raise CheckpointFailed(notice.path)
    for name in listed:
        if name.startswith(ours):
            _visit(name, concerns)


def forget_failures() -> None:
    for notice in list(_own.values()):
        if notice.state == _FAILED:
            notice.withdraw()


def sweep() -> None:
    """Remove the partial files of writers that were killed."""
    for name in names():
        _visit(name, lambda path: False)


def _visit(name: str, concerns: Callable[[str], bool]) -> None:
    if name in _own:
        return
    try:
        file = posix.open(f"{_FOLDER}/{name}", os.O_RDONLY | os.O_NOFOLLOW | os.O_NONBLOCK)
    except OSError:
        return
    try:
        if os.fstat(file).st_uid == os.geteuid():
            _follow(name, file, concerns)
    finally:
        os.close(file)


def _follow(name: str, file: int, concerns: Callable[[str], bool]) -> None:
    fields = os.pread(file, _MOST_BYTES, 0).split(b"\0")
    if len(fields) != 3:
        return  # Its `torch.save` has not returned yet.
    path, partial = map(os.fsdecode, fields[1:])
    if not _is_held(file):
        with contextlib.suppress(OSError):
            posix.unlink(partial)
        _remove(name)
    elif concerns(path):
        while _is_held(file) and os.pread(file, 1, 0) == _WRITING:
            time.sleep(POLL_S)
        if os.pread(file, 1, 0) != _WRITTEN:
            raise CheckpointFailed(path, "its write has failed in another process")


def _is_held(file: int) -> bool:
    try:
        fcntl.lockf(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
    except OSError:
        return True
    return False
