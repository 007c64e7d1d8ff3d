"""Finds the lines that only start the training, such as `trainer.fit()`."""

import sys
import traceback
from types import CodeType

from ..runtime.events import Call
from .places import Line, entry_lines


class EntryFinder:
    """They hold a fetch or a forward pass and the backward pass after it, all in one call."""

    def __init__(self) -> None:
        self._open: set[tuple[CodeType, int, Line]] = set()

    def began(self, call: Call) -> None:
        calls = {
            (frame.f_code, frame.f_lasti, (frame.f_code.co_filename, line))
            for frame, line in traceback.walk_stack(sys._getframe())
        }
        if call.phase == "backward":
            entry_lines.update(line for _, _, line in calls & self._open)
            self._open.clear()
        else:
            self._open |= calls
