"""Times `autotune analyze`: beside HTA, on a very large trace, and as the ranks grow.

    python -m venv /tmp/hta && /tmp/hta/bin/pip install HolisticTraceAnalysis==0.5.0
    python benchmarks/analyze.py --hta-venv /tmp/hta --traces FOLDER

Every figure is of a whole process. Prints Markdown tables.
"""

import argparse
import contextlib
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path
from typing import NamedTuple

import psutil

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from support.traces import Plan, simulate, write_job  # noqa: E402

ANALYZE = [Path(sys.executable).with_name("autotune"), "analyze", "--json"]
# The two HTA results that `analyze` also gives: the time breakdown and the overlap.
HTA = """
import sys
from hta.trace_analysis import TraceAnalysis
analysis = TraceAnalysis(trace_dir=sys.argv[1], include_last_profiler_step=True)
print(analysis.get_temporal_breakdown(visualize=False))
print(analysis.get_comm_comp_overlap(visualize=False))
"""
# Linux counts a child's peak memory from its parent's size, so a small process starts each one.
MEASURE = """
import os, subprocess, sys, time
start = time.perf_counter()
child = subprocess.Popen(sys.argv[1:], stdout=subprocess.DEVNULL)
_, status, usage = os.wait4(child.pid, 0)
print(time.perf_counter() - start, usage.ru_utime + usage.ru_stime, usage.ru_maxrss * 1024 / 1e6)
sys.exit(os.waitstatus_to_exitcode(status))
"""


class Cost(NamedTuple):
    wall_s: float
    cpu_s: float
    peak_mb: float

    def cells(self):
        return [f"{self.wall_s:.2f}", f"{self.cpu_s:.2f}", f"{self.peak_mb:.0f}"]


COST_COLUMNS = ["Wall (s)", "CPU (s)", "Peak memory (MB)"]


def measure(command, folder):
    # An installed package has its bytecode, so a checkout may write its own.
    env = {name: value for name, value in os.environ.items() if name != "PYTHONDONTWRITEBYTECODE"}
    words = [sys.executable, "-c", MEASURE, *map(str, command)]
    done = subprocess.run(words, cwd=folder, env=env, capture_output=True, text=True)
    if done.returncode:
        sys.exit(f"{command[0]} failed:\n{done.stderr}")
    return Cost(*map(float, done.stdout.split()))


def analyze(path, folder):
    return measure([*ANALYZE, path], folder)


def joint_peak_mb(path, folder):
    """Of all its processes at once, counting a shared page once. Sampling slows the run."""
    process = psutil.Popen([*ANALYZE, path], cwd=folder, stdout=subprocess.DEVNULL)
    peak = 0
    while process.poll() is None:
        with contextlib.suppress(psutil.Error):
            family = [process, *process.children(recursive=True)]
            peak = max(peak, sum(each.memory_full_info().pss for each in family))
        time.sleep(0.01)
    if process.returncode:
        sys.exit(f"analyze exited with {process.returncode}")
    return peak / 1e6


def median(costs):
    return Cost(*map(statistics.median, zip(*costs, strict=True)))


def table(columns, rows):
    for row in [columns, ["---"] * len(columns), *rows]:
        print("|", " | ".join(map(str, row)), "|")
    print(flush=True)


def beside_hta(options, folder):
    traces = options.traces.resolve()
    hta = [options.hta_venv.resolve() / "bin/python", "-c", HTA, traces]
    runs = [(analyze(traces, folder), measure(hta, folder)) for _ in range(options.repeats)]
    ours, theirs = map(median, zip(*runs, strict=True))
    ratios = [f"{their / our:.1f}x" for our, their in zip(ours, theirs, strict=True)]
    rows = [["`autotune analyze --json`", *ours.cells()], ["HTA", *theirs.cells()]]
    table(
        [f"{traces.name}, median of {options.repeats}", *COST_COLUMNS], [*rows, ["Ratio", *ratios]]
    )


def write_large(path, size_bytes):
    """Repeats one step. It has no flow events or stacks, so the reader can skip nothing."""
    rank = simulate(Plan(world_size=2, steps=1, layers=2000, kernel_ms=0.1))[0]
    step_us = 1000 * rank.device_free
    templates = []
    for event in rank.events:
        ts, correlation = event["ts"], event["args"].get("correlation", 0)
        args = event["args"] | {"correlation": "@ID", "External id": 1, "Ev Idx": 1}
        text = json.dumps(event | {"ts": "@TS", "args": args})
        templates.append((text.replace('"@TS"', "%.3f").replace('"@ID"', "%d"), ts, correlation))
    head, _ = json.dumps(rank.document() | {"traceEvents": "@"}).split('"@"')
    steps = 0
    with path.open("w") as file:
        file.write(head)
        while file.tell() < size_bytes:
            text = ",\n".join(
                template % (ts + steps * step_us, correlation + steps * len(templates))
                for template, ts, correlation in templates
            )
            file.write(("," if steps else "[") + text.replace("Step#5", f"Step#{steps}"))
            steps += 1
        file.write("]}")
    return steps * len(templates)


def large_trace(options, folder):
    path = folder / "large.json"
    events = write_large(path, options.large_mb * 1e6)
    row = [f"{path.stat().st_size / 1e6:.0f}", f"{events:,}", *analyze(path, folder).cells()]
    row.append(f"{joint_peak_mb(path, folder):.0f}")
    path.unlink()
    table(["Trace (MB)", "Events", *COST_COLUMNS, "All processes (MB)"], [row])


def growing_ranks(options, folder):
    rows, previous = [], None
    for ranks in options.ranks:
        traces = folder / f"ranks-{ranks}"
        write_job(traces, Plan(world_size=ranks, layers=48, slowdown={ranks - 1: 1.5}), ".json.gz")
        cost = analyze(traces, folder)
        added = previous and (cost.wall_s - previous[1]) / (ranks - previous[0])
        rows.append([ranks, *cost.cells(), f"{1000 * added:.1f}" if previous else ""])
        previous = ranks, cost.wall_s
    table(["Ranks", *COST_COLUMNS, "Per added rank (ms)"], rows)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--hta-venv", type=Path, help="a virtual environment with HTA 0.5.0")
    parser.add_argument(
        "--traces",
        type=Path,
        default=ROOT.parent / "shared/traces/allreduce-v100-memory",
        help="the folder of traces that both tools read",
    )
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--large-mb", type=int, default=1000, help="0 leaves this part out")
    parser.add_argument("--ranks", type=int, nargs="*", default=[8, 32, 128, 512])
    options = parser.parse_args()
    if options.hta_venv and not options.traces.is_dir():
        parser.error(f"{options.traces} is no folder: name one with --traces")
    start = time.perf_counter()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        analyze(write_job(folder / "warm-up", Plan())[0], folder)
        if options.hta_venv:
            beside_hta(options, folder)
        if options.large_mb:
            large_trace(options, folder)
        if options.ranks:
            growing_ranks(options, folder)
    print(f"took {time.perf_counter() - start:.0f} s", file=sys.stderr)


if __name__ == "__main__":
    main()
