"""The training thread's timeline: its steps, and the phase it was in at each moment."""

from typing import get_args

import numpy as np
from msgspec import Struct

from ...probes.records import ANNOTATION, CENSUS_ANNOTATION, Phase
from .events import Events, Mark, covered, spanned, starts
from .intervals import Array, Intervals, count_between, distinct
from .names import Op

PHASES: tuple[Phase, ...] = get_args(Phase)
_MARKED_PHASES: dict[str, Phase] = {
    "data": "data",
    "forward": "forward",
    "backward": "backward",
    "update": "optimizer",
    "optimizer": "optimizer",
    "checkpoint": "checkpoint",
    "gc": "gc",
}
Stretch = tuple[float, float, Phase]


class Phases(Struct, frozen=True):
    """`codes[i]` is the index in `PHASES` of the time just before `edges[i]`."""

    edges: Array
    codes: Array

    @classmethod
    def innermost(cls, stretches: list[Stretch]) -> "Phases":
        edges = distinct(np.array([stretch[:2] for stretch in stretches], dtype=float).ravel())
        codes = np.full(len(edges) + 1, PHASES.index("other"))
        for start, end, phase in sorted(stretches, key=lambda stretch: stretch[0] - stretch[1]):
            first, last = edges.searchsorted((start, end))
            codes[first + 1 : last + 1] = PHASES.index(phase)
        return cls(edges, codes)

    def at(self, times: Array) -> Array:
        return self.codes[np.searchsorted(self.edges, times, side="right")]

    def of(self, *phases: Phase) -> Intervals:
        chosen = np.array([phase in phases for phase in PHASES])[self.codes]
        starts, ends = np.append(-np.inf, self.edges), np.append(self.edges, np.inf)
        return Intervals.union(starts[chosen], ends[chosen])


class Host(Struct):
    # The operators of the training thread and of autograd's threads.
    ops: Array
    threads: set[int]
    # Steps may touch, so these are not merged.
    steps: Intervals
    step_numbers: list[int]
    phases: Phases
    backward_passes: Intervals
    census: float | None
    notes: list[str]

    def usual_steps(self) -> Array:
        """A mask. As in the budget, it leaves out an evaluation, unless most steps have one."""
        starts = self.phases.of("inference").start
        plain = count_between(starts, self.steps.start, self.steps.end) == 0
        return np.asarray(plain if 2 * plain.sum() >= len(plain) else np.ones_like(plain))


def read_host(events: Events) -> Host:
    kinds = events.ops["kind"]
    backward_ops = events.ops[(kinds == Op.BACKWARD) | (kinds == Op.ACCUMULATE)]
    threads = {_training_thread(events), *map(int, distinct(backward_ops["thread"]))}
    ops = events.ops[np.isin(events.ops["thread"], list(threads))]
    # A loader's own threads may carry the same annotations, and stall nobody.
    for role in (*_MARKED_PHASES, "step"):
        if role != "gc":
            events.marks[role] = [mark for mark in events.marks[role] if mark.thread in threads]

    backward = spanned(backward_ops)
    forward_ops = _forward_ops(events, ops, backward)
    passes = _backward_passes(events, backward, forward_ops)
    stretches = [stretch for stretch in probe_stretches(events) if stretch[2] != "comm"]
    census = next((m.end for m in events.marks["probe"] if m.name == CENSUS_ANNOTATION), None)
    notes: list[str] = []
    steps, numbers = _steps(events, ops, passes, bool(stretches), notes)
    if census is not None and steps.start[-1] >= census:
        after = steps.start >= census
        steps, numbers = steps[after], numbers[after]
    phases = Phases.innermost(stretches or _inferred_stretches(events, passes, forward_ops))
    return Host(ops, threads, steps, numbers.tolist(), phases, passes, census, notes)


def probe_stretches(events: Events) -> list[Stretch]:
    by_name = {ANNOTATION + phase: phase for phase in PHASES}
    marks = events.marks["probe"]
    return [(mark.start, mark.end, by_name[mark.name]) for mark in marks if mark.name in by_name]


def _training_thread(events: Events) -> int:
    for role in ("step", "update", "forward"):
        if events.marks[role]:
            return events.marks[role][0].thread
    ops = events.ops
    if (ops["kind"] == Op.FORWARD).any():
        ops = ops[ops["kind"] == Op.FORWARD]
    if not len(ops):
        return events.marks["data"][0].thread if events.marks["data"] else -1
    return int(np.bincount(ops["thread"].astype(int)).argmax())


