"""Tells the script's own lines from those of its libraries, and names them."""

import linecache
import os
import sysconfig
from types import FrameType

_LIBRARIES = ("<", *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})
# Also those of a user, of the system or of another environment, which a virtual one may see.
_PACKAGE_FOLDERS = f"{os.sep}site-packages{os.sep}", f"{os.sep}dist-packages{os.sep}"


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES) or any(each in file for each in _PACKAGE_FOLDERS)


def line_of(frame: FrameType) -> int:
    """Some instructions, such as a loop's jump back, have no line. They get the one before."""
    # Read once each: another thread's frame moves on.
    line: int | None = frame.f_lineno
    if line is not None:
        return line
    code, offset = frame.f_code, frame.f_lasti
    earlier = [each for start, _, each in code.co_lines() if each and start <= offset]
    return earlier[-1] if earlier else code.co_firstlineno


def place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def place_and_code(file: str, line: int) -> str:
    return f"{place(file, line)} {linecache.getline(file, line).strip()}"
