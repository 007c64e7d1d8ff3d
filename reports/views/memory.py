"""Tensor memory through a step, and what each rank's peak is made of."""

from typing import Any

from ..outline import Grid, Line
from ..palette import MEMORY_COLORS, PALETTE
from ..rank_outline import cell, memory_parts, telling_ranks
from ..summary import Memory, MemoryCurve, Summary
from ..units import format_bytes
from . import charts
from .blocks import Chart, Empty, Layer, PageBlock, Panel, View

# A narrower phase has no room for its name.
_NAMED_SHARE = 0.05
_CURVE_LABELS = {
    "optimizer": "optimizer state",
    "gradients": "from backward (gradients)",
    "activations": "from forward (activations)",
}
_HOW_TO_RECORD = "autotune profile records it, as does torch.profiler with profile_memory=True."


def memory(summary: Summary) -> View:
    if not any(rank.memory for rank in summary.ranks):
        why = f"These traces were recorded without GPU memory. {_HOW_TO_RECORD}"
        return View("Memory", [Panel("Memory", [Empty(why)])])
    return View("Memory", [_curve(summary.memory_curve), _peaks(summary)])


def _curve(curve: MemoryCurve | None) -> Panel:
    title = "Tensor memory through a step"
    if curve is None or not curve.bytes:
        return Panel(title, [Empty(f"No traced step holds an allocation. {_HOW_TO_RECORD}")])
    unit, size = charts.byte_unit(max(map(sum, zip(*curve.bytes.values(), strict=False))))
    # The last level holds until the step ends.
    times_ms = [*curve.times_ms, sum(ms for _, ms in curve.parts_ms)]
    layers = [
        Layer(_CURVE_LABELS.get(name, name), color, [n / size for n in (*held, held[-1])])
        for name, color in MEMORY_COLORS.items()
        if (held := curve.bytes.get(name))
    ]
    layout = {
        "xaxis": charts.axis("time in the traced step (ms)", showgrid=False),
        "yaxis": charts.axis(f"tensor memory ({unit})"),
        "hovermode": "x unified",
        "height": 380,
        # Above the names of the phases.
        "legend": {"y": 1.1},
        **_phases(curve),
    }
    areas = [charts.area(layer, times_ms, unit, "hv") for layer in layers]
    key = (
        "A tensor counts for the pass that allocated it, temporaries too. Other is the rest, such "
        "as batches, DDP's buckets and what the trace did not see being allocated. Do not read "
        "speed from here: tracing slows a step, and a phase includes its wait for other ranks."
    )
    if "parameters" not in curve.bytes:
        key += " Parameters and optimizer state are part of other: a trace cannot tell them apart."
    blocks: list[PageBlock] = [Chart("memory through a step", areas, layout), Line(key, "quiet")]
    return Panel(title, blocks, f"rank {curve.rank}")


def _phases(curve: MemoryCurve) -> dict[str, list[dict[str, Any]]]:
    step_ms, now_ms = sum(ms for _, ms in curve.parts_ms), 0.0
    names, edges = [], []
    for part, ms in curve.parts_ms:
        if ms >= _NAMED_SHARE * step_ms:
            place = {"x": now_ms + ms / 2, "y": 1, "yref": "paper", "yanchor": "bottom"}
            names.append({**place, "text": PALETTE[part].label, "showarrow": False})
            edges += [now_ms, now_ms + ms]
        now_ms += ms
    line = {"color": charts.NEUTRAL, "width": 1, "dash": "dot"}
    rules = [
        {"type": "line", "x0": x, "x1": x, "y0": 0, "y1": 1, "yref": "paper", "line": line}
        for x in dict.fromkeys(edges)
    ]
    return {"annotations": names, "shapes": rules}


def _peaks(summary: Summary) -> Panel:
    memories = {rank.rank: rank.memory for rank in summary.ranks if rank.memory}
    blocks: list[PageBlock] = []
    if highest := max(each.peak_bytes or 0 for each in memories.values()):
        unit, size = charts.byte_unit(highest)
        splits = [_split(each) for each in memories.values()]
        layers = [
            Layer(name, color, [split.get(name, 0) / size for split in splits])
            for name, color in {**MEMORY_COLORS, "kind not known": charts.NEUTRAL}.items()
        ]
        title = f"tensor memory at its peak ({unit})"
        blocks.append(charts.stacked("peak memory", list(memories), layers, title, unit))
    shown = {r.rank: r.memory for r in telling_ranks(summary, charts.MAX_ROWS) if r.memory}
    columns: dict[str, list[float | None]] = {
        "tensor peak": [each.peak_bytes for each in shown.values()],
        "growth per step": [each.growth_bytes_per_step for each in shown.values()],
        "reserved": [each.reserved_bytes for each in shown.values()],
        "process on device": [each.process_bytes for each in shown.values()],
        "host peak, with workers": [each.host_peak_bytes for each in shown.values()],
        "capacity": [each.capacity_bytes for each in shown.values()],
    }
    columns = {name: sizes for name, sizes in columns.items() if any(sizes)}
    rows = [
        [str(rank), each.peak_phase or "", *(cell(size, format_bytes) for size in sizes)]
        for (rank, each), *sizes in zip(shown.items(), *columns.values(), strict=True)
    ]
    blocks.append(Grid(["rank", "peak is during", *columns], rows, ("peak is during",)))
    return Panel("Peak by rank", blocks)


def _split(memory: Memory) -> dict[str, int]:
    known = {name: size for name, size in memory_parts(memory).items() if size is not None}
    return {**known, "kind not known": max((memory.peak_bytes or 0) - sum(known.values()), 0)}
