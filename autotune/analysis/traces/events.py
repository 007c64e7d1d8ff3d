"""Keeps what the analysis needs of each event: columns for the many, objects for the few."""

from collections import defaultdict
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from . import names
from .decode import Args, Event, Header, TraceError, decode
from .intervals import Array, Intervals
from .names import Op, Work

_COLUMNS = {
    "ops": ("start", "end", "thread", "kind"),
    "launches": ("start", "end", "thread", "blocks", "correlation"),
    "work": ("start", "end", "kind", "correlation", "device", "bytes"),
    "memory": ("start", "device_type", "delta", "allocated", "reserved"),
}
_SKIP, _OP, _LAUNCH, _WORK, _MEMORY, _MARK = range(6)
_ROLES_WITH_ARGS = {"gloo", "nccl", "enqueue", "details", "comm_kernel"}
_NO_ARGS = Args()
# Microseconds: beyond any clock, and far from where sums of floats overflow.
_MAX_TIME = 1e19


@dataclass(slots=True)
class Mark:
    """An event with a meaning of its own, such as a step or a collective."""

    name: str
    thread: int
    start: float
    end: float
    args: Args


@dataclass(slots=True)
class Events:
    """Times are in milliseconds from the first event. Everything is sorted by its start."""

    header: Header
    ops: Array
    launches: Array
    work: Array
    memory: Array
    # By the roles of `names.role`, and "comm_kernel".
    marks: defaultdict[str, list[Mark]]
    end: float

    def marked(self, *roles: str) -> Intervals:
        return covered([mark for role in roles for mark in self.marks[role]])


def covered(marks: list[Mark]) -> Intervals:
    return Intervals.union([mark.start for mark in marks], [mark.end for mark in marks])


def spanned(rows: Array) -> Intervals:
    return Intervals.union(rows["start"], rows["end"])


def starts(marks: list[Mark]) -> Array:
    return np.array([mark.start for mark in marks], dtype=float)


def read_events(path: Path) -> Events:
    collector = _Collector()
    header = decode(path, collector.add)
    tables = {name: collector.table(name) for name in _COLUMNS}
    marks = [mark for group in collector.marks.values() for mark in group]
    timed = [table for table in tables.values() if len(table) and table is not tables["memory"]]
    if not timed and not marks:
        raise TraceError(path, "not a torch.profiler trace (it holds no operator and no kernel)")
    first = min([float(table["start"][0]) for table in timed] + [mark.start for mark in marks])
    end = 0.0
    # Until here `end` holds the duration: added to a raw timestamp, it would lose its fraction.
    for table in tables.values():
        table["start"] = (table["start"] - first) / 1000
    for table in timed:
        table["end"] = table["start"] + table["end"] / 1000
        end = max(end, float(table["end"].max()))
    for mark in marks:
        mark.start = (mark.start - first) / 1000
        mark.end = mark.start + mark.end / 1000
        end = max(end, mark.end)
    if not 0 < end < _MAX_TIME:
        raise TraceError(path, "damaged: its timestamps span no time, or an impossible one")
    for group in collector.marks.values():
        group.sort(key=lambda mark: mark.start)
    return Events(header, **tables, marks=collector.marks, end=end)


class _Threads(dict[int | str, int]):
    """Numbers the threads. Old traces spell one thread both as a number and as a string."""

    def __missing__(self, tid: int | str) -> int:
        self[tid] = self.setdefault(str(tid), len(self))
        return self[tid]


class _Collector:
    def __init__(self) -> None:
        self.marks: defaultdict[str, list[Mark]] = defaultdict(list)
        self._pieces: dict[str, list[Array]] = {name: [] for name in _COLUMNS}
        self._threads = _Threads()
        self._meanings: defaultdict[str, dict[str, tuple[int, int, str | None]]] = defaultdict(dict)

    def add(self, events: list[Event]) -> None:
        """The one loop over every event, so it looks each name up once and calls nothing."""
        rows: dict[str, list[float]] = {name: [] for name in _COLUMNS}
        ops, launches, work, memory = rows.values()
        threads, meanings = self._threads, self._meanings
        compute, forward = int(Op.COMPUTE), int(Op.FORWARD)
        for event in events:
            category = event.cat
            if category == "ac2g":
                continue
            try:
                table, kind, role = meanings[category][event.name]
            except KeyError:
                table, kind, role = meanings[category][event.name] = _meaning(category, event.name)
            args = event.args
            if table == _MEMORY:
                memory += (event.ts, args.device_type, args.delta, args.allocated, args.reserved)
                continue
            if table == _SKIP or event.dur < 0:
                continue
            if table == _OP:
                if kind == compute and args.sequence >= 0:
                    kind = forward
                ops += (event.ts, event.dur, threads[event.tid], kind)
            elif table == _LAUNCH:
                launches += (event.ts, event.dur, threads[event.tid], kind, args.correlation)
            elif table == _WORK:
                device = args.device if type(args.device) is int else 0
                size = args.bytes if type(args.bytes) is int else 0
                work += (event.ts, event.dur, kind, args.correlation, device, size)
            if role:
                self._mark(role, event)
        for name, values in rows.items():
            self._pieces[name].append(np.array(values, dtype=float))

    def _mark(self, role: str, event: Event) -> None:
        args = _NO_ARGS
        if role in _ROLES_WITH_ARGS and (role != "details" or event.args.collective):
            args = event.args
            # A `Raw` would keep its whole piece of the file alive.
            args.dims, args.types = args.dims.copy(), args.types.copy()
        elif role == "details":
            return
        mark = Mark(event.name, self._threads[event.tid], event.ts, event.dur, args)
        self.marks[role].append(mark)

    def table(self, name: str) -> Array:
        columns = np.dtype([(column, float) for column in _COLUMNS[name]])
        table = np.concatenate(self._pieces.pop(name)).view(columns)
        # The profiler gives the time 0 to events whose timestamps it lost.
        if len(table) and table["start"].max() > 1e11:
            table = table[table["start"] > 0]
        return table[np.argsort(table["start"], kind="stable")]


def _meaning(category: str, name: str) -> tuple[int, int, str | None]:
    category = category.lower()
    if name == "[memory]":
        return _MEMORY, 0, None
    if category in names.DEVICE_CATEGORIES:
        kind = names.work_kind(category, name)
        return _WORK, int(kind), "comm_kernel" if kind == Work.COMM else None
    if category in names.RUNTIME_CATEGORIES:
        return _LAUNCH, int(names.blocks_host(name)), None
    role = names.role(name)
    if category in names.HOST_CATEGORIES:
        # Old traces file annotations under operators.
        annotation = category == "user_annotation" or role not in (None, "enqueue", "reads")
        if not annotation:
            return _OP, int(names.op_kind(name)), role
        return (_MARK if role else _SKIP), 0, role
    if category == "python_function" and role in ("checkpoint", "gc"):
        return _MARK, 0, role
    return _SKIP, 0, None
