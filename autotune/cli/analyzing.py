"""What `autotune analyze` does. It imports no typer, which takes as long as reading a trace."""

import atexit
import gc
import os
import shlex
import sys
from pathlib import Path

from .output import print_json, stdout

# Each inflates all that comes before its part of a file, so more would gain little.
_MAX_PROCESSES = 8


def plain_paths(words: list[str]) -> list[Path]:
    """The paths of an `analyze [--json] PATH...` that leaves typer nothing to check or explain."""
    paths = [word for word in words[1:] if word != "--json"]
    plain = all(not path.startswith("-") and os.access(path, os.R_OK) for path in paths)
    return list(map(Path, paths)) if words[:1] == ["analyze"] and plain else []


def analyze_traces(paths: list[Path], output: Path | None, json: bool) -> None:
    # We call no BLAS routine, and starting a thread per core would slow numpy's import.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Traces make many objects and no cycles, so looking for cycles is all cost.
    gc.set_threshold(100_000)
    atexit.register(gc.freeze)
    # The thread that inflates needs the GIL for a moment, before each piece is done.
    sys.setswitchinterval(1e-4)
    # Once it has freed a block this large, glibc stops giving every piece's pages back to Linux.
    bytes(16 << 20)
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
