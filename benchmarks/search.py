"""What a search finds, what it costs, and how often it claims a gain that is not there.

    python benchmarks/search.py [quality] [cost] [timeouts] [honesty] [memory]

The slow links need root. Prints Markdown tables.
"""

import argparse
import collections
import contextlib
import functools
import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
from workloads import WORKLOADS, Workload, document, in_turn, own_clock_ms, print_header, print_row

from autotune.reports.units import format_config

MERGED = ["--batch", "64", "--accumulate", "1"]
MIB = 1 << 20
LOAD = """
import random, sys, time
draw, share = random.Random(sys.argv[1]), 0.5
while True:
    share = min(max(share + draw.gauss(0, 0.03), 0), 1)
    until = time.monotonic() + 0.02 * share
    while time.monotonic() < until:
        pass
    time.sleep(0.02 * (1 - share))
"""


def by_hand(name):
    """The best fix that keeps the training the same."""
    workload = WORKLOADS[name]
    flags = {
        "mixed": ["--workers", "4", *MERGED],
        "stall": ["--workers", "4"],
        "needless sync": MERGED,
    }
    if name in flags:
        return own_clock_ms(workload, flags=flags[name], updates=3 * workload.updates)
    # It has no flag for `no_sync`. DDP reads this attribute, which is all that `no_sync` sets.
    with tempfile.TemporaryDirectory() as folder:
        script, *arguments = workload.script()
        (edited := Path(folder) / "edited.py").write_text(
            "import itertools, runpy, torch\n"
            "DDP, calls = torch.nn.parallel.DistributedDataParallel, itertools.count(1)\n"
            "def forward(self, *args, original=DDP.forward, **kwargs):\n"
            "    if torch.is_grad_enabled():\n"
            "        self.require_backward_grad_sync = next(calls) % 4 == 0\n"
            "    return original(self, *args, **kwargs)\n"
            "DDP.forward = forward\n"
            f"runpy.run_path({script!r}, run_name='__main__')\n"
        )
        words = " ".join([str(edited), *arguments])
        return own_clock_ms(workload._replace(words=words), updates=2 * workload.updates)


def quality(options):
    print_header("Workload", "Trials", "Search", "Plain", "By hand", "Best exact", "Recommended")
    for name in options.only or ("mixed", "stall", "needless sync", "language model"):
        workload = WORKLOADS[name]
        result = document(workload, "search", "--trials", "12")
        chosen = result["recommended"]["config"]
        exact = (result["best_exact"] or result["recommended"])["config"]
        configs = [exact] if exact == chosen else [exact, chosen]
        longer = (2 if name == "language model" else 3) * workload.updates
        runs = [functools.partial(own_clock_ms, workload, c, updates=longer) for c in configs]
        hand_ms, *found = in_turn([functools.partial(by_hand, name), *runs], options.repeats)
        cells = [f"{ms:.1f} ms: `{format_config(c)}`" for ms, c in zip(found, configs, strict=True)]
        times = f"{result['wall_s']:.0f} s", f"{own_clock_ms(workload):.0f} ms", f"{hand_ms:.1f} ms"
        print_row(name, len(result["trials"]), *times, *[*cells, "the same"][:2])


