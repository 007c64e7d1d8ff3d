"""Tells one place in the script from another, also where both call the same helper."""

import sys
import traceback
from types import CodeType

CallStack = tuple[tuple[CodeType, int], ...]


def call_stack() -> CallStack:
    return tuple((frame.f_code, line) for frame, line in traceback.walk_stack(sys._getframe(1)))
