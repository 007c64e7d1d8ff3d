"""What `balance` gains and costs, by each script's own clock.

python benchmarks/balance.py [--repeats 1] [--updates 80]
"""

import argparse
import json
import statistics
import tempfile
from functools import partial
from pathlib import Path

import torch
from workloads import (
    BIN,
    RANKS,
    ROOT,
    WORKLOADS,
    Workload,
    in_turn,
    output_of,
    own_clock_ms,
    print_header,
    print_row,
)

SPEED, TOKENS = {"balance": "speed"}, {"balance": "tokens"}
COMPARED_UPDATES, MOVES_AT = 40, 20
UNEVEN = ROOT / "tests/scripts/knobs/uneven.py"


def step_times(name, repeats, updates):
    run = partial(own_clock_ms, WORKLOADS[name], updates=updates)
    return in_turn([run, partial(run, SPEED)], repeats)


def slow_device(folder, updates):
    """Both step times, and how far apart the weights end."""
    times, weights = [], []
    for config in (None, SPEED):
        path = folder / "weights.pt"
        times.append(own_clock_ms(WORKLOADS["slow device"], config, ["--save", path], updates))
        weights.append(torch.load(path)["model"])
    gaps = ((weights[0][name] - each).abs().max() for name, each in weights[1].items())
    return *times, float(max(gaps))


def uneven(folder, config, flags):
    """What each rank of the script with uneven sequences saw."""
    (path := folder / "config.json").write_text(json.dumps(config))
    script = [UNEVEN, "--samples=8192", "--batch=16", "--out", folder, *flags.split()]
    output_of(Workload(""), [BIN / "autotune", "run", "--config", path, *RANKS, *script])
    return [json.loads((folder / f"rank-{rank}.json").read_text()) for rank in (0, 1)]


def steps_to_follow(folder, workers):
    """Until the new straggler has at most 9 of 32 samples, where 8 is best."""
    flags = f"--steps {2 * MOVES_AT} --ms-per-sample 2 --slow-ms 4 --moves-at {MOVES_AT}"
    sizes = uneven(folder, SPEED, f"{flags} --workers {workers}")[0]["sizes"][MOVES_AT:]
    return next((step for step, size in enumerate(sizes) if size <= 9), f"over {MOVES_AT}")


def waiting_and_step_ms(folder, config, flags):
    """A rank waits for as long as its forward pass is shorter than the slowest rank's."""
    ranks = uneven(folder, config, flags)
    steps = zip(*(rank["forward_ms"] for rank in ranks), strict=True)
    waiting = statistics.fmean(max(step) - statistics.fmean(step) for step in steps)
    # As the other scripts do, without the first quarter: there the model is tried on parts.
    ends = ranks[0]["ends"][len(ranks[0]["ends"]) // 4 :]
    return waiting, (ends[-1] - ends[0]) / (len(ends) - 1) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=1, help="of the healthy job")
    parser.add_argument("--updates", type=int, default=80)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as name:
        folder = Path(name)
        print_header("Workload", "Plain", "`balance: speed`", "Result")
        plain, balanced, gap = slow_device(folder, COMPARED_UPDATES)
        result = f"{plain / balanced:.2f} times; weights within {gap:.1e} after 40 updates"
        print_row("slow device", f"{plain:.1f} ms", f"{balanced:.1f} ms", result)
        plain, balanced = step_times("healthy", args.repeats, 2 * args.updates)
        loss = f"loses {balanced / plain - 1:.1%}"
        print_row("healthy", f"{plain:.1f} ms", f"{balanced:.1f} ms", loss)

        print_header("Loader workers", "Steps to follow a straggler that changes rank")
        for workers in (0, 2):
            print_row(workers, steps_to_follow(folder, workers))

        print_header("Skewed lengths", "Waiting", "With `balance: tokens`", "Removed", "Step")
        flags = f"--steps {args.updates} --loss tokens --ms-per-token 0.15"
        before, after = (waiting_and_step_ms(folder, config, flags) for config in ({}, TOKENS))
        print_row(
            "time follows real tokens",
            f"{before[0]:.1f} ms",
            f"{after[0]:.1f} ms",
            f"{1 - after[0] / before[0]:.0%}",
            f"{before[1]:.1f} to {after[1]:.1f} ms",
        )


if __name__ == "__main__":
    main()
