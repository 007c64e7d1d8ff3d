"""Creates and removes the folders that hold scratch files, and sweeps up abandoned ones."""

import fcntl
import os
import re
import zlib
from contextlib import suppress

from .layout import Layout, files_of, owner_of, staging_of

NAME = re.compile(r"\.autotune-[0-9a-f]{6}-[0-9a-f]{8}")
MAX_MIRRORED = 20_000


def new_name() -> str:
    # Locks may not reach across hosts, so each host sweeps only the roots that bear its mark.
    host = zlib.crc32(os.uname().nodename.encode()) & 0xFFFFFF
    return f".autotune-{host:06x}-{os.urandom(4).hex()}"


def create(root: str) -> int:
    """Make a root, or join one that another process is making. Returns what `hold` does."""
    with suppress(FileExistsError):
        os.mkdir(root, 0o700)
    if os.lstat(root).st_uid != os.geteuid() and not os.access(root, os.W_OK):
        raise PermissionError(f"{root} belongs to another user")
    for folder in (files_of(root), staging_of(root)):
        os.makedirs(folder, exist_ok=True)
    # The owner file appears locked, or a sweep could take the root for abandoned.
    draft = f"{staging_of(root)}/owner-{os.getpid()}"
    lock = _lock(os.open(draft, os.O_RDWR | os.O_CREAT, 0o600))
    if os.path.exists(owner_of(root)):
        os.close(lock)
        return hold(root)
    os.rename(draft, owner_of(root))
    return lock


def hold(root: str) -> int:
    """A descriptor that keeps sweeps away from the root while it is open."""
    return _lock(os.open(owner_of(root), os.O_RDONLY))


def furnish(layout: Layout) -> None:
    """Make the bookkeeping and the job's own temporary folder.

    That folder links to all that is in the user's, since data is often staged in $TMPDIR.
    """
    os.makedirs(layout.state, exist_ok=True)
    os.makedirs(layout.temp, exist_ok=True)
    with suppress(OSError):
        for name in os.listdir(layout.user_temp)[:MAX_MIRRORED]:
            if not NAME.fullmatch(name):
                with suppress(FileExistsError):
                    os.symlink(f"{layout.user_temp}/{name}", f"{layout.temp}/{name}")


def sweep(beside: str) -> None:
    """Remove this host's and this user's roots, next to the given one, that nobody holds."""
    folder, own = os.path.split(beside)
    try:
        names = os.listdir(folder)
    except OSError:
        return
    for name in names:
        if NAME.fullmatch(name) and name != own and name[:-8] == own[:-8]:
            with suppress(OSError):
                _remove_if_abandoned(os.path.join(folder, name))


def remove(root: str) -> None:
    import shutil

    # The owner file goes last: a removal that is cut short is finished by the next sweep.
    with suppress(OSError):
        for entry in list(os.scandir(root)):
            if entry.is_dir(follow_symlinks=False):
                shutil.rmtree(entry.path, ignore_errors=True)
    for folder, children, _ in os.walk(root):  # What is left, the script made read-only.
        for child in children:
            if not os.path.islink(path := os.path.join(folder, child)):
                with suppress(OSError):
                    os.chmod(path, 0o700)
    shutil.rmtree(root, ignore_errors=True)


def _remove_if_abandoned(root: str) -> None:
    if os.path.islink(root) or os.lstat(root).st_uid != os.geteuid():
        return
    with open(owner_of(root), "r+b") as owner:
        fcntl.flock(owner, fcntl.LOCK_EX | fcntl.LOCK_NB)
        remove(root)


def _lock(descriptor: int) -> int:
    with suppress(OSError):  # Without locks, a sweep's own attempt fails too.
        fcntl.flock(descriptor, fcntl.LOCK_SH)
    return descriptor