def cost(options):
    with tempfile.TemporaryDirectory() as folder:
        script, *flags = WORKLOADS["mixed"].script()
        (slow := Path(folder) / "slow_start.py").write_text(
            f"import runpy, time\ntime.sleep({options.sleep})\n"
            f"runpy.run_path({script!r}, run_name='__main__')\n"
        )
        workload = WORKLOADS["mixed"]._replace(words=" ".join([str(slow), *flags]))

        def objective(trial):
            accumulate = trial.suggest_categorical("accumulate", [1, 2, 4, 8])
            flags = ["--workers", trial.suggest_int("workers", 0, 8), "--accumulate", accumulate]
            return own_clock_ms(workload, flags=[*flags, "--batch", 64 // accumulate], updates=12)

        result, ours_s = timed(document, workload, "search")
        print(f"The search took {ours_s:.0f} s: {result['verdict']}", flush=True)
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
        _, plain_s = timed(study.optimize, objective, 20)
    print_header("On mixed", "Trials", "Launches", "Wall time", "First estimate")
    print_row("Optuna, relaunching torchrun", 20, 20, f"{plain_s:.0f} s", "")
    times = f"{ours_s:.0f} s", f"{result['estimate_s']:.0f} s"
    print_row("`autotune search`", len(result["trials"]), result["launches"], *times)
    configs = None, result["recommended"]["config"]
    runs = [functools.partial(own_clock_ms, WORKLOADS["mixed"], c, updates=40) for c in configs]
    plain_ms, tuned_ms = in_turn(runs, 3)
    print(f"\nThe search takes {ours_s / plain_s:.2f} of the time.")
    print(f"By the script's own clock it gains {plain_ms / tuned_ms:.2f}x ({tuned_ms:.0f} ms).")


def timed(function, *arguments):
    began = time.monotonic()
    return function(*arguments), time.monotonic() - began


def timeouts(options):
    print_header("Workload", "--timeout", "Took", "Recommended")
    for name, timeout_s in (("stall", 12), ("stall", 25), ("mixed", 45)):
        result, took_s = timed(document, WORKLOADS[name], "search", "--timeout", timeout_s)
        config = format_config(result["recommended"]["config"])
        print_row(name, f"{timeout_s} s", f"{took_s:.1f} s", config)


@contextlib.contextmanager
def drifting_load(seed):
    """On each core, a process whose share of it wanders between none and all."""
    command = [sys.executable, "-c", LOAD]
    seeds = (str(seed * 100 + core) for core in range(os.cpu_count()))
    neighbours = [subprocess.Popen([*command, each]) for each in seeds]
    try:
        yield
    finally:
        for neighbour in neighbours:
            neighbour.kill()
            neighbour.wait()


def honesty(options):
    """The values that are tried change nothing: this model has one bucket under each."""
    workload = Workload("examples/image_classifier.py --steps 3000")
    tuning = "--knobs", "bucket_cap_mb", "--tune", "bucket_cap_mb=26,27,28", "--steps", 4
    claims, errors = collections.Counter(), []
    for seed in range(options.first_seed, options.first_seed + options.searches):
        where = "beside a drifting load" if seed % 2 else "alone"
        with drifting_load(seed) if seed % 2 else contextlib.nullcontext():
            result = document(workload, "search", "--seed", seed, *tuning)
        claims[where] += bool(result["recommended"]["config"] or result["offered"])
        errors.append(abs(result["estimate_s"] / result["wall_s"] - 1))
        best = result["trials"][0]["step_ms"] / min(each["step_ms"] for each in result["trials"])
        times = f"{result['wall_s']:.0f} s (estimate {result['estimate_s']:.0f} s)"
        print(
            f"Seed {seed}, {where}, {times}, best trial {best:.2f}x: {result['verdict']}",
            flush=True,
        )
    print_header("Searches", *(f"Claims {where}" for where in claims), "Estimate within 30%")
    print_row(options.searches, *claims.values(), sum(error <= 0.3 for error in errors))


def memory(options):
    result = document(WORKLOADS["wide"], "search", "--memory-limit", "500MiB", "--trials", "8")
    print_header("On wide, with a limit of 500 MiB", "Peak", "Step")
    for each in (result["baseline"], result["recommended"]):
        name = format_config(each.get("config", {}))
        print_row(name, f"{each['peak_bytes'] / MIB:.0f} MiB", f"{each['step_ms']:.0f} ms")


def main():
    parts = {part.__name__: part for part in (quality, cost, timeouts, honesty, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="for quality")
    parser.add_argument("--repeats", type=int, default=1, help="for quality")
    parser.add_argument("--searches", type=int, default=40, help="for honesty")
    parser.add_argument("--sleep", type=float, default=20, help="for cost: seconds at start-up")
    parser.add_argument("--first-seed", type=int, default=0, help="for honesty, to run it in parts")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
