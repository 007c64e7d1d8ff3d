"""Draws reports in the terminal.

Every string reaches rich as a printable `Text`, so that none is read as markup, as an emoji code or
as an escape sequence.
"""

import shlex
from pathlib import Path

from msgspec.structs import replace
from rich.cells import cell_len
from rich.console import Console, RenderableType
from rich.padding import Padding
from rich.table import Table
from rich.text import Text

from .comparison import Comparison
from .comparison_outline import comparison_outline
from .outline import Bars, Command, Grid, Item, Line, Section, Tone
from .redaction import for_terminal, shown_command
from .search import SearchResult
from .search_outline import offer_command, search_outline
from .summary import Summary
from .summary_outline import summary_outline
from .terminal_bars import draw_bars
from .units import one_line, printable
from .verification import Verification
from .verification_outline import verification_outline

MAX_RANKS = 6
MAX_HOT_SPOTS = 5
MAX_TRIALS = 10
INDENT = 2
STYLES: dict[Tone, str] = {
    "plain": "",
    "strong": "bold",
    "quiet": "dim",
    "warning": "bold yellow",
    "error": "bold red",
}


def show_summary(
    console: Console, summary: Summary, folder: Path | None, next_command: str | None
) -> None:
    sections = summary_outline(for_terminal(summary), MAX_RANKS, MAX_HOT_SPOTS, max_modules=0)
    _show(console, sections, folder, next_command)


def show_search(
    console: Console, result: SearchResult, folder: Path, next_command: str | None
) -> None:
    result = for_terminal(result)
    sections = search_outline(replace(result, script_faults=[]), MAX_TRIALS, folder)
    if result.script_faults:
        # In a terminal the eye is on the next command, which would meet the same fault.
        sections.append(Section("Mend first", [Line(e, "warning") for e in result.script_faults]))
    _show(console, sections, folder, next_command)
    if result.offered:
        command = printable(offer_command(result, folder))
        console.print(Text.assemble("To take the offer: ", (command, "bold")), soft_wrap=True)


def show_verification(
    console: Console, result: Verification, folder: Path, next_command: str | None
) -> None:
    _show(console, verification_outline(for_terminal(result)), folder, next_command)


def show_comparison(console: Console, result: Comparison) -> None:
    _show(console, comparison_outline(result), None, None)


def _show(
    console: Console, sections: list[Section], folder: Path | None, next_command: str | None
) -> None:
    for section in sections:
        if section.title:
            title = _text(section.title, "bold")
            if section.subtitle:
                title.append(f" ({one_line(section.subtitle)})", "not bold dim")
            console.print()
            console.print(title)
        margin = (0, 0, 0, INDENT if section.title else 0)
        for block in section.blocks:
            if isinstance(block, Command):
                label = (f"{' ' * 2 * INDENT}{block.label}: ", "dim")
                console.print(Text.assemble(label, printable(block.text)), soft_wrap=True)
                continue
            for drawing in _draw(console, block):
                _print_trimmed(console, Padding(drawing, margin, expand=False))
    if folder or next_command:
        console.print()
    # Left to the terminal to wrap, so that each can be copied whole.
    if folder:
        console.print(Text(f"Saved in {printable(str(folder))}"), soft_wrap=True)
    if next_command:
        command = printable(shown_command(shlex.split(next_command)))
        console.print(Text.assemble("Next: ", (command, "bold")), soft_wrap=True)


def _print_trimmed(console: Console, drawing: RenderableType) -> None:
    """Without the spaces that rich pads with, which wrap when pasted somewhere narrower."""
    for segments in console.render_lines(drawing, pad=False):
        line = Text.assemble(*((piece.text, piece.style or "") for piece in segments))
        line.rstrip()
        console.print(line, soft_wrap=True)


def _draw(console: Console, block: Line | Item | Grid | Bars) -> list[RenderableType]:
    width = console.width - INDENT
    match block:
        case Line():
            return [_text(block.text, STYLES[block.tone])]
        case Item():
            return [*_draw(console, block.head), *_details(block)]
        case Grid():
            return [
                _grid(block, width),
                *([_text(block.footnote, "dim")] if block.footnote else []),
            ]
        case Bars():
            return [*draw_bars(console, block, width)]


def _text(text: str, style: str = "") -> Text:
    return Text(one_line(text), style)


def _details(item: Item) -> list[RenderableType]:
    table = Table.grid(padding=(0, 2))
    table.add_column(no_wrap=True)
    table.add_column(overflow="fold")
    for label, text in item.details:
        style = STYLES["warning" if label == "warning" else "quiet"]
        # A detail keeps its lines: it may be code.
        table.add_row(_text(label, style), Text(printable(text)))
    return [Padding(table, (0, 0, 0, INDENT), expand=False)] if item.details else []


def _grid(grid: Grid, width: int) -> Table:
    needed = sum(max(map(cell_len, column)) for column in zip(grid.header, *grid.rows, strict=True))
    words = grid.words + grid.code
    roomy = bool(words) or needed + 2 * (len(grid.header) - 1) <= width
    table = Table(
        box=None, padding=(0, 2 if roomy else 1, 0, 0), pad_edge=False, header_style="dim"
    )
    for name, *cells in zip(grid.header, *grid.rows, strict=True):
        # A terminal can open `path:line` only if it is in one piece.
        whole = name == "line" and max(map(cell_len, cells), default=0) <= 0.4 * width
        # A figure is folded, never cut: half a number reads as another number.
        table.add_column(
            _text(name),
            justify="left" if name in words else "right",
            overflow="fold",
            no_wrap=whole,
        )
    for row in grid.rows:
        table.add_row(*map(_text, row))
    return table
