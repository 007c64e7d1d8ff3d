"""Which rank is late in which step, and what the others do meanwhile."""

import statistics
from collections import defaultdict
from typing import Any

from ..outline import Line
from ..palette import PALETTE
from ..rank_outline import NOTABLE_SHARE
from ..summary import PARTS, Part, RankSummary, Summary, Timeline
from ..units import format_ranks
from . import charts
from .blocks import Chart, Empty, PageBlock, Panel, View
from .overview import budget_chart

# The scale reaches at least this share of a step, so that jitter does not look like a straggler.
_LEAST_SCALE = 2 * NOTABLE_SHARE
# The share of the chart that a rank's name covers.
_POINTER_WIDTH = 0.09


def ranks(summary: Summary) -> View:
    timelines = [
        _timeline(summary, timeline, title)
        for timeline, title in zip(
            summary.timelines, ("A typical step", "The slowest step"), strict=False
        )
    ]
    panels = [_lateness(summary), *timelines]
    if len(summary.ranks) > charts.MAX_ROWS:
        chart = budget_chart("budget of all ranks", summary.ranks)
        panels.append(Panel("Step budget of all ranks", [chart], "drag across a chart to zoom"))
    return View("Ranks", panels)


def _working_ms(rank: RankSummary) -> list[float]:
    """Every rank's step is about as long, since they wait for each other. Their work is not."""
    own = [ms for part, ms in rank.series_ms.items() if part != "step" and "comm" not in part]
    return [sum(parts) for parts in zip(*own, strict=False)]


def _lateness(summary: Summary) -> Panel:
    title = "Who is late"
    working = {rank.rank: series for rank in summary.ranks if (series := _working_ms(rank))}
    if len(working) < 2:
        return Panel(title, [Empty("One rank was measured, so there is none to compare with.")])
    by_step = list(zip(*working.values(), strict=False))
    late_by_step = [
        [round(max(ms - typical, 0), 2) for ms in step]
        for step, typical in zip(by_step, map(statistics.median_low, by_step), strict=True)
    ]
    steps = list(range(1, len(by_step) + 1))
    step_axis = charts.counting_axis("measured step", len(steps))
    if len(working) <= charts.MAX_ROWS:
        labels = charts.rank_labels(working)
        cells = {"x": steps, "y": labels, "z": list(zip(*late_by_step, strict=True)), "ygap": 2}
        cells["xgap"] = int(len(steps) <= 100)
        where = "%{y}, step %{x}"
        height = max(charts.rows_height(len(labels)), 200)
        layout = {"xaxis": step_axis, "yaxis": charts.rows_axis(labels), "height": height}
    else:
        # A page is wider than it is high, so this way each of 512 ranks still has its pixels.
        cells = {"x": list(working), "y": steps, "z": late_by_step}
        where = "rank %{x}, step %{y}"
        rank_axis = charts.counting_axis("rank", len(working))
        layout = {"xaxis": rank_axis, "yaxis": step_axis, "annotations": _pointers(summary)}
    heat = {
        "type": "heatmap",
        **cells,
        "zmin": 0,
        "zmax": max(_LEAST_SCALE * summary.step_ms, *map(max, late_by_step)),
        "colorscale": [[0, "rgba(140,140,140,0.12)"], [1, charts.ACCENT]],
        "colorbar": {"title": {"text": "late by (ms)", "font": {"size": 13}}, "thickness": 12},
        "hovertemplate": f"{where}: late by %{{z}} ms<extra></extra>",
    }
    key = (
        "Purple is how much longer a rank worked than the median rank did, communication left "
        "out. A stripe along the steps is a straggler. Scattered cells are ranks late by turns."
    )
    if len(steps) == 1:
        key += " With only one step, the two cannot be told apart."
    return Panel(title, [Chart("lateness", [heat], layout), Line(key, "quiet")])


def _pointers(summary: Summary) -> list[dict[str, Any]]:
    late = [rank for each in summary.findings if each.kind == "straggler" for rank in each.ranks]
    named: list[int] = []
    for rank in sorted(late):
        if not named or rank - named[-1] > _POINTER_WIDTH * summary.world_size:
            named.append(rank)
    place = {"y": 1, "yref": "paper", "yanchor": "bottom", "showarrow": False}
    return [{**place, "x": rank, "text": format_ranks([rank])} for rank in named]


def _timeline(summary: Summary, timeline: Timeline, title: str) -> Panel:
    labels = charts.rank_labels(lane.rank for lane in timeline.lanes)
    stretches: defaultdict[Part, list[tuple[str, float, float]]] = defaultdict(list)
    for label, lane in zip(labels, timeline.lanes, strict=True):
        now_ms = lane.start_ms
        for part, ms in lane.parts_ms:
            stretches[part].append((label, round(now_ms, 3), ms))
            now_ms += ms
    bars = [
        {
            "type": "bar",
            "orientation": "h",
            "name": PALETTE[part].label,
            **dict(zip(("y", "base", "x"), zip(*stretches[part], strict=True), strict=True)),
            "customdata": [ms for _, _, ms in stretches[part]],
            "marker": {"color": PALETTE[part].color},
            "hovertemplate": "%{y}, %{fullData.name}: %{customdata:.3~r} ms<extra></extra>",
            # Named where there is room, so that it is not known by its colour alone.
            "texttemplate": PALETTE[part].label,
            "textposition": "inside",
            "insidetextanchor": "middle",
            "textangle": 0,
        }
        for part in PARTS
        if part in stretches
    ]
    layout = {
        "xaxis": charts.axis("time (ms)"),
        "yaxis": charts.rows_axis(labels),
        "barmode": "overlay",
        "height": charts.rows_height(len(labels)),
    }
    blocks: list[PageBlock] = [Chart(title.lower(), bars, layout)]
    if timeline.aligned:
        key = (
            "A rank that waits is not the slow one: look for the rank that is still working. Rows "
            "are lined up where the longest collective ends, so a later start is a later rank."
        )
        blocks.append(Line(key, "quiet"))
    elif len(labels) > 1:
        blocks.append(Line("Each row starts at 0: no collective was seen on all ranks.", "quiet"))
    subtitle = f"measured step {timeline.step + 1}"
    if len(labels) < len(summary.ranks):
        subtitle += f"; the {len(labels)} most telling of {len(summary.ranks)} ranks"
    return Panel(title, blocks, subtitle)
