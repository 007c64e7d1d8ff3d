"""What a search finds, what it costs, and how often it claims a gain that is not there.

    python benchmarks/search.py [quality] [cost] [honesty] [memory]

The slow links need root. Prints Markdown tables.
"""

import argparse
import functools
import statistics
import tempfile
import time
from pathlib import Path

import optuna
from workloads import WORKLOADS, document, in_turn, own_clock_ms, print_header, print_row

from autotune.launch.local.warm import WarmParent
from autotune.launch.plan import Plan
from autotune.launch.supervisor.job import run_job
from autotune.launch.target import Target
from autotune.reports.units import format_config

MERGED = ["--batch", "64", "--accumulate", "1"]
MIB = 1 << 20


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
    workload = WORKLOADS["mixed"]

    def objective(trial):
        accumulate = trial.suggest_categorical("accumulate", [1, 2, 4, 8])
        flags = ["--workers", trial.suggest_int("workers", 0, 8), "--accumulate", accumulate]
        return own_clock_ms(workload, flags=[*flags, "--batch", 64 // accumulate], updates=12)

    optuna.logging.set_verbosity(optuna.logging.ERROR)
    began = time.monotonic()
    study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0))
    study.optimize(objective, n_trials=20)
    plain_s, began = time.monotonic() - began, time.monotonic()
    result = document(workload, "search")
    ours_s = time.monotonic() - began
    print_header("On mixed", "Trials", "Wall time", "Best step")
    print_row("Optuna, relaunching torchrun", 20, f"{plain_s:.0f} s", f"{study.best_value:.0f} ms")
    best = f"{result['recommended']['step_ms']:.0f} ms"
    print_row("`autotune search`", len(result["trials"]), f"{ours_s:.0f} s", best)
    print(f"\nThe search takes {ours_s / plain_s:.2f} of the time.")
    print(f"A warm trial of two ranks starts, joins its group and ends in {warm_start_s():.2f} s.")


def warm_start_s():
    with tempfile.TemporaryDirectory() as folder, WarmParent() as warm:
        script = Path(folder) / "start.py"
        script.write_text("import torch\ntorch.distributed.init_process_group('gloo')\n")
        target = Target.parse([str(script)], 2)
        runs = [run_job(target, Plan({}, f"{folder}/{n}"), warm=warm) for n in range(11)]
    assert not any(run.failure for run in runs)
    return statistics.median(run.wall_s for run in runs[1:])


def honesty(options):
    workload, claims, unconfirmed = WORKLOADS["healthy"], 0, 0
    for seed in range(options.first_seed, options.first_seed + options.searches):
        result = document(workload, "search", "--seed", seed)
        chosen, gains = result["recommended"], "no claim"
        if chosen["config"]:
            runs = [functools.partial(own_clock_ms, workload, c) for c in (None, chosen["config"])]
            plain_ms, tuned_ms = in_turn(runs, 3)
            claims, unconfirmed = claims + 1, unconfirmed + (plain_ms / tuned_ms < 1.01)
            gains = f"claimed {chosen['speedup']:.3f}x, gained {plain_ms / tuned_ms:.3f}x"
        found = f"{result['wall_s']:.0f} s, {format_config(chosen['config'])}"
        print(f"Seed {seed}, {found}: {gains}", flush=True)
    print_header("Searches on healthy", "Claimed a gain", "Not confirmed by longer runs")
    print_row(options.searches, claims, unconfirmed)


def memory(options):
    result = document(WORKLOADS["wide"], "search", "--memory-limit", "500MiB", "--trials", "8")
    print_header("On wide, with a limit of 500 MiB", "Peak", "Step")
    for each in (result["baseline"], result["recommended"]):
        name = format_config(each.get("config", {}))
        print_row(name, f"{each['peak_bytes'] / MIB:.0f} MiB", f"{each['step_ms']:.0f} ms")


def main():
    parts = {part.__name__: part for part in (quality, cost, honesty, memory)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, help="for quality")
    parser.add_argument("--repeats", type=int, default=1, help="for quality")
    parser.add_argument("--searches", type=int, default=20, help="for honesty")
    parser.add_argument("--first-seed", type=int, default=0, help="for honesty, to run it in parts")
    options = parser.parse_args()
    if unknown := set(options.parts) - set(parts):
        parser.error(f"no such part: {', '.join(unknown)}")
    for name in options.parts or parts:
        parts[name](options)


if __name__ == "__main__":
    main()
