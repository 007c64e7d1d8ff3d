"""Stacked bars of the step budget, in characters."""

from rich.console import Console
from rich.text import Text

from .outline import Bars
from .palette import PALETTE
from .summary import PARTS, Part

MAX_CELLS = 90


def draw_bars(console: Console, bars: Bars, width: int) -> list[Text]:
    """One line for each bar, all on one scale, and a legend."""
    longest_ms = max((sum(budget.values()) for budget in bars.budgets_ms.values()), default=0)
    if longest_ms <= 0:
        return []
    # Sixteen colours cannot keep nine parts apart.
    blocks = (
        console.color_system in ("256", "truecolor")
        and not console.no_color
        and not console.options.ascii_only
    )

    def paint(part: Part, cells: int) -> tuple[str, str]:
        look = PALETTE[part]
        return ("▇" if blocks else look.letter) * cells, look.color

    margin = max(map(len, bars.budgets_ms)) + 2
    cells_per_ms = max(1, min(MAX_CELLS, width - margin)) / longest_ms
    lines = []
    drawn = set()
    for label, budget in bars.budgets_ms.items():
        line = Text(label.ljust(margin))
        elapsed_ms = 0.0
        for part, ms in budget.items():
            # Rounding the edges, not the widths, keeps equal steps equally long.
            cells = round((elapsed_ms + ms) * cells_per_ms) - round(elapsed_ms * cells_per_ms)
            elapsed_ms += ms
            if cells > 0:
                line.append(*paint(part, cells))
                drawn.add(part)
        lines.append(line)
    keys = [Text.assemble(paint(p, 1), f" {PALETTE[p].label}") for p in PARTS if p in drawn]
    legend = Text("  ").join(keys)
    return [*lines, Text(" " * margin) + legend if margin + len(legend) <= width else legend]
