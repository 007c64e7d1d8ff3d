"""The verdict, the findings and the step budget."""

import shlex

from ..outline import Grid, Item, Line
from ..palette import PALETTE
from ..rank_outline import budget_section, telling_ranks
from ..recommended import config_yaml
from ..summary import PARTS, Finding, RankSummary, Summary
from ..summary_outline import describe_context, describe_finding
from .blocks import Card, Chart, PageBlock, Panel, Snippet, View
from .charts import MAX_ROWS, Layer, stacked

HOW_TO_APPLY = "Save as fix.yaml, and give --config fix.yaml to autotune verify and autotune run."


def overview(summary: Summary) -> View:
    opening: list[PageBlock] = [Line(summary.verdict, "strong"), *describe_context(summary)]
    if summary.environment.command:
        opening.append(Line(shlex.join(summary.environment.command), "quiet"))
    panels = [
        Panel(None, opening),
        Panel("Findings", [_finding(finding, summary) for finding in summary.findings]),
        *_budget(summary),
        Panel("Notes", [Line(note) for note in summary.notes]),
    ]
    return View("Overview", panels)


def _finding(finding: Finding, summary: Summary) -> Card:
    item = describe_finding(finding, summary)
    details = [detail for detail in item.details if detail[0] != "config"]
    card = Card([Item(item.head, details)], finding.severity)
    if finding.config:
        card.blocks.append(Snippet(config_yaml(finding.config), HOW_TO_APPLY))
    return card


def _budget(summary: Summary) -> list[Panel]:
    ranks = telling_ranks(summary, MAX_ROWS)
    if not ranks:
        return []
    section = budget_section(summary, ranks)
    words = [block for block in section.blocks if isinstance(block, Grid | Line)]
    panels = [Panel(section.title, [_chart("budget", ranks), *words], section.subtitle)]
    if len(ranks) < len(summary.ranks):
        chart = _chart("budget of all ranks", summary.ranks)
        panels.append(Panel("Step budget of all ranks", [chart], "drag across it to zoom"))
    return panels


def _chart(name: str, ranks: list[RankSummary]) -> Chart:
    layers = [
        Layer(PALETTE[part].label, PALETTE[part].color, [r.budget_ms.get(part) for r in ranks])
        for part in PARTS
    ]
    return stacked(name, [rank.rank for rank in ranks], layers, "time per step (ms)", "ms")
