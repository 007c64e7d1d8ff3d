"""Tells the script's own lines from those of its libraries, and names them."""

import linecache
import os
import sysconfig

_LIBRARIES = ("<", *{sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib")})


def is_installed(file: str) -> bool:
    return file.startswith(_LIBRARIES)


def place(file: str, line: int) -> str:
    return f"{os.path.basename(file)}:{line}"


def place_and_code(file: str, line: int) -> str:
    return f"{place(file, line)} {linecache.getline(file, line).strip()}"
