"""Sets the search beside an exhaustive grid, and beside random search in the same wall time.

    python benchmarks/grid.py [--seeds 3] [--error 0.01] [--only NAME...]

Every config of a few keys is timed twice or more, in a running job. The fastest are timed again, in
turn with what real searches over the same keys recommend. Random search is replayed on the grid's
blocks, and pays the measured cost of a torchrun launch for each trial. It verifies nothing.
Prints a Markdown table.
"""

import argparse
import itertools
import json
import math
import operator
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections import Counter
from pathlib import Path

from workloads import WORKLOADS, Workload, document, own_clock_ms, print_header, print_row

from autotune.launch.target import Target
from autotune.reports.verification import NEED_CONSENT
from autotune.search.budget import Budget
from autotune.search.consent import Consent
from autotune.search.objective import baseline_window, block_window
from autotune.search.options import Options
from autotune.search.space import Space, choice_of, dimensions_of, identity
from autotune.search.trial_runner import TrialRunner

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
UPDATES, FINALISTS, RANDOM_SEEDS = 12, 3, 2000
# The whole grid is timed forth and back until this time has passed.
SWEEPS_S = 60
# The finalists run in turn until their means are as precise as `--error` asks.
ROUNDS = range(3, 301)


def silent(*arguments):
    pass


class Grid:
    def __init__(self, runner, keys):
        self.runner, options = runner, Options(knobs=keys.split(","), accept=list(NEED_CONSENT))
        self.baseline = baseline = runner.first("", {}, baseline_window(options)).summary
        dimensions = dimensions_of(baseline, options)
        self.space = Space(dimensions, baseline, options, Consent(options, baseline))
        names = self.space.values
        choices = itertools.product(*([None, *values] for values in names.values()))
        self.points = [self.key(dict(zip(names, each, strict=True))) for each in choices]
        keys = sorted(set(self.points), key=self.launch_of)
        self.blocks, began = {key: [] for key in keys}, time.monotonic()
        while time.monotonic() - began < SWEEPS_S:
            for key in [*keys, *keys[::-1]]:
                self.blocks[key].append(self.measure(key))
        self.ms = {key: statistics.geometric_mean(each) for key, each in self.blocks.items()}

    def key(self, choice):
        return identity(self.space.config({k: v for k, v in choice.items() if v is not None}) or {})

    def launch_of(self, key):
        return identity(self.space.fixed_part(json.loads(key)))

    def measure(self, key):
        config = json.loads(key)
        window = block_window(Options(), self.baseline, config)
        measured = self.runner.measure("", config, self.space.fixed_part(config), window)
        return measured.step_ms or math.inf

    def measure_again(self, keys, wanted_error):
        """Each config's mean step time, and the standard error of one beside the others."""
        runs = {key: [] for key in sorted(keys, key=self.launch_of)}
        for number in range(1, ROUNDS.stop):
            for key in list(runs)[:: 1 if number % 2 else -1]:
                runs[key].append(math.log(self.measure(key)))
            if number in ROUNDS:
                paces = list(map(statistics.fmean, zip(*runs.values(), strict=True)))
                own = (
                    statistics.variance(map(operator.sub, each, paces)) for each in runs.values()
                )
                if (error := math.sqrt(sum(own) / (len(runs) - 1) / number)) <= wanted_error:
                    break
        return {key: math.exp(statistics.fmean(each)) for key, each in runs.items()}, error

    def random_search(self, seed, wall_s, launch_s):
        """What it ends with. For each launch it sees two of that config's blocks."""
        draw, key, seen = random.Random(seed), identity({}), []
        while True:
            seen.append((math.prod(draw.sample(self.blocks[key], 2)), key))
            key = draw.choice(self.points)
            wall_s -= launch_s + UPDATES * min(self.ms[key], self.ms[identity({})] * 5) / 1e3
            if wall_s < 0:
                return min(seen)[1]


def compare(name, seeds, wanted_error, folder):
    workload, keys = GRIDS[name]
    # This process is inside the slow link already.
    workload, began = workload._replace(link=None), time.monotonic()
    launch_s = -UPDATES * own_clock_ms(workload, updates=UPDATES) / 1e3 + time.monotonic() - began
    options = ["--knobs", keys, "--accept", ",".join(NEED_CONSENT)]
    ours = [document(workload, "search", *options, "--seed", seed) for seed in seeds]
    target = Target.parse([*workload.script(), "--steps", "99999"], 2)
    runner = TrialRunner(target, [], folder, Budget(), silent, silent)
    grid = Grid(runner, keys)
    chosen = [grid.key(choice_of(each["recommended"]["config"])) for each in ours]
    wall_s = statistics.median(each["wall_s"] for each in ours)
    drawn = Counter(grid.random_search(seed, wall_s, launch_s) for seed in range(RANDOM_SEEDS))
    fastest = sorted(grid.ms, key=grid.ms.get)[:FINALISTS]
    finalists = {*fastest, *chosen, *dict(drawn.most_common(FINALISTS))}
    fresh, error = grid.measure_again(finalists, wanted_error)
    runner.stop()
    for key, ms in fresh.items():
        print(f"{ms:.1f} ms, recommended {chosen.count(key)} times: {key}", file=sys.stderr)

    pace = statistics.geometric_mean(ms / grid.ms[key] for key, ms in fresh.items())

    def share(key):
        return min(fresh.values()) / fresh.get(key, pace * grid.ms[key])

    shares = (statistics.fmean(map(share, each)) for each in (chosen, drawn.elements()))
    launches = statistics.median(each["launches"] for each in ours)
    estimate_s = statistics.median(each["estimate_s"] for each in ours)
    cost = f"{launches:g} launches, {wall_s:.0f} s (estimate {estimate_s:.0f} s)"
    close = sum(abs(each["estimate_s"] / each["wall_s"] - 1) <= 0.3 for each in ours)
    print(f"The estimate was within 30% in {close} of {len(ours)} searches.", file=sys.stderr)
    print_row(name, len(grid.ms), cost, *(f"{each:.1%}" for each in shares), f"{error:.1%}")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--seeds", type=int, default=3)
    parser.add_argument("--error", type=float, default=0.01, help="the standard error to reach")
    parser.add_argument("--only", nargs="+", choices=GRIDS, default=list(GRIDS))
    parser.add_argument("--inside", choices=GRIDS, help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.inside:
        with tempfile.TemporaryDirectory() as folder:
            compare(options.inside, range(options.seeds), options.error, Path(folder))
        return
    print_header("Workload", "Grid", "The search", "Its share", "Random search's", "Standard error")
    for name in options.only:
        command = [sys.executable, __file__, *sys.argv[1:], "--inside", name]
        subprocess.run(GRIDS[name][0].within_link(command), check=True)


if __name__ == "__main__":
    main()
