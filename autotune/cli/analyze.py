"""`autotune analyze`"""

import gc
import os
import shlex
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .output import print_json, stdout

# Each inflates all that comes before its part of a file, so more would gain little.
_MAX_PROCESSES = 8


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="`.json` or `.json.gz` traces, or folders of them."),
    ],
    output: options.Output = None,
    json: options.Json = False,
) -> None:
    """Diagnose torch.profiler traces that you already have."""
    # Traces make many objects and no cycles, so looking for cycles is all cost.
    gc.set_threshold(100_000)
    from ..analysis.summarize import summarize
    from ..analysis.traces import read_job
    from ..folders import RUNS, new_folder
    from ..reports.summary import Environment

    folder = output and new_folder(output, "analyze")
    traces, notes = read_job(paths, _processes())
    records = [trace.record for trace in traces.values()]
    summary = summarize(records, traces, Environment(), notes)
    if json and folder is None:
        print_json(summary)
        return

    from ..profiling import save
    from ..reports.terminal import show_summary

    folder = folder or new_folder(None, "analyze")
    save(folder, summary)
    if json:
        print_json(summary)
        return
    following = ["view"] if folder.parent == RUNS else ["view", str(folder)]
    show_summary(stdout(), summary, folder, shlex.join(["autotune", *following]))


def _processes() -> int:
    # Only Linux has this call, and only there is it safe to fork.
    affinity = getattr(os, "sched_getaffinity", None)
    return min(len(affinity(0)), _MAX_PROCESSES) if affinity else 1
