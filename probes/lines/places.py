"""Picks the one line of a stack to which its time is charged."""

import functools
import linecache
import os
import sys
from types import FrameType
from typing import Literal

from ..records import Place
from ..runtime.frames import is_installed, line_of

# A file and a line in it.
Line = tuple[str, int]
Origin = Literal["script", "library", "torch", "plumbing"]

_OURS = __name__.partition(".")[0]
_PLUMBING = {_OURS, "accelerate", *sys.stdlib_module_names}

# Lines that run a whole step in one call, and so say nothing of where its time goes.
entry_lines: set[Line] = set()


@functools.cache
def _origin(file: str, module: str) -> Origin:
    package = module.partition(".")[0]
    if package == "torch":
        return "torch"
    if not (package == _OURS or is_installed(file)):
        return "plumbing" if _is_generated(file) else "script"
    return "plumbing" if package in _PLUMBING or file.startswith("<") else "library"


def _is_generated(file: str) -> bool:
    """Libraries write code into the temporary folder. A project there is on the import path."""
    temp = os.path.abspath(os.environ.get("TMPDIR") or "/tmp") + os.sep
    roots = (os.path.abspath(each) + os.sep for each in (os.curdir, *sys.path))
    projects = tuple(each for each in roots if each.startswith(temp))
    return file.startswith(temp) and not file.startswith(projects)


def module_of(frame: FrameType) -> str:
    return str(frame.f_globals.get("__name__"))


def origin_of(frame: FrameType) -> Origin:
    return _origin(frame.f_code.co_filename, module_of(frame))


def charged_frame(frame: FrameType | None, outermost: FrameType | None = None) -> FrameType | None:
    """The innermost of the script's own or, if that only starts the training, of a library's."""
    library = None
    while frame is not None and frame is not outermost:
        origin = origin_of(frame)
        if origin == "script":
            starts = library and (frame.f_code.co_filename, line_of(frame)) in entry_lines
            return library if starts else frame
        if origin == "library":
            library = library or frame
        frame = frame.f_back
    return library


def charged_line(frame: FrameType | None, outermost: FrameType | None = None) -> Line | None:
    found = charged_frame(frame, outermost)
    return found and (found.f_code.co_filename, line_of(found))


def current_line() -> Line | None:
    return charged_line(sys._getframe(1))


def nearest_to_script(line: Line | None, outer: Line | None) -> Line | None:
    """The first, unless it is a library's and the second is the script's own."""
    own = (each for each in (line, outer) if each and _origin(each[0], "") == "script")
    return next(own, line or outer)


def where(line: Line) -> str:
    path = os.path.abspath(line[0])
    return f"{path.removeprefix(os.getcwd() + os.sep)}:{line[1]}"


def place_of(line: Line, module: str | None = None) -> Place:
    return Place(where(line), linecache.getline(*line).strip(), module)
