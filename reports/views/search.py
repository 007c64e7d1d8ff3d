"""A search: what it recommends, what each change is worth, and how it got there."""

import shlex
import textwrap
from itertools import accumulate
from typing import Any

from ..outline import Grid, Item, Line
from ..recommended import config_file, config_yaml, tuned_on_comment
from ..search import Recommendation, SearchResult, Trial
from ..search_outline import describe_trial, failed_trials, offer_command, search_outline
from ..units import format_config, format_speedup
from . import charts
from .blocks import Card, Chart, Empty, Fold, PageBlock, Panel, Snippet, View

_AFTER_THE_CHARTS = ("Trials", "Declined", "Notes", "Families")
# By `describe_trial`. Shapes tell them apart where colours do not.
_MARKERS: dict[str, dict[str, Any]] = {
    "complete": {"symbol": "circle", "color": charts.ACCENT, "size": 9, "opacity": 0.7},
    "pruned": {"symbol": "circle-open", "color": charts.NEUTRAL, "size": 9},
    "rejected": {"symbol": "x", "color": charts.NEUTRAL, "size": 10},
    "failed": {"symbol": "x-open", "color": charts.NEUTRAL, "size": 10},
    "out of memory": {"symbol": "triangle-up", "color": charts.WARNING, "size": 11},
    "passed over": {"symbol": "diamond-open", "color": charts.ACCENT, "size": 10},
    "baseline": {"symbol": "square", "size": 12},
    "recommended": {"symbol": "star", "color": charts.ACCENT, "size": 19},
    "offered": {"symbol": "star-open", "color": charts.ACCENT, "size": 19},
}
_LEGEND = {
    "pruned": "pruned (stopped early, as slow)",
    "out of memory": "out of memory, or over the limit",
}
_LABEL_CHARACTERS = 70


def search(result: SearchResult, now: float | None) -> View:
    panels = [Panel.of(section) for section in search_outline(result, now=now)]
    panels[0].blocks = _cards(panels[0].blocks)
    if result.command:
        panels[0].blocks.append(Line(f"Target: {shlex.join(result.command)}", "quiet"))
    for panel in panels:
        if panel.title == "Recommended":
            panel.blocks = _chosen(result, result.recommended, "recommended.yaml", panel.blocks)
        elif panel.title == "Best without loss of precision" and result.best_exact:
            panel.blocks.append(_config(result, result.best_exact, "recommended-exact.yaml"))
        elif panel.title == "Offered" and result.offered:
            *blocks, ways = panel.blocks
            command = Snippet(offer_command(result), "offered.yaml is in this search's folder.")
            panel.blocks = [*_chosen(result, result.offered, "offered.yaml", blocks), ways, command]
        elif panel.title == "Failed and rejected trials":
            panel.blocks = [_failure(result, trial) for trial in failed_trials(result)]
        elif panel.title == "Declined":
            items = [block for block in panel.blocks if isinstance(block, Item)]
            rows = [[item.head.text, *(text for _, text in item.details)] for item in items]
            panel.blocks = [Grid(["setting", "why"], rows, ("setting", "why"))]
    later = (index for index, panel in enumerate(panels) if panel.title in _AFTER_THE_CHARTS)
    index = next(later, len(panels))
    panels[index:index] = [_worth(result), _progress(result), _memory(result)]
    return View("Search", panels)


def _cards(blocks: list[PageBlock]) -> list[PageBlock]:
    return [Card([each]) if isinstance(each, Item) else each for each in blocks]


def _chosen(
    result: SearchResult, chosen: Recommendation, file: str, blocks: list[PageBlock]
) -> list[PageBlock]:
    """The outcome comes last in a terminal, where the eye is. On a page it comes first."""
    *changes, outcome = blocks
    return [Card([outcome, _config(result, chosen, file)]), *_cards(changes)]


def _config(result: SearchResult, chosen: Recommendation, file: str) -> Snippet:
    """The file's other comments say what the page says around it."""
    lines = [config_yaml(chosen.config)]
    if result.tuned_on:
        lines.append(tuned_on_comment(result.tuned_on))
    caption = (
        f"Copy takes the whole of {file}, with its comments. "
        "To train with it, give it to autotune run --config."
    )
    return Snippet("\n".join(lines), caption, config_file(result, chosen, chosen.config))


