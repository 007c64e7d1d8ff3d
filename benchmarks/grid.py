"""Sets the search beside an exhaustive grid, random search and plain Optuna.

    python benchmarks/grid.py [--seeds 5] [--only NAME...]

Every config of a few keys is measured once. The fastest that pass `verify` are measured again, in
turn with what real searches over the same keys recommend. The other tuners are replayed on the
grid's figures, and pay the measured cost of a torchrun launch for each trial. They verify nothing,
so they are spared the values that fail. Prints Markdown tables.
"""

import argparse
import itertools
import json
import math
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import optuna
from workloads import WORKLOADS, Workload, document, own_clock_ms, print_header, print_row

from autotune.launch.target import Target
from autotune.probes.schedule import Window
from autotune.reports.units import format_config
from autotune.search.objective import baseline_window
from autotune.search.options import Options
from autotune.search.space import Space, choice_of, dimensions_of, identity
from autotune.search.trial_runner import TrialRunner
from autotune.verification import Verifier

GRIDS = {
    "mixed": (WORKLOADS["mixed"], "num_workers,defer_gradient_sync,gradient_compression"),
    "language model": (
        WORKLOADS["language model"],
        "bucket_cap_mb,defer_gradient_sync,gradient_compression",
    ),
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
# The finalists run in turn until their means are this precise.
ROUNDS, STANDARD_ERROR = range(3, 31), 0.01


def silent(*arguments):
    pass


class Grid:
    def __init__(self, runner, keys, folder):
        self.runner, self.folder = runner, folder
        options = Options(knobs=keys.split(","))
        baseline = runner.first("", {}, baseline_window(options), folder, None).summary
        self.space = Space(dimensions_of(baseline, options), baseline, options)
        self.verifier = Verifier(runner.target, folder / "verify", warm=runner.warm)
        for name, values in self.space.values.items():
            values[:] = [value for value in values if self.passes(self.space.config({name: value}))]
        names = self.space.values
        choices = itertools.product(*([None, *values] for values in names.values()))
        configs = (self.config(dict(zip(names, values, strict=True))) for values in choices)
        distinct = {identity(config): config for config in configs if config is not None}
        self.ms = {key: self.measure(config) for key, config in distinct.items()}

    def config(self, choice):
        return self.space.config({name: v for name, v in choice.items() if v is not None})

    def passes(self, config):
        return not config or self.verifier.check(config).passed

    def measure(self, config, min_steps=4):
        window = Window(seconds=1.0, min_steps=min_steps, traced_steps=0)
        return self.runner.measure("", config, window, self.folder).step_ms or float("inf")

    def measure_again(self, keys):
        """Each config's mean step time, and the typical standard error of one."""
        runs = {key: [] for key in keys}
        for number in range(1, ROUNDS.stop):
            for key in list(runs)[:: 1 if number % 2 else -1]:
                runs[key].append(self.measure(json.loads(key), min_steps=10))
            if number in ROUNDS:
                spreads = [statistics.variance(map(math.log, each)) for each in runs.values()]
                if (error := math.sqrt(statistics.fmean(spreads) / number)) <= STANDARD_ERROR:
                    break
        return {key: statistics.geometric_mean(each) for key, each in runs.items()}, error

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
    runner = TrialRunner(Target.parse(workload.script(), 2), [], silent, silent)
    began = time.monotonic()
    grid = Grid(runner, keys, folder)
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
    fresh, error = grid.measure_again(again)
    chosen = [key for key, _ in found["`autotune search`"]]
    for key, ms in fresh.items():
        print(f"{ms:.1f} ms, recommended {chosen.count(key)} times: {key}", file=sys.stderr)
    runner.go_cold()
    best = min(fresh, key=fresh.get)
    title = f"Grid: `{format_config(json.loads(best))}`"
    print_row(name, title, len(grid.ms), f"{grid_s:.0f} s", f"standard error {error:.1%}")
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
