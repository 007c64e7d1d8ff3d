"""Copy-on-write: makes each change in the upper tree, and fails where the real one would."""

import errno
import fcntl
import os
import posix
from _thread import get_ident
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from stat import S_IMODE, S_ISDIR, S_ISLNK, S_ISREG

from . import journal
from .layout import is_within, staging_of
from .view import WHITEOUT, Place, View, failure, is_whiteout, mode_at

COPY_CHUNK_BYTES = 1 << 20
LARGE_COPY_BYTES = 128 << 20


class Changes:
    """Callers hold `locked()` from locating a place until they have changed it."""

    def __init__(self, view: View) -> None:
        self._view = view
        self._holder: tuple[int, int] | None = None

    @contextmanager
    def locked(self) -> Iterator[None]:
        me = (posix.getpid(), get_ident())
        if self._holder == me:  # A signal handler or a finaliser that writes.
            yield
            return
        lock = posix.open(f"{self._view.layout.state}/lock", os.O_RDWR | os.O_CREAT, 0o600)
        try:
            with suppress(OSError):  # Some cluster file systems have no locks.
                fcntl.flock(lock, fcntl.LOCK_EX)
            self._holder = me
            yield
        finally:
            self._holder = None
            # Closing is not enough: a child forked meanwhile shares the lock.
            with suppress(OSError):
                fcntl.flock(lock, fcntl.LOCK_UN)
            posix.close(lock)

    def prepare_file(self, place: Place, flags: int, mode: int) -> str:
        """Create or copy the file as `open` with these flags needs, and say where to open it."""
        if place.mode and flags & os.O_CREAT and flags & os.O_EXCL:
            raise failure(errno.EEXIST)
        if not place.mode:
            if not flags & os.O_CREAT:
                raise failure(errno.ENOENT)
            self._check_parent(place)
            staged = self._staged(place)
            posix.close(posix.open(staged, os.O_WRONLY | os.O_CREAT, mode | 0o600))
            self._publish(staged, place)
        elif not S_ISREG(place.mode):
            return place.physical
        elif not place.changed:
            _check_writable(place.path)
            self.copy_up(place, contents=not flags & os.O_TRUNC)
        return place.upper

    def copy_up(self, place: Place, contents: bool = True) -> str:
        """Give the upper tree its own version of a file, a link or (without entries) a folder."""
        if not place.mode:
            raise failure(errno.ENOENT)
        if S_ISDIR(place.mode):
            _make_folders(place.upper)
        elif not place.changed:
            staged = self._staged(place)
            if contents and posix.lstat(place.path).st_size >= LARGE_COPY_BYTES:
                journal.record(self._view.layout, journal.LARGE_COPY, place.path)
            _copy(place.path, staged, contents)
            self._publish(staged, place)
        return place.upper

    def vacate(self, place: Place) -> str:
        """Make room for a new entry, and say where to create it."""
        if place.mode:
            raise failure(errno.EEXIST)
        self._check_parent(place)
        _make_folders(os.path.dirname(place.upper))
        if place.changed:
            posix.unlink(place.upper)
        return place.upper

    def make_folder(self, place: Place, mode: int) -> None:
        posix.mkdir(self.vacate(place), mode)
        if S_ISDIR(place.lower_mode):
            _mask(place.upper, place.path)

    def remove(self, place: Place, folder: bool) -> None:
        if not place.mode:
            raise failure(errno.ENOENT)
        if S_ISDIR(place.mode) != folder:
            raise failure(errno.ENOTDIR if folder else errno.EISDIR)
        if folder and self._view.names(place):
            raise failure(errno.ENOTEMPTY)
        self._check_parent(place)
        if folder and place.changed:
            _remove_empty(place.upper)
        elif place.changed and not place.lower_mode:
            posix.unlink(place.upper)
        self._hide(place)

    def rename(self, source: Place, target: Place) -> None:
        if not source.mode:
            raise failure(errno.ENOENT)
        if source.path == target.path:
            return
        if is_within(target.path, source.path):
            raise failure(errno.EINVAL)
        if is_within(source.path, target.path):
            raise failure(errno.ENOTEMPTY)
        if target.mode and S_ISDIR(source.mode) != S_ISDIR(target.mode):
            raise failure(errno.ENOTDIR if S_ISDIR(source.mode) else errno.EISDIR)
        if S_ISDIR(target.mode) and self._view.names(target):
            raise failure(errno.ENOTEMPTY)
        if source.merged and any(
            is_within(path, source.path) for path in self._view.layout.allowed
        ):
            raise failure(errno.EBUSY)
        self._check_parent(source)
        self._check_parent(target)
        origin = source.path if source.allowed else self._copy_tree_up(source)
        destination = target.path if target.allowed else target.upper
        _make_folders(os.path.dirname(destination))
        if target.changed and S_ISDIR(source.mode):
            (_remove_empty if target.mode else posix.unlink)(destination)
        try:
            _move(origin, destination)
        except OSError:
            if target.changed and not mode_at(destination):
                self._hide(target)
            raise
        if S_ISDIR(source.mode):
            if source.merged and not source.allowed:
                _drop_whiteouts(destination)
            if S_ISDIR(target.lower_mode) and not target.allowed:
                _mask(destination, target.path)
        if not source.allowed:
            self._hide(source)

    def _copy_tree_up(self, place: Place) -> str:
        self.copy_up(place)
        if place.merged:
            for name in self._view.names(place):
                self._copy_tree_up(self._view.child(place, name))
        return place.upper

    def _hide(self, place: Place) -> None:
        if place.lower_mode:
            staged = self._staged(place)
            posix.symlink(WHITEOUT, staged)
            self._publish(staged, place)

    def _check_parent(self, place: Place) -> None:
        parent, _ = self._view.locate(os.path.dirname(place.path))
        _check_writable(parent.physical)

    def _staged(self, place: Place) -> str:
        return f"{staging_of(os.path.dirname(place.tree))}/{posix.urandom(8).hex()}"

    def _publish(self, staged: str, place: Place) -> None:
        _make_folders(os.path.dirname(place.upper))
        posix.rename(staged, place.upper)


