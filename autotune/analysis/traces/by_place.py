"""Charges a live trace's operators, kernels, memory and FLOPs to the marks that the rank has set.

A backward node goes to the forward operator with its sequence number, and a kernel to the launch
with its correlation id.
"""

import functools
import math
from bisect import bisect_right
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from pathlib import Path
from typing import Generic, TypeVar, get_args

from msgspec.structs import replace

from ...probes.records import AMID_LOSS, ANNOTATION, CENSUS_ANNOTATION, PLACE_ANNOTATION, Phase
from . import flops, names
from .decode import NO_ARGS, Event, decode

T = TypeVar("T")
# An index into `RankRecord.marks`, or -1 before the first, and a phase.
Key = tuple[int, Phase]

_NODE = "autograd::engine::evaluate_function"
_PHASES: dict[str, Phase] = {ANNOTATION + phase: phase for phase in get_args(Phase)}


@dataclass
class PlaceCost:
    """Per step. The host's times hold the profiler's own overhead."""

    host_ms: float = 0.0
    device_ms: float = 0.0
    # The host's waits for the device.
    sync_ms: float = 0.0
    # All, and those of them that no other operator has called.
    operators: float = 0.0
    calls: float = 0.0
    flops: float = 0.0
    # What it has allocated that is still alive as a backward pass begins.
    kept_bytes: float = 0.0


@dataclass
class ByPlace:
    costs: defaultdict[Key, PlaceCost] = field(default_factory=lambda: defaultdict(PlaceCost))
    # By their kind, as `flops_of` names it.
    flops: Counter[str] = field(default_factory=Counter)
    # The time of those operators' kernels, by the same kinds.
    product_ms: defaultdict[str, float] = field(default_factory=lambda: defaultdict(float))


class _Timeline(Generic[T]):
    """A value that changes at given moments, which come in order."""

    def __init__(self, first: T) -> None:
        self._times, self._values = [-math.inf], [first]

    def set(self, time: float, value: T) -> None:
        self._times.append(time)
        self._values.append(value)

    def at(self, time: float) -> T:
        return self._values[bisect_right(self._times, time) - 1]


def read_by_place(path: Path, steps: int) -> ByPlace:
    """`steps` is the number of whole steps after the census."""
    return _read(path, steps, path.stat().st_mtime_ns)


@functools.lru_cache(maxsize=1)
def _read(path: Path, steps: int, version: int) -> ByPlace:
    collected = _Collected()
    decode(path, collected.add)
    return _Charging(collected, steps).result


class _Collected:
    def __init__(self) -> None:
        self.annotations: list[Event] = []
        self.operators: list[Event] = []
        self.launches: list[Event] = []
        self.memory: list[Event] = []
        self.device_us: defaultdict[int, float] = defaultdict(float)

    def add(self, events: list[Event]) -> None:
        for event in events:
            category, name, args = event.cat.lower(), event.name, event.args
            if name == "[memory]":
                self.memory.append(event)
            elif category in names.RUNTIME_CATEGORIES:
                self.launches.append(event)
            elif category in names.DEVICE_CATEGORIES:
                if names.work_kind(category, name) != names.Work.COMM:
                    self.device_us[args.correlation] += event.dur
            elif category in names.HOST_CATEGORIES:
                if name.startswith((ANNOTATION, "ProfilerStep#")):
                    self.annotations.append(event)
                elif category != "user_annotation":
                    self.operators.append(event)
                    # Shapes keep their whole piece of the file alive.
                    if not flops.counts(name):
                        event.args = replace(NO_ARGS, sequence=args.sequence)


