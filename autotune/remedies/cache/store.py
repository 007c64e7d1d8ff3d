"""One table of bytes for all the processes of a job on a node, in memory or on disk.

It is a file without a name, so the kernel frees it when its last holder ends, however that ends,
and no other user can open it. Others reach it through its holder's entry in /proc.
"""

import contextlib
import ctypes
import fcntl
import os
import posix
import shutil
import socket
import struct
import tempfile
import time
import weakref
import zlib
from collections.abc import Iterator
from typing import Any, Literal

from ..node import POLL_S, free_memory_bytes, job_name

Where = Literal["memory", "disk"]

# The file: this header, a table of buckets, and entries. A bucket leads to its newest entry, and
# each entry to the one before it.
_HEADER = struct.Struct("<QQ?")  # The limit, the end of the entries, and whether one did not fit.
_ENTRY = struct.Struct("<16sQQI")  # The key, the older entry, and the value's size and checksum.
_OFFSET = struct.Struct("<Q")
_TABLE = 64
_CLOSE_ON_EXEC = 1
_BYTES_PER_BUCKET, _MOST_BUCKETS = 4096, 1 << 20
_ATTEMPTS = 100


class Store:
    """Keys have 16 bytes. A value that cannot be written or read whole is simply not there.

    Nothing is mapped, so a full disk is an error and not a signal. Readers take no lock.
    """

    def __init__(self, file: int) -> None:
        self._file = file
        weakref.finalize(self, os.close, file).atexit = False
        self.limit = self._header()[0]
        self._buckets = _buckets(self.limit)

    def __reduce__(self) -> tuple[Any, ...]:
        return _reopen, (f"/proc/{os.getpid()}/fd/{self._file}", os.fstat(self._file).st_ino)

    @property
    def full(self) -> bool:
        return self._header()[2]

    @property
    def used_bytes(self) -> int:
        return self._header()[1] - _first_entry(self.limit)

    def get(self, key: bytes) -> bytes | None:
        with contextlib.suppress(OSError, OverflowError, struct.error):
            (offset,) = _OFFSET.unpack(os.pread(self._file, _OFFSET.size, self._bucket(key)))
            while offset:
                entry = os.pread(self._file, _ENTRY.size, offset)
                found, older, size, checksum = _ENTRY.unpack(entry)
                if found == key and size <= self.limit:
                    value = os.pread(self._file, size, offset + _ENTRY.size)
                    return value if zlib.crc32(value, zlib.crc32(key)) == checksum else None
                offset = older if older < offset else 0
        return None

    def put(self, key: bytes, value: bytes, beyond_limit: bool = False) -> None:
        checksum, size = zlib.crc32(value, zlib.crc32(key)), _ENTRY.size + len(value)
        with contextlib.suppress(OSError), self._locked():
            _, end, full = self._header()
            head = os.pread(self._file, _OFFSET.size, self._bucket(key))
            entry = _ENTRY.pack(key, int.from_bytes(head, "little"), len(value), checksum)
            written = 0
            if beyond_limit or not (full or end + size > self.limit):
                with contextlib.suppress(OSError):
                    written = os.pwritev(self._file, [entry, value], end)
            if written < size:
                os.pwrite(self._file, _HEADER.pack(self.limit, end, True), 0)
                return
            os.pwrite(self._file, _HEADER.pack(self.limit, end + size, full), 0)
            os.pwrite(self._file, _OFFSET.pack(end), self._bucket(key))

    def clear(self) -> None:
        with contextlib.suppress(OSError), self._locked():
            os.ftruncate(self._file, _TABLE)
            _begin(self._file, self.limit)

    def _header(self) -> tuple[int, int, bool]:
        return _HEADER.unpack(os.pread(self._file, _HEADER.size, 0))

    def _bucket(self, key: bytes) -> int:
        return _TABLE + _OFFSET.size * (int.from_bytes(key[:8]) % self._buckets)

    @contextlib.contextmanager
    def _locked(self) -> Iterator[None]:
        fcntl.lockf(self._file, fcntl.LOCK_EX)
        try:
            yield
        finally:
            fcntl.lockf(self._file, fcntl.LOCK_UN)


_stores: dict[str, Store] = {}
_claims: list[socket.socket] = []


def node_store(where: Where, limit: int | None = None, folder: str | None = None) -> Store:
    """The job's store on this node. The first process to ask makes it, and sets its limit.

    That process holds a socket with the job's name, through which the others learn who it is. If
    it cannot be reached, or is another user's, a process gets a store of its own.
    """
    name = f"autotune-cache-1-{job_name()}-{where}"
    if name not in _stores:
        store = _join(name) or _create(name, where, limit, folder)
        claim = socket.socket(socket.AF_UNIX)
        try:
            claim.bind(f"\0{name}")
            claim.listen(socket.SOMAXCONN)
            _claims.append(claim)
        except OSError:
            claim.close()
            for _ in range(_ATTEMPTS):
                if joined := _join(name):
                    store = joined
                    break
                time.sleep(POLL_S)
        _stores[name] = store
    return _stores[name]


def _create(name: str, where: Where, limit: int | None, folder: str | None) -> Store:
    if where == "memory":
        file = _memory_file(name)
        os.fchmod(file, 0o600)
        limit = free_memory_bytes() // 4 if limit is None else limit
    else:
        file, path = tempfile.mkstemp(prefix=name, dir=folder)
        os.remove(path)
        limit = shutil.disk_usage(os.path.dirname(path)).free // 2 if limit is None else limit
    try:
        _begin(file, limit)
    except OSError:
        os.close(file)
        raise
    return Store(file)


def _memory_file(name: str) -> int:
    """Some of conda's Pythons were built without `os.memfd_create`."""
    file: int = ctypes.CDLL(None, use_errno=True).memfd_create(name.encode(), _CLOSE_ON_EXEC)
    if file < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return file


def _join(name: str) -> Store | None:
    credentials = struct.Struct("iII")
    with contextlib.suppress(OSError), socket.socket(socket.AF_UNIX) as link:
        link.setblocking(False)
        link.connect(f"\0{name}")
        peer = link.getsockopt(socket.SOL_SOCKET, socket.SO_PEERCRED, credentials.size)
        pid, user, _ = credentials.unpack(peer)
        # Through `posix`: the scratch layer would follow these links to a path that is not there.
        for number in posix.listdir(f"/proc/{pid}/fd") if user == os.geteuid() else ():
            with contextlib.suppress(OSError):
                if name in posix.readlink(path := f"/proc/{pid}/fd/{number}"):
                    return _reopen(path, posix.stat(path).st_ino)
    return None


def _reopen(path: str, inode: int) -> Store:
    file = posix.open(path, os.O_RDWR | os.O_CLOEXEC)
    found = os.fstat(file)
    if (found.st_ino, found.st_uid, found.st_mode & 0o077) != (inode, os.geteuid(), 0):
        os.close(file)
        raise PermissionError(f"{path} is not this job's cache")
    return Store(file)


def _begin(file: int, limit: int) -> None:
    os.pwrite(file, _HEADER.pack(limit, _first_entry(limit), False), 0)
    os.ftruncate(file, _first_entry(limit))


def _buckets(limit: int) -> int:
    return min(limit // _BYTES_PER_BUCKET + 1, _MOST_BUCKETS)


def _first_entry(limit: int) -> int:
    return _TABLE + _OFFSET.size * _buckets(limit)
