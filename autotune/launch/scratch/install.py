"""Puts the scratch layer between this process and its files."""

from ...probes.runtime.file_builtins import replace_builtins
from . import libraries, trackers
from .calls import Calls
from .layout import Layout


def install(layout: Layout) -> None:
    calls = Calls(layout)
    replace_builtins(calls.table(), calls.open_file, calls.opener)
    libraries.install(calls, layout)
    trackers.install(layout)