def _check_writable(path: str) -> None:
    if not posix.access(path, os.W_OK):
        raise failure(errno.EROFS if posix.statvfs(path).f_flag & os.ST_RDONLY else errno.EACCES)


def _make_folders(path: str) -> None:
    if not mode_at(path):
        _make_folders(os.path.dirname(path))
        with suppress(FileExistsError):
            posix.mkdir(path)


def _copy(source: str, target: str, contents: bool = True) -> None:
    status = posix.lstat(source)
    if S_ISLNK(status.st_mode):
        posix.symlink(posix.readlink(source), target)
        return
    if not S_ISREG(status.st_mode):
        raise failure(errno.EPERM)
    with open(posix.open(target, os.O_WRONLY | os.O_CREAT | os.O_TRUNC, 0o600), "wb") as writer:
        if contents:
            with open(posix.open(source, os.O_RDONLY), "rb") as reader:
                while chunk := reader.read(COPY_CHUNK_BYTES):
                    writer.write(chunk)
    posix.chmod(target, S_IMODE(status.st_mode))
    posix.utime(target, ns=(status.st_atime_ns, status.st_mtime_ns))


def _move(source: str, target: str) -> None:
    """Rename, or copy where only the layer stands between two paths of one file system."""
    try:
        posix.rename(source, target)
    except OSError as error:
        # EACCES: the kernel lets the job write an allowed file, but not the folder around it.
        if error.errno not in (errno.EXDEV, errno.EACCES):
            raise
        if S_ISDIR(mode_at(source)):
            _make_folders(target)
            for name in posix.listdir(source):
                _move(f"{source}/{name}", f"{target}/{name}")
            posix.rmdir(source)
            return
        if mode_at(target) and (S_ISLNK(mode_at(target)) or S_ISLNK(mode_at(source))):
            posix.unlink(target)
        _copy(source, target)
        posix.unlink(source)


def _mask(upper: str, lower: str) -> None:
    """Hide all that lay in a deleted lower folder from the new one that takes its name."""
    for name in posix.listdir(lower):
        mode = mode_at(f"{upper}/{name}")
        if not mode:
            posix.symlink(WHITEOUT, f"{upper}/{name}")
        elif S_ISDIR(mode) and S_ISDIR(mode_at(f"{lower}/{name}")):
            _mask(f"{upper}/{name}", f"{lower}/{name}")


def _drop_whiteouts(folder: str) -> None:
    for entry in list(posix.scandir(folder)):
        if entry.is_dir(follow_symlinks=False):
            _drop_whiteouts(entry.path)
        elif entry.is_symlink() and is_whiteout(entry.path):
            posix.unlink(entry.path)


def _remove_empty(upper: str) -> None:
    _drop_whiteouts(upper)
    posix.rmdir(upper)
