"""Spreads one rank's step budget over the script's lines and modules.

The timers say how long each part takes. Samples and the trace only say how that divides.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import TypeVar

from ..probes.records import LineRecord, Phase, Place, RankRecord
from ..reports.summary import HotSpot, LoadingStage, ModuleCost, Part
from .alignment import Row, part_of
from .traces import Trace
from .traces.by_place import ByPlace, PlaceCost, read_by_place

T = TypeVar("T")
# A place, and its stage of loading.
Key = tuple[Place, str | None]

STARTING = "starting an epoch"
_SAMPLED: tuple[Phase, ...] = ("data", "forward", "backward", "optimizer", "checkpoint", "other")
_MOST_SPOTS, _LEAST_SHARE = 100, 0.001


@dataclass
class Charge:
    place: Place
    part: Part
    ms: float
    stage: str | None = None
    operators: float | None = None
    # The part of `ms` that keeps a core busy outside torch's operators.
    python_ms: float = 0.0


@dataclass
class LineTable:
    record: RankRecord
    # The costliest first.
    charges: list[Charge] = field(default_factory=list)
    traced: dict[tuple[Place, Part], PlaceCost] = field(default_factory=dict)
    # By the kind of arithmetic.
    flops: Mapping[str, float] = field(default_factory=dict)
    product_ms: Mapping[str, float] = field(default_factory=dict)

    def of(self, *parts: Part) -> list[Charge]:
        return [each for each in self.charges if each.part in parts]

    def costliest(self, *parts: Part) -> Place | None:
        """With the modules that a line calls taken together."""
        lines = _totals((Place(e.place.where, e.place.code), e.ms) for e in self.of(*parts))
        return max(lines, key=lines.__getitem__, default=None)

    def hot_spots(self) -> list[HotSpot]:
        least_ms = _LEAST_SHARE * sum(each.ms for each in self.charges)
        return [
            HotSpot(
                where=each.place.where,
                code=each.place.code,
                module=each.place.module,
                part=each.part,
                ms=each.ms,
                stage=each.stage,
                operators=each.operators,
            )
            for each in self.charges[:_MOST_SPOTS]
            if each.ms > least_ms
        ]

    def modules(self) -> list[ModuleCost]:
        rows: dict[str | None, ModuleCost] = {}

        def row(name: str | None) -> ModuleCost:
            known = self.record.sampled.modules.get(name or "")
            kind, count = (known.kind, known.count) if known else (name, 1)
            return rows.setdefault(name, ModuleCost(name=name, kind=kind, count=count))

        for each in self.of("forward"):
            row(each.place.module).forward_ms += each.ms
        for each in self.of("backward"):
            row(each.place.module).backward_ms += each.ms
        for (place, part), cost in self.traced.items():
            if part in ("forward", "backward"):
                own = row(place.module)
                own.activation_bytes = (own.activation_bytes or 0) + round(cost.kept_bytes)
                own.flops = (own.flops or 0) + cost.flops if self.flops else None
        return sorted(rows.values(), key=lambda each: -each.forward_ms - each.backward_ms)

    def loading(self) -> list[LoadingStage]:
        samples = _loading_samples(self.record)
        stages = _shares(_totals((each.stage, each.ms) for each in samples))
        return [
            LoadingStage(
                name=stage or "other",
                share=share,
                where=max((e for e in samples if e.stage == stage), key=lambda e: e.ms).place.where,
            )
            for stage, share in sorted(stages.items(), key=lambda item: -item[1])
        ]


def line_table(
    record: RankRecord, trace: Trace | None, budget: Mapping[Part, float], rows: Sequence[Row]
) -> LineTable:
    by_place = ByPlace()
    # Without marks it has no lines, but still a GPU's products.
    if trace and trace.record.trace and (record.marks or trace.device_use):
        by_place = read_by_place(Path(trace.record.trace), len(trace.record.steps))
    table = LineTable(record, flops={} if record.sparse_products else +by_place.flops)
    table.product_ms = by_place.product_ms
    for (index, phase), cost in by_place.costs.items():
        if 0 <= index < len(record.marks):
            total = table.traced.setdefault((record.marks[index], part_of(phase)), PlaceCost())
            vars(total).update({k: v + vars(total)[k] for k, v in vars(cost).items()})
    for phase in _SAMPLED:
        table.charges += _charges(table, part_of(phase), budget[part_of(phase)])
    table.charges += _timed_calls(record, budget, rows)
    table.charges = sorted((each for each in table.charges if each.ms), key=lambda e: -e.ms)
    return table


def _charges(table: LineTable, part: Part, budget_ms: float) -> list[Charge]:
    """Kernels get their own time, and what is left of the part divides as the host's time does."""
    traced = {place: cost for (place, own), cost in table.traced.items() if own == part}
    samples = [each for each in table.record.sampled.lines if each.phase == part]
    host = _data_weights(table.record, samples) if part == "data" else _weights(samples)
    for place, cost in traced.items():
        if (place, None) in host:
            host[place, None] = max(host[place, None] - cost.sync_ms, 0.0)
    # Samples of a backward pass show only the line that calls it.
    if traced and (part == "backward" or not any(host.values())):
        host = {(place, None): max(c.host_ms - c.sync_ms, 0.0) for place, c in traced.items()}
    device: dict[Key, float] = {(place, None): cost.device_ms for place, cost in traced.items()}
    device_ms = min(sum(device.values()), budget_ms)
    ms = _totals(
        (key, share * total)
        for weights, total in ((device, device_ms), (host, budget_ms - device_ms))
        for key, share in _shares(weights).items()
    )
    python = _totals((each.place, each.python_ms) for each in samples)
    charges = []
    for (place, stage), own_ms in ms.items():
        known = traced.get(place)
        outside_ms = python.get(place, 0.0) - (known.host_ms if known else 0.0)
        operators = known.operators if known else None
        python_ms = min(max(outside_ms, 0.0), own_ms)
        charges.append(Charge(place, part, own_ms, stage, operators, python_ms))
    return charges


