"""Cuts each step into spans that add up to it."""

from itertools import islice, pairwise

import numpy as np
from msgspec import Struct

from ...probes.records import GRADIENT_SYNC, Phase, Span, Step
from .device import Device
from .events import spanned
from .host import PHASES, Host
from .intervals import Intervals, count_between, distinct
from .model import Call
from .names import Op


class _Exchange(Struct):
    """What becomes one `comm` span."""

    label: str
    group: str
    end_ms: float
    exposed_ms: float


def calls_by_step(host: Host, calls: list[Call]) -> list[list[Call]]:
    found: list[list[Call]] = [[] for _ in range(len(host.steps))]
    indexes = host.steps.index(np.array([call.launch_ms for call in calls]))
    for call, index in zip(calls, indexes.tolist(), strict=True):
        if index >= 0:
            found[index].append(call)
    return found


def build_steps(
    host: Host, device: Device | None, calls: list[list[Call]], exposed: Intervals
) -> list[Step]:
    """Phases keep the time that no collective claims, and each collective sits where it ended.

    All ranks leave a collective together, so that is where a replay can line them up.
    """
    edges = distinct(np.concatenate([host.phases.edges, host.steps.start, host.steps.end]))
    phases = [PHASES[code] for code in host.phases.at(edges).tolist()]
    reached = device.reached(edges) if device else edges
    # On this clock, which stops during exposed communication, a collective is a single point.
    clock = (reached - exposed.before(reached)).tolist()
    host_ms = np.diff(edges).tolist()
    exchanges = _exchanges(host, calls, device is not None)
    ends = np.array([exchange.end_ms for step in exchanges for exchange in step])
    points = iter((ends - exposed.before(ends)).tolist())
    passes = count_between(host.backward_passes.start, host.steps.start, host.steps.end)

    steps = []
    bounds = zip(
        edges.searchsorted(host.steps.start), edges.searchsorted(host.steps.end), strict=True
    )
    for index, (first, last) in enumerate(bounds):
        spans = _Spans(on_device=device is not None)
        waiting = [(next(points), exchange) for exchange in exchanges[index]][::-1]
        for edge, (now, until) in enumerate(pairwise(clock[first : last + 1]), first):
            on_host = host_ms[edge]
            while waiting and waiting[-1][0] < until:
                point, exchange = waiting.pop()
                spans.add(phases[edge], point - now, on_host)
                spans.add_comm(exchange)
                now, on_host = max(now, point), 0.0
            spans.add(phases[edge], until - now, on_host)
        for _, exchange in reversed(waiting):
            spans.add_comm(exchange)
        steps.append(Step(spans.spans, micro_batches=max(1, int(passes[index]))))
    return steps


def _exchanges(host: Host, calls: list[list[Call]], on_device: bool) -> list[list[_Exchange]]:
    """One for each collective. The last bucket of a backward pass is its gradient sync.

    It takes in the buckets before it where they only make sense together: on CPU, where they run
    at once and end in any order, and in a pass that `no_sync` would rid of them all.
    """
    launches = np.array([call.launch_ms for step in calls for call in step])
    accumulating = spanned(host.ops[host.ops["kind"] == Op.ACCUMULATE]).holds(launches)
    every_pass = iter(np.where(accumulating, host.backward_passes.index(launches), -1).tolist())
    found = []
    for step in calls:
        passes = list(islice(every_pass, len(step)))
        last_pass = max(passes, default=-1)
        exchanges: dict[int, _Exchange] = {}
        syncs: dict[tuple[int, str], int] = {}
        for index, (call, backward_pass) in enumerate(zip(step, passes, strict=True)):
            exchange = _Exchange(call.name, call.group, call.end_ms, call.exposed_ms)
            exchanges[index] = exchange
            if backward_pass < 0 or call.name != "all_reduce":
                continue
            exchange.label = GRADIENT_SYNC
            before = syncs.get((backward_pass, call.group))
            syncs[backward_pass, call.group] = index
            if before is None:
                continue
            if on_device and backward_pass == last_pass:
                exchanges[before].label = call.name
            else:
                earlier = exchanges.pop(before)
                exchange.end_ms = max(exchange.end_ms, earlier.end_ms)
                exchange.exposed_ms += earlier.exposed_ms
        found.append(list(exchanges.values()))
    return found


class _Spans:
    def __init__(self, on_device: bool) -> None:
        self.spans: list[Span] = []
        self._on_device = on_device

    def add(self, phase: Phase, ms: float, host_ms: float) -> None:
        ms = max(ms, 0.0)
        if not self._on_device:
            host_ms = ms
        if not ms and not host_ms:
            return
        if not self.spans or self.spans[-1].phase != phase:
            self.spans.append(Span(phase, 0.0, 0.0 if self._on_device else None))
        span = self.spans[-1]
        span.host_ms += host_ms
        if span.device_ms is not None:
            span.device_ms += ms

    def add_comm(self, exchange: _Exchange) -> None:
        ms = exchange.exposed_ms
        host_ms, device_ms = (0.0, ms) if self._on_device else (ms, None)
        self.spans.append(Span("comm", host_ms, device_ms, exchange.label, exchange.group))
