"""How much of a process's growth is memory that it has freed, and that glibc's malloc still has."""

import ctypes

# `mallinfo` walks the free lists, which is too slow for every step.
_BYTES_BETWEEN_READINGS = 8 << 20


class _Mallinfo(ctypes.Structure):
    _fields_ = (("_before", ctypes.c_int * 8), ("fordblks", ctypes.c_int), ("_", ctypes.c_int))


class Fragmentation:
    def __init__(self, size: int) -> None:
        # Not `mallinfo2`, which glibc lacks before 2.33.
        self._mallinfo = getattr(ctypes.CDLL(None), "mallinfo", None)
        if self._mallinfo:
            self._mallinfo.restype = _Mallinfo
        self._size, self._grown, self._freed = size, 0, 0
        self._free: int | None = None

    def note(self, size: int) -> None:
        """The process's size at the end of a step."""
        if size - self._size < _BYTES_BETWEEN_READINGS or not self._mallinfo:
            return
        free = self._mallinfo().fordblks
        if self._free is not None:
            self._grown += size - self._size
            # The count wraps at 32 bits.
            self._freed += ctypes.c_int(free - self._free).value
        self._size, self._free = size, free

    @property
    def share(self) -> float | None:
        return min(max(self._freed / self._grown, 0), 1) if self._grown else None