class _Charging:
    def __init__(self, events: _Collected, steps: int) -> None:
        self.result, self._steps = ByPlace(), steps
        annotations = sorted(events.annotations, key=_outermost_first)
        census = next((each for each in annotations if each.name == CENSUS_ANNOTATION), None)
        markers = [each for each in annotations if each.name.startswith("ProfilerStep#")]
        markers = [each for each in markers if census and each.ts >= census.ts][:steps]
        if not markers:
            return
        self._thread = markers[0].tid
        self._start, self._end = markers[0].ts, markers[-1].ts + markers[-1].dur
        self._marks = _Timeline(-1)
        for each in annotations:
            if each.name.startswith(PLACE_ANNOTATION):
                self._marks.set(each.ts, int(each.name.removeprefix(PLACE_ANNOTATION)))
        phases = [each for each in annotations if each.name in _PHASES]
        self._phases = _phases_of(phases)
        self._nodes: _Timeline[int | None] = _Timeline(None)
        self._products: _Timeline[str | None] = _Timeline(None)
        self._threads = {
            self._thread,
            *(e.tid for e in events.operators if e.name.startswith(_NODE)),
        }
        self._charge_operators(self._within(events.operators))
        for launch in self._within(events.launches):
            cost = self._cost_at(launch.ts)
            device_ms = events.device_us[launch.args.correlation] / 1e3 / steps
            cost.device_ms += device_ms
            if kind := self._products.at(launch.ts):
                self.result.product_ms[kind] += device_ms
            cost.sync_ms += names.blocks_host(launch.name) * launch.dur / 1e3 / steps
        passes = [each.ts for each in self._within(phases) if _PHASES[each.name] == "backward"]
        self._charge_memory(self._within(events.memory), passes, bool(events.device_us))

    def _within(self, events: list[Event]) -> list[Event]:
        ours = (e for e in events if self._start <= e.ts < self._end and e.tid in self._threads)
        return sorted(ours, key=_outermost_first)

    def _cost_at(self, time: float) -> PlaceCost:
        phase = self._phases.at(time)
        node = self._nodes.at(time) if phase == "backward" else None
        return self.result.costs[self._marks.at(time) if node is None else node, phase]

    def _charge_operators(self, operators: list[Event]) -> None:
        """The training thread waits while autograd's runs, so both make one timeline."""
        made_at: dict[int, int] = {}
        node: int | None = None
        node_start = outer_end = counted_end = recomputed_end = -math.inf
        for each in operators:
            end, sequence, phase = each.ts + each.dur, each.args.sequence, self._phases.at(each.ts)
            if phase != "backward":
                node = None
                if sequence >= 0:
                    # Operators that make no node show the number of the next, so the last counts.
                    # A custom Function sets no mark of its own, but the calls inside it do.
                    made_at[sequence] = self._marks.at(end)
            elif each.name.startswith(_NODE) and each.ts >= outer_end:
                # A gradient's accumulation has no number, and follows the node that computed it.
                node = made_at.get(sequence, node)
                self._nodes.set(each.ts, node)
                node_start = each.ts
            elif sequence >= 0 and each.name.startswith("aten::") and each.ts >= recomputed_end:
                # It is recorded, so it is a forward operator that runs again.
                began = recomputed_end if recomputed_end > node_start else each.ts
                self._take_from_node(node, began, end)
                recomputed_end = end
            cost = self._cost_at(each.ts)
            cost.operators += 1 / self._steps
            if each.ts >= outer_end:
                cost.calls += 1 / self._steps
                cost.host_ms, outer_end = cost.host_ms + each.dur / 1e3 / self._steps, end
            trains = phase in ("forward", "backward") and each.ts >= recomputed_end
            if trains and each.ts >= counted_end and flops.counts(each.name):
                count, kind = flops.flops_of(each.name, each.args)
                cost.flops, counted_end = cost.flops + count / self._steps, end
                self.result.flops[kind] += round(count / self._steps)
                self._products.set(each.ts, kind)
                self._products.set(end, None)

    def _take_from_node(self, node: int | None, start: float, end: float) -> None:
        """A whole block's recomputation is no cost of the node that happens to ask for it."""
        ms = (end - start) / 1e3 / self._steps
        self._cost_at(start).host_ms -= ms
        self._nodes.set(start, None)
        self._cost_at(start).host_ms += ms
        self._nodes.set(end, node)

    def _charge_memory(self, events: list[Event], passes: list[float], on_device: bool) -> None:
        alive: dict[float, Event] = {}
        pending = [each for each in reversed(events) if bool(each.args.device_type) == on_device]
        for began in passes:
            while pending and pending[-1].ts < began:
                event = pending.pop()
                alive.pop(event.args.address, None)
                if event.args.delta > 0 and self._phases.at(event.ts) == "forward":
                    alive[event.args.address] = event
            for event in alive.values():
                self._cost_at(event.ts).kept_bytes += event.args.delta / len(passes)
            alive.clear()


def _outermost_first(event: Event) -> tuple[float, float]:
    return event.ts, -event.dur


def _phases_of(annotations: list[Event]) -> _Timeline[Phase]:
    """As in the budget, what follows a forward pass is forward too, until another phase has run."""
    timeline: _Timeline[Phase] = _Timeline("other")
    opened: list[Event] = []
    for each in [*annotations, None]:
        while opened and (each is None or opened[-1].ts + opened[-1].dur <= each.ts):
            ended = opened.pop()
            outer = _PHASES[opened[-1].name] if opened else "other"
            before = timeline.at(ended.ts - 1e-3)
            # An annotation does not tell `zero_grad` from the optimizer's other calls.
            in_loss = _PHASES[ended.name] == "forward" or (
                before == "forward" and _PHASES[ended.name] in (*AMID_LOSS, "optimizer")
            )
            timeline.set(ended.ts + ended.dur, "forward" if in_loss else outer)
        if each:
            opened.append(each)
            timeline.set(each.ts, _PHASES[each.name])
    return timeline
