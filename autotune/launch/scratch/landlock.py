"""Has the Linux kernel refuse every write outside a few paths, for good and for all children."""

import ctypes
import errno
import os
import posix
import struct
import sys
from collections.abc import Iterable
from stat import S_ISDIR

# From linux/landlock.h. The system calls have these numbers on every architecture.
CREATE_RULESET, ADD_RULE, RESTRICT_SELF = 444, 445, 446
ASK_VERSION = RULE_PATH_BENEATH = 1
WRITE_FILE, REMOVE_DIR, REMOVE_FILE = 1 << 1, 1 << 4, 1 << 5
MAKE_DIR, MAKE_REG, MAKE_FIFO, MAKE_SYM = 1 << 7, 1 << 8, 1 << 10, 1 << 12
REFER, TRUNCATE = 1 << 13, 1 << 14
PR_SET_NO_NEW_PRIVS = 38
# Some of conda's Pythons lack `os.O_PATH`. Opening a pipe in any other way waits for a writer.
O_PATH = 0o10000000

# Making sockets and device nodes stays free: it overwrites nothing, and drivers do it.
CHANGES = WRITE_FILE | REMOVE_DIR | REMOVE_FILE | MAKE_DIR | MAKE_REG | MAKE_FIFO | MAKE_SYM | REFER


def version() -> int:
    """The Landlock version, or an `OSError` that says why it cannot be used."""
    if sys.platform != "linux":
        raise OSError(errno.ENOSYS, "Landlock exists only on Linux")
    try:
        found = _call("syscall", CREATE_RULESET, 0, 0, ASK_VERSION)
    except OSError as error:
        raise OSError(error.errno, "this kernel does not offer Landlock") from None
    if found < 2:
        # Version 1 refuses every rename from one folder to another, even in the scratch layer.
        raise OSError(errno.ENOSYS, "Landlock needs Linux 5.19 or newer")
    return found


def restrict(writable: Iterable[str]) -> None:
    handled = CHANGES | (TRUNCATE if version() >= 3 else 0)
    ruleset = _call("syscall", CREATE_RULESET, struct.pack("=Q", handled), 8, 0)
    try:
        for path in writable:
            _allow(ruleset, path, handled)
        try:
            _call("syscall", RESTRICT_SELF, ruleset, 0)
        except PermissionError:
            _call("prctl", PR_SET_NO_NEW_PRIVS, 1, 0, 0, 0)
            _call("syscall", RESTRICT_SELF, ruleset, 0)
    finally:
        posix.close(ruleset)


def _allow(ruleset: int, path: str, access: int) -> None:
    try:
        descriptor = posix.open(path, O_PATH)
    except (FileNotFoundError, PermissionError):
        return
    try:
        if not S_ISDIR(posix.fstat(descriptor).st_mode):
            access &= WRITE_FILE | TRUNCATE
        rule = struct.pack("=Qi", access, descriptor)
        _call("syscall", ADD_RULE, ruleset, RULE_PATH_BENEATH, rule, 0)
    finally:
        posix.close(descriptor)


def _call(function: str, *args: int | bytes) -> int:
    call = getattr(ctypes.CDLL(None, use_errno=True), function)
    result: int = call(*(ctypes.c_long(arg) if isinstance(arg, int) else arg for arg in args))
    if result < 0:
        raise OSError(ctypes.get_errno(), os.strerror(ctypes.get_errno()))
    return result
