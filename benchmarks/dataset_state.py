"""Whether the loader keys and the cache see every change to a dataset, and what looking costs."""

import argparse
import json
import statistics
import subprocess
import sys
from collections import Counter

import numpy as np
from workloads import ROOT, print_header, print_row

from autotune.probes.state.snapshot import take
from autotune.probes.state.watch import SHARE_OF_TIME

CASES = ROOT / "tests/scripts/knobs/random_datasets.py"


class Dataset:
    def __init__(self, samples):
        self.samples = samples


def paths():
    return [(f"/data/train/n{i % 1000:08}/{i:07}.JPEG", i % 1000) for i in range(1_000_000)]


def costs():
    print_header("A dataset that holds", "One comparison", "Within an epoch, every")
    for name, make in {
        "1 GB in an array": lambda: np.random.default_rng(0).random(125_000_000),
        "A million paths with labels": paths,
    }.items():
        dataset = Dataset(make())
        cost_s = statistics.median(take(dataset).cpu_s for _ in range(5))
        print_row(name, f"{cost_s * 1000:.0f} ms", f"{cost_s / SHARE_OF_TIME:.0f} s")


def cases(count):
    command = [sys.executable, CASES, "0", str(count)]
    printed = subprocess.run(command, stdout=subprocess.PIPE, text=True, check=True).stdout
    results = [json.loads(line) for line in printed.splitlines()]
    print_header("Outcome", "Cases")
    for outcome, number in Counter(case["outcome"] for case in results).most_common():
        print_row(outcome, number)
    faults = [case for case in results if case["fault"]]
    print_row("faults", len(faults))
    if faults:
        sys.exit("\n".join(map(json.dumps, faults)))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", choices=["costs", "cases"])
    parser.add_argument("--count", type=int, default=1000, help="of the cases")
    args = parser.parse_args()
    if args.part == "cases":
        cases(args.count)
    else:
        costs()
