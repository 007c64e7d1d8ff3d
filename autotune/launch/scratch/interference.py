"""Recognises a failure that the layer has caused, in code that it cannot redirect."""

import json
import os
import re
import shlex
from collections.abc import Iterator
from stat import S_ISDIR

from . import journal, preload
from .failed_call import DENIED, NOT_FOUND, FailedCall, lines_about_files
from .layout import Layout, is_within, nearest_existing
from .view import Place, View

_QUOTED = re.compile(r"""(?<!\w)['"`\u2018]([^'"`\u2019\n]+)['"`\u2019](?!\w)""")
_BEFORE_REASON = re.compile(
    r"([^\s'\"\u2019]+): (?:permission denied|no such file|directory nonexistent)", re.IGNORECASE
)
_WITH_SLASH = re.compile(r"(?<![\w'\"`\u2018/.~-])[\w.~-]*/[^\s'\",:;()]+")
_WRITES = re.compile(r"save|write|dump|export|serialize", re.IGNORECASE)
_READS = re.compile(r"load|read|from_", re.IGNORECASE)
_CANNOT_EXECUTE = re.compile(r"in _execute_child|status 126")


class Interference:
    """Judges errors against a finished job's layer, before that is removed."""

    def __init__(self, layout: Layout) -> None:
        self._view = View(layout)
        events = journal.read(layout)
        self._confined = bool(events[journal.CONFINED])
        self._preloaded = bool(layout.library) and not events[journal.NOT_PRELOADED]
        self._missing = set(events[journal.MISSING])
        self._calls = [FailedCall(*json.loads(each)) for each in events[journal.FAILED_CALL]]

    def explain(self, error: str, context: str) -> str | None:
        """A sentence without its full stop, or None if the error is the script's own."""
        unknown = FailedCall("", lines_about_files(error), os.getcwd(), "", [])
        call = next((each for each in self._calls if each.error and each.error in error), unknown)
        message = call.message
        names = list(_paths_in(message)) or [
            name for name in call.arguments if "/" in name or "." in name or os.path.exists(name)
        ]
        places = list(self._places(names, call.working_folder))
        if DENIED.search(message) and self._confined and not _CANNOT_EXECUTE.search(context):
            if refused := next(filter(self._was_refused, places), None):
                return self._advice("the kernel refused a write to", refused)
            if not names and call is not unknown:
                return (
                    "If the script works on its own, autotune's file protection is the likely "
                    "cause: add `--allow-write PATH` for the folder that this call writes to"
                )
        if NOT_FOUND.search(message) and (hidden := self._out_of_sight(places, call.function)):
            return self._advice("native code looked outside the scratch layer for", hidden)
        return None

    def _places(self, names: list[str], working_folder: str) -> Iterator[Place]:
        for name in names:
            try:
                place, _ = self._view.locate(os.path.join(working_folder, name))
            except (OSError, ValueError):
                continue
            if not place.allowed:
                yield place

    def _was_refused(self, place: Place) -> bool:
        """Whether the user's own permissions would have let it pass."""
        return os.access(nearest_existing(place.path or "/"), os.R_OK | os.W_OK)

    def _out_of_sight(self, places: list[Place], function: str) -> Place | None:
        """A place that the layer has, or has the folder for, and the real disk has not."""
        absent = [place for place in places if not place.mode]
        if absent:
            looked_up = _READS.search(function) or any(p.path in self._missing for p in absent)
            if looked_up and not _WRITES.search(function):
                return None
            return next((p for p in absent if not os.path.isdir(os.path.dirname(p.path))), None)
        for place in places:
            lacks_entry = any(os.path.dirname(path) == place.path for path in self._missing)
            if not place.lower_mode and not (lacks_entry and _READS.search(function)):
                return place
        return None

    def _advice(self, what: str, place: Place) -> str:
        folder = _folder_to_allow(place)
        name = shlex.quote(_short(folder))
        remedy = f"add `--allow-write {name}`"
        if not os.path.exists(folder):
            remedy = f"run `mkdir -p {name}` and {remedy}"
        advice = (
            f"autotune's file protection is the likely cause: {what} {_short(place.path)}. "
            f"To let the script really write there, {remedy}"
        )
        if not self._preloaded:
            advice += f". To have native code redirected instead, {preload.HOW_TO_BUILD}"
        return advice


def _paths_in(message: str) -> Iterator[str]:
    for line in message.splitlines():
        found = _QUOTED.findall(line) + _BEFORE_REASON.findall(line) + _WITH_SLASH.findall(line)
        # `SomeError: Permission denied` names no path.
        yield from (name for name in found if not re.search(r"(Error|Exception)$", name))


def _folder_to_allow(place: Place) -> str:
    """Writers make files beside their target, so the file alone would not do."""
    folder = place.path if S_ISDIR(place.mode) else os.path.dirname(place.path)
    existing = nearest_existing(folder)
    if existing == folder:
        # Never suggest opening the whole project for the sake of one file that it has.
        return place.path if folder == os.getcwd() and place.lower_mode else folder
    return os.path.join(existing, os.path.relpath(folder, existing).split("/")[0])


def _short(path: str) -> str:
    return os.path.relpath(path) if is_within(path, os.getcwd()) else path
