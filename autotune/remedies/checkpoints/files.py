"""How a checkpoint's bytes get into a file: atomically, and stored or deflated."""

import contextlib
import errno
import os
import stat
from collections import deque
from typing import IO, Any

from .. import private
from ..deflated_archive import Data, DeflatedArchive


class Output:
    """An open file. It keeps a failure for later: one inside torch's writer can abort Python."""

    def __init__(self, file: IO[bytes]) -> None:
        self._file: IO[bytes] | None = file
        self._position = 0
        self._error: OSError | None = None

    def write(self, data: Any) -> int:
        rest = memoryview(data).cast("B")
        size = len(rest)
        self._position += size
        try:
            while rest and self._file and not self._error:
                rest = rest[self._file.write(rest) :]
        except OSError as error:
            self._error = error.with_traceback(None)
        return size

    def tell(self) -> int:
        return self._position

    def flush(self) -> None:
        return

    def check(self) -> None:
        if self._error:
            raise self._error

    def commit(self) -> None:
        self.check()
        assert self._file is not None
        self._file.flush()

    def discard(self) -> None:
        self._file = None


class Replacement(Output):
    """A hidden file beside `path`, which takes its place once it is whole and on the disk."""

    def __init__(self, path: str, existing: os.stat_result | None) -> None:
        folder, name = os.path.split(path)
        self.path = path
        self.partial = os.path.join(folder, f".{name[:50]}.{os.urandom(4).hex()}.partial")
        mode = stat.S_IMODE(existing.st_mode) if existing else 0o666
        descriptor = os.open(self.partial, os.O_WRONLY | os.O_CREAT | os.O_EXCL, mode)
        # Without a buffer, which a forked child would write a second time.
        self._own = open(descriptor, "wb", buffering=0)  # noqa: SIM115
        super().__init__(self._own)
        if existing:
            with contextlib.suppress(OSError):  # Mounted buckets have neither groups nor modes.
                os.fchown(descriptor, -1, existing.st_gid)
            with contextlib.suppress(OSError):
                os.fchmod(descriptor, mode)

    def commit(self) -> None:
        self.check()
        _sync(self._own.fileno())
        self._own.close()
        os.replace(self.partial, self.path)
        with contextlib.suppress(PermissionError):
            folder = os.open(os.path.dirname(self.path), os.O_RDONLY)
            try:
                _sync(folder)
            finally:
                os.close(folder)

    def discard(self) -> None:
        super().discard()
        with contextlib.suppress(OSError):
            self._own.close()
        with contextlib.suppress(OSError):
            os.remove(self.partial)


def replacement_for(path: str | os.PathLike[str]) -> Replacement | None:
    """None where a rename would not do what writing to `path` does, or cannot be done."""
    if not os.path.basename(path):
        return None
    try:
        existing = os.stat(path)
    except FileNotFoundError:
        existing = None
    except OSError:
        return None
    real = os.path.realpath(path)
    if existing and not (_stands_alone(existing) and os.access(real, os.W_OK)):
        return None
    if existing and existing.st_dev != os.stat(os.path.dirname(real)).st_dev:
        return None  # The file itself is mounted, as into a container.
    try:
        return Replacement(real, existing)
    except OSError:
        return None


def _stands_alone(file: os.stat_result) -> bool:
    """An ordinary file of ours, which no other name and no open descriptor refers to."""
    if not stat.S_ISREG(file.st_mode) or file.st_nlink != 1 or file.st_uid != os.geteuid():
        return False
    for descriptor in os.listdir("/dev/fd"):
        with contextlib.suppress(OSError):
            if os.path.samestat(os.fstat(int(descriptor)), file):
                return False
    return True


def _sync(descriptor: int) -> None:
    try:
        os.fsync(descriptor)
    except OSError as error:
        if error.errno not in (errno.EINVAL, errno.ENOTSUP, errno.ENOSYS):
            raise


class CheckpointWriter:
    """A checkpoint on its way to `output`. `torch.save` takes it for an archive, or for a file.

    It holds copies of up to `room` bytes for `finish`. Beyond that it writes as it is given them.
    torch has pickled the object by then, so shared storages, views and devices are as in any save.
    """

    def __init__(self, output: Output, compress: bool, room: int = 0) -> None:
        self.output, self._compress, self._room = output, compress, room
        self._archive: Any = None
        self._held: deque[tuple[str | None, Data, int]] = deque()

    @property
    def is_archive(self) -> bool:
        return self._archive is not None

    @property
    def overflowed(self) -> bool:
        return self._room < 0

    def write_record(self, name: str, data: Data, size: int) -> None:
        if self._archive is None:
            # On the caller's thread, whose settings for checksums and alignment count.
            start = DeflatedArchive if self._compress else private.stock_archive
            self._archive = start(self.output)
        self._take(name, data, size)

    def write(self, data: Any) -> int:
        """The format from before torch 1.6 is a plain stream."""
        copy = bytes(data)
        self._take(None, copy, len(copy))
        return len(copy)

    def flush(self) -> None:
        return

    def finish(self) -> None:
        try:
            self._drain()
            if self._archive:
                self._archive.write_end_of_file()
            self.output.commit()
        except BaseException:
            self.discard()
            raise

    def discard(self) -> None:
        self._held.clear()
        self.output.discard()

    def _take(self, name: str | None, data: Data, size: int) -> None:
        self._room -= size
        if not (self.overflowed or isinstance(data, str | bytes)):
            data = data.clone()
        self._held.append((name, data, size))
        if self.overflowed:
            self._drain()

    def _drain(self) -> None:
        while self._held:
            name, data, size = self._held.popleft()
            if name is None:
                self.output.write(data)
            else:
                self._archive.write_record(name, data, size)
            self.output.check()