def _forward_ops(events: Events, ops: Array, backward: Intervals) -> Array:
    """When the operators that may belong to a forward pass started."""
    recorded = ops["kind"] == Op.FORWARD
    times = ops["start"][recorded if recorded.any() else ops["kind"] == Op.COMPUTE]
    return np.asarray(times[~(backward | events.marked("data", "optimizer")).holds(times)])


def _backward_passes(events: Events, backward: Intervals, forward_ops: Array) -> Intervals:
    """Joins autograd's nodes for as long as nothing else comes between them."""
    if not len(backward):
        return events.marked("backward")
    others = [starts(events.marks[role]) for role in ("step", "data", "forward", "update")]
    gaps = Intervals(backward.end[:-1], backward.start[1:])
    between = count_between(np.concatenate([forward_ops, *others]), gaps.start, gaps.end)
    return backward | gaps[between == 0]


def _inferred_stretches(events: Events, passes: Intervals, forward_ops: Array) -> list[Stretch]:
    stretches: list[Stretch] = [
        (mark.start, mark.end, phase)
        for role, phase in _MARKED_PHASES.items()
        for mark in events.marks[role]
    ]
    # A forward pass and its loss lead up to each backward pass, annotated or not.
    breaks = np.sort(
        np.concatenate(
            [[0.0], passes.end, events.marked("update").end, starts(events.marks["step"])]
        )
    )
    openings = starts(events.marks["forward"]) if events.marks["forward"] else forward_ops
    openings = np.append(openings, np.inf)
    since = breaks[np.searchsorted(breaks, passes.start, side="right") - 1]
    for opening, start, end in zip(
        openings[np.searchsorted(openings, since)], passes.start, passes.end, strict=True
    ):
        stretches.append((start, end, "backward"))
        if opening < start:
            stretches.append((opening, start, "forward"))
    return stretches


def _steps(
    events: Events, ops: Array, passes: Intervals, live: bool, notes: list[str]
) -> tuple[Intervals, Array]:
    updating = events.marked("update")
    markers = [mark for mark in events.marks["step"] if mark.end > mark.start]
    if markers:
        return _marked_steps(markers, ops, np.empty(0) if live else updating.start, notes)
    updates = updating.end
    if len(passes) and len(updates):
        # Of several optimizers that step after one backward pass, the last ends the step.
        last = count_between(passes.start, updates[:-1], updates[1:]) > 0
        updates = updates[np.append(last, True)]
    if len(updates) > 1:
        notes.append("The trace has no step markers: steps run from one update to the next.")
        return Intervals(updates[:-1], updates[1:]), np.arange(len(updates) - 1)
    notes.append("The trace has no step markers: all of it counts as one step.")
    return Intervals(np.zeros(1), np.array([events.end])), np.arange(1)


def _marked_steps(
    markers: list[Mark], ops: Array, updates: Array, notes: list[str]
) -> tuple[Intervals, Array]:
    start = starts(markers)
    end = np.minimum([mark.end for mark in markers], np.append(start[1:], np.inf))
    numbers = np.array([int(mark.name.partition("#")[2]) for mark in markers])
    closing = np.flatnonzero(count_between(updates, start, end))
    if not len(closing):
        # Stopping the profiler leaves a last marker with nothing in it.
        busy = count_between(ops["start"], start, end) > 0
        closing = np.arange(len(markers) - int(busy.any() and not busy[-1]))
    opening = np.append(0, closing[:-1] + 1)
    sizes = closing - opening + 1
    if sizes.max() > 1:
        notes.append("The profiler stepped more often than the optimizer: a step is one update.")
        if len(sizes) > 1 and sizes[0] < sizes[1]:
            opening, closing = opening[1:], closing[1:]
    return Intervals(start[opening], end[closing]), numbers[closing]


def computing(events: Events, host: Host) -> Intervals:
    """When the training threads ran an operator, other than one that may wait for a collective."""
    ops = host.ops
    waits = np.append(ops["start"][ops["kind"] == Op.COMM], starts(events.marks["fsdp"]))
    free = (count_between(waits, ops["start"], ops["end"]) == 0) & (ops["kind"] != Op.COMM)
    return spanned(ops[free])


def blocked(events: Events, host: Host, compute: Intervals, collectives: list[Mark]) -> Intervals:
    """When a CPU run stood still for a collective.

    A pause between operators is a wait only if a collective ends in it. In any other pause the
    thread went on by itself, so it was running Python.
    """
    pauses = ~(compute | events.marked("gc") | host.phases.of("data", "gc"))
    ends = np.array([mark.end for mark in collectives])
    ending = count_between(ends, pauses.start, np.nextafter(pauses.end, np.inf)) > 0
    return covered(collectives) & pauses[ending]
