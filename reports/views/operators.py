"""The costliest operators and kernels, and the traces that they come from."""

from pathlib import Path

from ..outline import Grid, Line
from ..runs import stored_traces
from ..summary import Operator, Summary
from .blocks import Downloads, Empty, PageBlock, Panel, Snippet, View


def operators(summary: Summary, folder: Path) -> View:
    if not any(rank.trace for rank in summary.ranks):
        why = "No step was traced, which happens when the script ends before the measurement does."
        return View("Operators", [Panel("Operators", [Empty(why)])])
    several = len(summary.ranks) > 1
    scope = "per traced step" + (", mean over the ranks" if several else "")
    host = (
        "Time on the host, without the operators that each one calls. Tracing inflates it, and "
        "Python between the operators is not listed."
    )
    if summary.kernels:
        host += " On a GPU this is the time to launch the work, or to wait for it."
    device = "Time on the GPU. An NCCL kernel's time includes its wait for the other ranks."
    panels = [
        Panel("Top kernels", _table("kernel", summary.kernels, several, device), scope),
        Panel("Top operators", _table("operator", summary.operators, several, host), scope),
        Panel("Raw traces", _traces(summary, folder)),
    ]
    return View("Operators", panels)


def _table(kind: str, rows: list[Operator], several: bool, key: str) -> list[PageBlock]:
    header = [kind, "calls", "time (ms)", "most on one rank (ms)", "that rank"]
    cells = [
        [
            row.name,
            f"{round(row.calls, 1):g}",
            f"{row.ms:.3f}",
            f"{row.most_ms:.3f}",
            str(row.most_on_rank),
        ]
        for row in rows
    ]
    width = None if several else 3
    grid = Grid(header[:width], [row[:width] for row in cells], (kind,))
    return [grid, Line(key, "quiet")] if rows else []


def _traces(summary: Summary, folder: Path) -> list[PageBlock]:
    how = "Open a trace at ui.perfetto.dev to see every operator on a timeline."
    if stored := stored_traces(summary, folder):
        return [Line(how), Downloads({f"rank {rank}": path for rank, path in stored.items()})]
    files = [rank.trace.file for rank in summary.ranks if rank.trace and rank.trace.file]
    caption = "They are not in the output folder. This is where they were read from."
    return [Line(how), Snippet("\n".join(files), caption)] if files else []
