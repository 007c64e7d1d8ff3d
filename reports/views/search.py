"""A search: what it recommends, what each change is worth, and how it got there."""

import shlex
from itertools import accumulate
from typing import Any

from ..outline import Grid, Item, Line
from ..recommended import config_yaml
from ..search import Recommendation, SearchResult, Trial
from ..search_outline import describe_trial, offer_command, search_outline
from ..units import format_config, format_speedup
from . import charts
from .blocks import Card, Chart, Empty, PageBlock, Panel, Snippet, View

_AFTER_THE_CHARTS = ("Trials", "Declined", "Notes", "Families")
# By `describe_trial`. Shapes tell them apart where colours do not.
_MARKERS: dict[str, dict[str, Any]] = {
    "complete": {"symbol": "circle", "color": charts.ACCENT, "size": 9, "opacity": 0.7},
    "pruned": {"symbol": "circle-open", "color": charts.NEUTRAL, "size": 9},
    "rejected": {"symbol": "x", "color": charts.NEUTRAL, "size": 10},
    "baseline": {"symbol": "square", "size": 12},
    "recommended": {"symbol": "star", "color": charts.ACCENT, "size": 19},
    "offered": {"symbol": "star-open", "color": charts.ACCENT, "size": 19},
}


def search(result: SearchResult) -> View:
    panels = [Panel.of(section) for section in search_outline(result)]
    if result.command:
        panels[0].blocks.append(Line(f"Target: {shlex.join(result.command)}", "quiet"))
    for panel in panels:
        if panel.title == "Recommended":
            panel.blocks = _chosen(result.recommended, "recommended.yaml", panel.blocks)
        elif panel.title == "Offered" and result.offered:
            *blocks, ways = panel.blocks
            command = Snippet(offer_command(result), "offered.yaml is in this search's folder.")
            panel.blocks = [*_chosen(result.offered, "offered.yaml", blocks), ways, command]
        elif panel.title == "Declined":
            items = [block for block in panel.blocks if isinstance(block, Item)]
            rows = [[item.head.text, *(text for _, text in item.details)] for item in items]
            panel.blocks = [Grid(["setting", "why"], rows, ("setting", "why"))]
    later = (index for index, panel in enumerate(panels) if panel.title in _AFTER_THE_CHARTS)
    index = next(later, len(panels))
    panels[index:index] = [_worth(result), _progress(result), _memory(result)]
    return View("Search", panels)


def _chosen(chosen: Recommendation, file: str, blocks: list[PageBlock]) -> list[PageBlock]:
    """The outcome comes last in a terminal, where the eye is. On a page it comes first."""
    *changes, outcome = blocks
    caption = f"This is {file}. To train with it, give it to autotune run --config."
    first = Card([outcome, Snippet(config_yaml(chosen.config), caption)])
    return [first, *(Card([each]) if isinstance(each, Item) else each for each in changes)]


def _worth(result: SearchResult) -> Panel:
    changes = [change for change in result.recommended.changes if change.worth is not None]
    if not changes:
        return Panel(None, [])
    changes.sort(key=lambda change: -(change.worth or 0))
    labels = [charts.inert(format_config({change.key: change.value})) for change in changes]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": labels,
        # From 1x, which is no gain.
        "base": 1,
        "x": [(change.worth or 1) - 1 for change in changes],
        "text": [format_speedup(change.worth) for change in changes],
        "textposition": "outside",
        "cliponaxis": False,
        "marker": {"color": charts.ACCENT},
        "hoverinfo": "skip",
    }
    layout = {
        "xaxis": charts.axis("speed-up over the same config without it", ticksuffix="x"),
        "yaxis": charts.rows_axis(labels),
        "height": charts.rows_height(len(labels)),
        "showlegend": False,
    }
    return Panel("What each change is worth", [Chart("worth", [bars], layout)])


def _points(result: SearchResult, trials: list[Trial], x: dict[int, float]) -> list[dict[str, Any]]:
    groups = {name: [t for t in trials if describe_trial(result, t) == name] for name in _MARKERS}
    return [
        {
            "type": "scatter",
            "mode": "markers",
            "name": "pruned (stopped early, as slow)" if name == "pruned" else name,
            "x": [x[trial.number] for trial in group],
            "y": [trial.step_ms for trial in group],
            "text": [charts.inert(f"#{t.number} {format_config(t.config)}") for t in group],
            "marker": _MARKERS[name],
            "cliponaxis": False,
            "hovertemplate": "%{text}<br>%{y:.3~r} ms a step<extra></extra>",
        }
        for name, group in groups.items()
        if group
    ]


def _step_axis() -> dict[str, Any]:
    return charts.axis("time per step (ms), lower is better", rangemode="tozero")


def _progress(result: SearchResult) -> Panel:
    timed = [trial for trial in result.trials if trial.step_ms is not None]
    if not timed:
        return Panel("Progress", [Empty("No trial has been timed yet.")])
    complete = [trial for trial in timed if trial.state == "complete"]
    best_ms = list(accumulate((trial.step_ms or 0 for trial in complete), min))
    best = {
        "type": "scatter",
        "mode": "lines",
        "name": "best so far",
        "x": [*(trial.number for trial in complete), result.trials[-1].number],
        "y": [*best_ms, *best_ms[-1:]],
        "line": {"shape": "hv", "color": charts.NEUTRAL, "width": 1.5},
        "hoverinfo": "skip",
    }
    points = _points(result, timed, {trial.number: trial.number for trial in timed})
    layout = {"xaxis": charts.counting_axis("trial", len(result.trials)), "yaxis": _step_axis()}
    key = (
        "A trial is one short run, so its time is rough. The recommendation and its speed-up come "
        "from fresh runs, and may be a simpler config than the fastest trial's."
    )
    return Panel("Progress", [Chart("progress", [best, *points], layout), Line(key, "quiet")])


def _memory(result: SearchResult) -> Panel:
    title = "Speed against memory"
    known = [trial for trial in result.trials if trial.step_ms is not None and trial.peak_bytes]
    if not known:
        return Panel(title, [Empty("No trial's peak memory has been measured.")])
    unit, size = charts.byte_unit(max(trial.peak_bytes or 0 for trial in known))
    points = _points(result, known, {t.number: (t.peak_bytes or 0) / size for t in known})
    layout = {
        "xaxis": charts.axis(f"peak memory per rank ({unit})", rangemode="tozero"),
        "yaxis": _step_axis(),
    }
    return Panel(title, [Chart("speed against memory", points, layout)])
