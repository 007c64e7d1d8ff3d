"""Whether a config that a running job has switched to is as fast as one that it started with.

    python benchmarks/switching.py [--repeats 5] [--only KEY...]

Each repeat starts the script cold with each value, as `autotune run` would, and times it. Between
those, one launch switches to all the values: from the script's own settings, and from the slowest
other config. It is a new one for each repeat, since a launch keeps a pace of its own. Where single
blocks are noisy, a repeat is the mean of several, taken in turn.
The slow link needs root. Prints a Markdown table.
"""

import argparse
import statistics
import subprocess
import sys
import tempfile
from pathlib import Path

from workloads import Workload, print_header, print_row

from autotune.launch.target import Target
from autotune.probes.schedule import Window
from autotune.reports.units import format_config
from autotune.search.budget import Budget
from autotune.search.objective import baseline_window, block_window
from autotune.search.options import Options
from autotune.search.trial_runner import TrialRunner

PLANTED = Workload("planted.py --compute-ms 1 --accumulate 2 --load-ms 1 --steps 9999", "1gbit")
PICTURES = Workload("examples/image_classifier.py --steps 9999")
WORKERS = {"num_workers": 2}
CASES = [
    (PLANTED, WORKERS),
    (PLANTED, {**WORKERS, "prefetch_factor": 4}),
    (PLANTED, {**WORKERS, "persistent_workers": True}),
    (PLANTED, {"bucket_cap_mb": 0.25}),
    (PLANTED, {"gradient_as_bucket_view": True}),
    (PLANTED, {"static_graph": True}),
    (PLANTED, {"defer_gradient_sync": True}),
    (PLANTED, {"gradient_compression": "bf16"}),
    (PLANTED, {"precision": "bf16"}),
    (PLANTED, {"fused_optimizer": True}),
    (PLANTED, {"activation_checkpointing": True}),
    (PLANTED, {"accumulation_steps": 4}),
    (PLANTED, {"align_gc": True}),
    (PICTURES, {"channels_last": True}),
    (PICTURES, {"compile": True}),
]
WORST = {
    PLANTED: {
        "num_workers": 8,
        "bucket_cap_mb": 0.01,
        "precision": "bf16",
        "accumulation_steps": 8,
    },
    PICTURES: {"num_workers": 4, "bucket_cap_mb": 0.01, "precision": "bf16"},
}
FRESH = Window(warmup=5, steps=8, traced_steps=0)
BLOCKS = {PLANTED: 1, PICTURES: 8}


def silent(*arguments):
    pass


def one_repeat(workload, configs, folder):
    """For each config, its step times: from cold, switched to, and after the worst."""
    target = Target.parse(workload.script(), 2)
    live, cold = (TrialRunner(target, [], folder / n, Budget(), silent, silent) for n in "ab")
    baseline = live.first("", {}, baseline_window(Options())).summary

    def after(other, config):
        live.measure("", other, {}, Window(warmup=1, steps=1, traced_steps=0))
        return live.measure("", config, {}, block_window(Options(), baseline, config)).step_ms

    rows = []
    for config in configs:
        turns = []
        for _ in range(BLOCKS[workload]):
            # It waits, idle, while the other is timed.
            fresh_ms = cold.measure("", config, config, FRESH).step_ms
            turns.append((fresh_ms, after({}, config), after(WORST[workload], config)))
        rows.append(list(map(statistics.fmean, zip(*turns, strict=True))))
        cold.stop()
    live.stop()
    return rows


def compare(workload, configs, repeats, folder):
    results = [one_repeat(workload, configs, folder / str(number)) for number in range(repeats)]
    for config, *rows in zip(configs, *results, strict=True):
        fresh_ms, *switched = map(statistics.median, zip(*rows, strict=True))
        differences = (f"{ms / fresh_ms - 1:+.1%}" for ms in switched)
        print_row(f"`{format_config(config)}`", f"{fresh_ms:.1f} ms", *differences)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--repeats", type=int, default=5)
    parser.add_argument("--only", nargs="+", help="keys")
    parser.add_argument("--inside", type=int, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside is None:
        print_header("Config", "Fresh launch", "Live", "Live, after the worst")
        for index, workload in enumerate(WORST):
            command = [sys.executable, *sys.argv, "--inside", str(index)]
            subprocess.run(workload.within_link(command), check=True)
        return
    workload = list(WORST)[options.inside]
    wanted = [c for each, c in CASES if each == workload and list(c)[-1] in (options.only or c)]
    if wanted:
        with tempfile.TemporaryDirectory() as folder:
            compare(workload, wanted, options.repeats, Path(folder))


if __name__ == "__main__":
    main()
