"""`autotune analyze`"""

from pathlib import Path
from typing import Annotated

import typer

from . import options
from .analyzing import analyze_traces


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="`.json` or `.json.gz` traces, or folders of them."),
    ],
    output: options.Output = None,
    json: options.Json = False,
) -> None:
    """Diagnose torch.profiler traces that you already have."""
    analyze_traces(paths, output, json)
