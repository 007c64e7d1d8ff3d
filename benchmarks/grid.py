"""Sets the search beside an exhaustive grid, random search and plain Optuna.

    python benchmarks/grid.py [--seeds 5] [--only NAME...]

Every config of a few keys is measured once. The fastest that pass `verify` are measured again, in
turn with what real searches over the same keys recommend. The other tuners are replayed on the
grid's figures, and pay the measured cost of a torchrun launch for each trial. They verify nothing,
so they are spared the values that fail. Prints Markdown tables.
"""

import argparse
import functools
import itertools
import json
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
from workloads import WORKLOADS, Workload, document, in_turn, own_clock_ms, print_header, print_row

from autotune.launch.target import Target
from autotune.probes.schedule import Window
from autotune.reports.units import format_config
from autotune.search.bench import Bench
from autotune.search.objective import baseline_window
from autotune.search.options import Options
from autotune.search.space import Space, choice_of, dimensions_of, identity
from autotune.verification import Verifier

GRIDS = {
    "mixed": (WORKLOADS["mixed"], "num_workers,defer_gradient_sync,gradient_compression"),
    "transformer": (
        Workload("examples/transformer.py"),
        "accumulation_steps,defer_gradient_sync,gradient_as_bucket_view,precision",
    ),
    "image classifier": (
        Workload("examples/image_classifier.py"),
        "channels_last,fused_optimizer,gradient_as_bucket_view,precision",
    ),
}
SAMPLERS = {
    "Random search": lambda seed: optuna.samplers.RandomSampler(seed),
    "Optuna, TPE": lambda seed: optuna.samplers.TPESampler(seed=seed, n_startup_trials=4),
    "Optuna, GP": lambda seed: optuna.samplers.GPSampler(seed=seed, n_startup_trials=4),
}
TRIALS, UPDATES, FINALISTS = 12, 12, 4


def silent(*arguments):
    pass


class Grid:
    def __init__(self, bench, keys, folder):
        self.bench, self.folder = bench, folder
        options = Options(knobs=keys.split(","))
        baseline = bench.first("", {}, baseline_window(options), folder, None).summary
        self.space = Space(dimensions_of(baseline, options), baseline, options)
        self.verifier = Verifier(bench.target, folder / "verify", warm=bench.warm)
        for name, values in self.space.values.items():
            values[:] = [value for value in values if self.passes(self.space.config({name: value}))]
        names = self.space.values
        choices = itertools.product(*([None, *values] for values in names.values()))
        configs = (self.config(dict(zip(names, values, strict=True))) for values in choices)
        distinct = {identity(config): config for config in configs if config is not None}
        self.ms = {key: self.measure(config, 1.0) for key, config in distinct.items()}

    def config(self, choice):
        return self.space.config({name: v for name, v in choice.items() if v is not None})

    def passes(self, config):
        return not config or self.verifier.check(config).passed

    def measure(self, config, seconds=2.5):
        window = Window(seconds=seconds, min_steps=4 if seconds == 1 else 10, traced_steps=0)
        return self.bench.measure("", config, window, self.folder).step_ms or float("inf")

    def replay(self, sampler, launch_s):
        """The config that it ends with, and its wall time."""
        walls = []

        def objective(trial):
            choice = {
                name: json.loads(trial.suggest_categorical(name, list(map(identity, [None, *v]))))
                for name, v in self.space.values.items()
            }
            key = identity(self.config(choice) or {})
            trial.set_user_attr("config", key)
            walls.append(launch_s + UPDATES * self.ms[key] / 1e3)
            return self.ms[key]

        study = optuna.create_study(sampler=sampler)
        study.optimize(objective, n_trials=TRIALS)
        return study.best_trial.user_attrs["config"], sum(walls)


def compare(name, seeds, folder):
    workload, keys = GRIDS[name]
    # This process is inside the slow link already.
    workload = workload._replace(link=None)
    bench = Bench(Target.parse(workload.script(), 2), [], silent, silent)
    began = time.monotonic()
    grid = Grid(bench, keys, folder)
    grid_s, began = time.monotonic() - began, time.monotonic()
    launch_s = -UPDATES * own_clock_ms(workload, updates=UPDATES) / 1e3 + time.monotonic() - began
    options = ["--knobs", keys, "--trials", TRIALS]
    ours = [document(workload, "search", *options, "--seed", seed) for seed in seeds]
    found = {
        "`autotune search`": [
            (identity(grid.config(choice_of(r["recommended"]["config"]))), r["wall_s"])
            for r in ours
        ],
        **{
            title: [grid.replay(sampler(seed), launch_s) for seed in seeds]
            for title, sampler in SAMPLERS.items()
        },
    }
    fastest = (key for key in sorted(grid.ms, key=grid.ms.get) if grid.passes(json.loads(key)))
    again = {*itertools.islice(fastest, FINALISTS), *(key for key, _ in found["`autotune search`"])}
    runs = {key: functools.partial(grid.measure, json.loads(key)) for key in again}
    fresh = dict(zip(runs, in_turn(runs.values(), 3), strict=True))
    bench.go_cold()
    best = min(fresh, key=fresh.get)
    print_row(
        name, f"Grid: `{format_config(json.loads(best))}`", len(grid.ms), f"{grid_s:.0f} s", ""
    )
    for title, results in found.items():
        shares = [
            fresh[best] / fresh[key] if key in fresh else min(grid.ms.values()) / grid.ms[key]
            for key, _ in results
        ]
        trials = (
            statistics.median(len(r["trials"]) for r in ours) if "autotune" in title else TRIALS
        )
        wall_s = statistics.median(wall for _, wall in results)
        print_row("", title, trials, f"{wall_s:.0f} s", f"{statistics.median(shares):.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=5)
    parser.add_argument("--only", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--inside", choices=GRIDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        optuna.logging.set_verbosity(optuna.logging.ERROR)
        with tempfile.TemporaryDirectory() as folder:
            compare(options.inside, range(options.seeds), Path(folder))
        return
    print_header("Workload", "Tuner", "Trials", "Wall time", "Of the best speed")
    for name in options.only:
        command = [sys.executable, __file__, "--seeds", str(options.seeds), "--inside", name]
        subprocess.run(GRIDS[name][0].within_link(command), check=True)


if __name__ == "__main__":
    main()
