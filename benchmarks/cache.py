"""`cache_dataset` on *stall* with 512 samples: its first and later epochs against *healthy*."""

import argparse
import json
import re
import subprocess
import tempfile

from workloads import BIN, RANKS, ROOT, WORKLOADS, in_turn, own_clock_ms, print_header, print_row

SAMPLES = ["--samples", "512"]
# 512 samples, in batches of 16 on two ranks.
STEPS_PER_EPOCH = 16


def run_with_cache(where, script):
    with tempfile.NamedTemporaryFile("w", suffix=".json") as config:
        json.dump({"cache_dataset": where}, config)
        config.flush()
        command = [BIN / "autotune", "run", "--config", config.name, *RANKS, *map(str, script)]
        return subprocess.run(command, capture_output=True, text=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--epochs", type=int, default=6, help="4 or more")
    args = parser.parse_args()
    # The script leaves the first quarter of its steps out of its time, and so the first epoch.
    updates, first_epochs = STEPS_PER_EPOCH * max(args.epochs, 4), {}

    def cached_ms(where):
        done = run_with_cache(where, [*WORKLOADS["stall"].script(), *SAMPLES, "--steps", updates])
        done.check_returncode()
        first_epochs[where] = re.search(r"First epoch: (.+?) a batch", done.stderr)[1]
        return json.loads(done.stdout.splitlines()[-1])["step_ms"]

    healthy, *cached = in_turn(
        [
            lambda: own_clock_ms(WORKLOADS["healthy"], None, SAMPLES, updates),
            lambda: cached_ms("memory"),
            lambda: cached_ms("disk"),
        ],
        args.repeats,
    )
    stall = own_clock_ms(WORKLOADS["stall"], None, SAMPLES, 2 * STEPS_PER_EPOCH)
    print_header("Run", "First epoch", "Later epochs", "Over healthy")
    print_row("healthy", "", f"{healthy:.1f} ms", "")
    print_row("stall", "", f"{stall:.1f} ms", f"{stall / healthy - 1:+.1%}")
    for (where, first), ms in zip(first_epochs.items(), cached, strict=True):
        row = f"stall, `cache_dataset: {where}`"
        print_row(row, first, f"{ms:.1f} ms", f"{ms / healthy - 1:+.1%}")

    done = run_with_cache("memory", [ROOT / "tests/scripts/knobs/classifier.py", "--noise=0.1"])
    refusal = re.search(r"cannot apply .+", done.stderr)
    print_header("Dataset", "Exit status", "Message")
    print_row("with random augmentation", done.returncode, refusal[0] if refusal else "none")


if __name__ == "__main__":
    main()
