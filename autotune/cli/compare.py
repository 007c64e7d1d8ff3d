"""`autotune compare`"""

import math
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from ..errors import UsageError
from . import options
from .output import print_json, say, stdout

if TYPE_CHECKING:
    from ..reports.summary import Summary

_RUN = "An output folder of `profile` or `analyze`, or its summary.json."


def compare(
    before: Annotated[Path, typer.Argument(metavar="BEFORE", help=_RUN)],
    after: Annotated[Path, typer.Argument(metavar="AFTER", help="Another one.")],
    fail_below: Annotated[
        float | None,
        typer.Option(
            metavar="RATIO", help="Exit with 1 if AFTER has less than this share of BEFORE's speed."
        ),
    ] = None,
    json: options.Json = False,
    markdown: Annotated[bool, typer.Option("--markdown", help="Print Markdown.")] = False,
) -> None:
    """Say what changed between two profiles, and whether it is more than noise."""
    if json and markdown:
        raise UsageError("give --json or --markdown, not both")
    if fail_below is not None and not 0 < fail_below < math.inf:
        raise UsageError(f"--fail-below takes a ratio above 0, such as 0.9, not {fail_below}")
    from ..analysis import comparison
    from ..reports.comparison_outline import comparison_outline
    from ..reports.markdown import to_markdown
    from ..reports.terminal import show_comparison

    result = comparison.compare(_read(before), _read(after), (str(before), str(after)), fail_below)
    if json:
        print_json(result)
    elif markdown:
        print(to_markdown(comparison_outline(result)), end="")
    else:
        show_comparison(stdout(), result)
    if result.gate and not result.gate.passed:
        if json or markdown:
            say(f"autotune: the speed-up of {result.speedup:.4g}x is below {fail_below:g}x")
        raise typer.Exit(1)


def _read(path: Path) -> "Summary":
    from ..reports import storage, summary
    from ..reports.redaction import redacted
    from ..reports.runs import document_path

    if not path.exists():
        raise UsageError(f"{path}: no such file or folder")
    file = path / "summary.json" if path.is_dir() else path
    if not file.exists():
        other = document_path(path)
        held = f"holds a {other.name} and no summary.json" if other else "holds no summary.json"
        raise UsageError(
            f"{path} {held}. Name a folder that `autotune profile` or `autotune analyze` wrote; "
            "to measure a config, use `autotune profile --config`."
        )
    try:
        found = storage.read(file, summary.Summary, summary.SCHEMA)
    except ValueError as error:
        raise UsageError(str(error)) from None
    if not found.step_ms > 0:
        raise UsageError(f"{file} holds no step time")
    # An earlier version may have stored more than is shown today.
    return redacted(found)
