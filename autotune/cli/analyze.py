"""`autotune analyze`"""

import atexit
import gc
import os
import shlex
import sys
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .output import print_json, stdout


def analyze(
    paths: Annotated[
        list[Path],
        typer.Argument(metavar="PATH...", help="`.json` or `.json.gz` traces, or folders of them."),
    ],
    output: options.Output = None,
    json: options.Json = False,
) -> None:
    """Diagnose torch.profiler traces that you already have."""
    # We call no BLAS routine, and starting a thread per core would slow numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Traces make many objects and no cycles, so looking for cycles is all cost.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # The thread that inflates needs the GIL for a moment, before each piece is done.
    sys.setswitchinterval(1e-4)
    from ..analysis.summarize import summarize
    from ..analysis.traces import read_job
    from ..folders import RUNS, new_folder
    from ..reports.summary import Environment

    folder = output and new_folder(output, "analyze")
    traces, notes = read_job(paths)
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
