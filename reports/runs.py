"""Finds output folders, and reads the document that each one holds."""

import functools
import os
import re
from collections import deque
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from msgspec.structs import replace

from . import search, storage, summary, verification
from .search_status import Status, search_status

Document = summary.Summary | search.SearchResult | verification.Verification

# The first of these that a folder holds is its result.
_KINDS: dict[str, tuple[type[Any], int]] = {
    "search.json": (search.SearchResult, search.SCHEMA),
    "summary.json": (summary.Summary, summary.SCHEMA),
    "verify.json": (verification.Verification, verification.SCHEMA),
}
# Other tools write files with these names too.
_OURS = re.compile(rb'\s*\{\s*"schema":.{0,200}"verdict":', re.DOTALL)
# TensorBoard asks about every log folder, and some hold whole data sets.
_MAX_ENTRIES = 100_000


def document_path(folder: Path) -> Path | None:
    for name in _KINDS:
        path = folder / name
        try:
            if path.is_file():
                with path.open("rb") as file:
                    if _OURS.match(file.read(512)):
                        return path
        except OSError:
            continue
    return None


def read_document(path: Path) -> Document:
    """Raise ValueError, naming the file, if it cannot be read."""
    document: Document = storage.read(path, *_KINDS[path.name])
    return document


def status_of(path: Path, changed_ns: int, now: float) -> Status | None:
    """None for all but a readable search. The file is read only when it has changed."""
    result = _bare_search(path, changed_ns) if path.name == "search.json" else None
    return search_status(result, now) if result else None


@functools.lru_cache(maxsize=1024)
def _bare_search(path: Path, changed_ns: int) -> search.SearchResult | None:
    try:
        return replace(storage.read(path, search.SearchResult, search.SCHEMA), trials=[])
    except ValueError:
        return None


def find_documents(root: Path) -> Iterator[Path]:
    """Those in or under `root`, the shallowest first. A search's own trials are not among them."""
    folders, seen, entries = deque([root]), set(), 0
    while folders:
        folder = folders.popleft()
        if path := document_path(folder):
            yield path
            continue
        try:
            status = folder.stat()
            if entries > _MAX_ENTRIES or (status.st_dev, status.st_ino) in seen:
                continue
            seen.add((status.st_dev, status.st_ino))
            with os.scandir(folder) as listing:
                for entry in listing:
                    if (entries := entries + 1) > _MAX_ENTRIES:
                        break
                    if not entry.name.startswith(".") and entry.is_dir():
                        folders.append(Path(entry))
        except OSError:
            continue


def stored_traces(result: summary.Summary, folder: Path) -> dict[int, str]:
    """The traces that lie inside the folder. A summary is no licence to hand out other files."""
    root = folder.resolve()
    found = {}
    for rank in result.ranks:
        file = rank.trace and rank.trace.file
        if file and file.isprintable() and file.endswith((".json", ".json.gz")):
            path = (root / file).resolve()
            if path.is_relative_to(root) and path.is_file():
                found[rank.rank] = path.relative_to(root).as_posix()
    return found