def _weights(samples: Iterable[LineRecord]) -> dict[Key, float]:
    return _totals(((each.place, each.stage), each.ms) for each in samples)


def _data_weights(record: RankRecord, samples: list[LineRecord]) -> dict[Key, float]:
    """The wait for workers is charged to what they are doing."""
    workers = _shares(_weights(record.sampled.worker_lines))
    weights: list[tuple[Key, float]] = []
    for each in samples:
        if each.stage == "next" and workers:
            weights += [(key, share * each.ms) for key, share in workers.items()]
        else:
            stage = {"next": None, "iter": STARTING}.get(each.stage or "", each.stage)
            weights.append(((each.place, stage), each.ms))
    return _totals(weights)


def _loading_samples(record: RankRecord) -> list[LineRecord]:
    own = (each for each in record.sampled.lines if each.phase == "data")
    return record.sampled.worker_lines or [e for e in own if e.stage not in ("next", "iter")]


def _timed_calls(
    record: RankRecord, budget: Mapping[Part, float], rows: Sequence[Row]
) -> list[Charge]:
    """Collectives, by their label, and garbage collections."""
    timed: defaultdict[tuple[Part, str], float] = defaultdict(float, {("gc", ""): budget["gc"]})
    for piece in (piece for row in rows for piece in row.pieces[record.rank]):
        if piece.phase == "comm":
            timed["comm_transfer", piece.label] += piece.own_ms / len(rows)
            timed["comm_wait", piece.label] += (piece.ms - piece.own_ms) / len(rows)
    charges = []
    for (part, label), ms in timed.items():
        phase = "gc" if part == "gc" else "comm"
        sites = [e for e in record.sampled.lines if (e.phase, e.label) == (phase, label)]
        shares = _shares(_totals((each.place, each.ms or each.calls) for each in sites))
        charges += [Charge(place, part, share * ms) for place, share in shares.items()]
    return charges


def _totals(items: Iterable[tuple[T, float]]) -> dict[T, float]:
    totals: defaultdict[T, float] = defaultdict(float)
    for key, value in items:
        totals[key] += value
    return dict(totals)


def _shares(weights: Mapping[T, float]) -> dict[T, float]:
    total = sum(weights.values())
    return {key: weight / total for key, weight in weights.items() if weight > 0}