def _failure(result: SearchResult, trial: Trial) -> Card:
    head = f"#{trial.number} {describe_trial(result, trial)}, with {format_config(trial.config)}"
    details = [("why", trial.reason)] if trial.reason else []
    if trial.log:
        details.append(("log", f"{trial.log}, in this search's folder"))
    texts = {"The whole error": trial.detail, "The end of the log": trial.output}
    folds = [Fold(f"{name} of #{trial.number}", [Snippet(t)]) for name, t in texts.items() if t]
    return Card([Item(Line(head, "strong"), details), *folds])


def _worth(result: SearchResult) -> Panel:
    # One that was not measured keeps its row, or the others would seem to explain the whole gain.
    changes = sorted(result.recommended.changes, key=lambda change: -(change.worth or 0))
    if not any(change.worth for change in changes):
        return Panel(None, [])
    labels = [_label(format_config({change.key: change.value})) for change in changes]
    bars = {
        "type": "bar",
        "orientation": "h",
        "y": labels,
        # From 1x, which is no gain.
        "base": 1,
        "x": [(change.worth or 1) - 1 for change in changes],
        "text": [format_speedup(c.worth) if c.worth else "not measured" for c in changes],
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
    key = "Each change is taken out alone, so the figures need not multiply to the whole speed-up."
    return Panel("What each change is worth", [Chart("worth", [bars], layout), Line(key, "quiet")])


def _label(text: str) -> str:
    cut = len(text) > _LABEL_CHARACTERS
    return charts.inert(f"{text[:_LABEL_CHARACTERS]}..." if cut else text)


def _hover(trial: Trial) -> str:
    lines = textwrap.wrap(f"#{trial.number} {format_config(trial.config)}", _LABEL_CHARACTERS)
    lines += textwrap.wrap(trial.passed_over or trial.reason or "", _LABEL_CHARACTERS, max_lines=4)
    return "<br>".join(map(charts.inert, lines))


def _points(result: SearchResult, trials: list[Trial], x: dict[int, float]) -> list[dict[str, Any]]:
    groups = {name: [t for t in trials if describe_trial(result, t) == name] for name in _MARKERS}
    return [
        {
            "type": "scatter",
            "mode": "markers",
            "name": _LEGEND.get(name, name),
            "x": [x[trial.number] for trial in group],
            "y": [trial.step_ms for trial in group],
            "text": [_hover(trial) for trial in group],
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
        "A trial is a few steps, timed beside the best so far and given at the baseline's pace, so "
        "its time is rough. The speed-up comes from fresh blocks of steps that alternate with the "
        "baseline, and the recommended config may be simpler than the fastest trial's."
    )
    return Panel("Progress", [Chart("progress", [best, *points], layout), Line(key, "quiet")])


def _memory(result: SearchResult) -> Panel:
    title = "Speed against memory"
    known = [trial for trial in result.trials if trial.peak_bytes]
    if not known:
        return Panel(title, [Empty("No trial's peak memory has been measured.")])
    unit, size = charts.byte_unit(max(trial.peak_bytes or 0 for trial in known))
    peaks = {trial.number: (trial.peak_bytes or 0) / size for trial in known}
    traces = _points(result, [trial for trial in known if trial.step_ms is not None], peaks)
    layout = {
        "xaxis": charts.axis(f"peak memory per rank ({unit})", rangemode="tozero"),
        "yaxis": _step_axis(),
        "showlegend": True,
    }
    untimed = [t for t in known if t.step_ms is None and t.state == "out_of_memory"]
    if untimed:
        traces.append(_untimed(untimed, peaks))
        layout["yaxis2"] = {"overlaying": "y", "range": [0, 1], "visible": False}
    return Panel(title, [Chart("speed against memory", traces, layout)])


def _untimed(trials: list[Trial], peaks: dict[int, float]) -> dict[str, Any]:
    """An upright line at each peak, since a point would claim a step time."""
    return {
        "type": "scatter",
        "mode": "lines",
        "name": "out of memory before it was timed",
        "x": [peaks[trial.number] for trial in trials for _ in range(4)],
        "y": [0, 0.5, 1, None] * len(trials),
        "yaxis": "y2",
        "text": [_hover(trial) for trial in trials for _ in range(4)],
        "line": {"color": charts.WARNING, "dash": "dot", "width": 1.5},
        "hovertemplate": "%{text}<extra></extra>",
    }
