"""Profiles each planted workload, and compares the diagnosis with what was planted.

    python benchmarks/diagnosis.py [--runs 5] [--repeats 3] [--only NAME...]

Then applies each top finding's config, and compares the gain, by the script's own clock, with the
prediction. The slow links need root. Prints Markdown tables.
"""

import argparse
import functools
import statistics
import sys

from workloads import WORKLOADS, document, in_turn, own_clock_ms, print_header, print_row

PREDICTED = ("stall", "slow disk", "needless sync", "mixed", "language model")


def top_of(summary):
    top = next(iter(summary["findings"]), None)
    return top and (top["kind"], top["ranks"], top["cause"])


def budget_error(summary):
    sums = (sum(filter(None, rank["budget_ms"].values())) for rank in summary["ranks"])
    return max(abs(ms / summary["step_ms"] - 1) for ms in sums)


def memory_error(summary):
    """fp32 and AdamW: 4 bytes a parameter for weights and for gradients, and 8 for its state."""
    count = summary["setup"]["parameters"]
    expected = {"parameter_bytes": 4, "gradient_bytes": 4, "optimizer_bytes": 8}
    memories = [rank["memory"] for rank in summary["ranks"]]
    return max(abs(m[part] / size / count - 1) for m in memories for part, size in expected.items())


def diagnose(name, runs):
    workload = WORKLOADS[name]
    summaries = [document(workload, "profile") for _ in range(runs)]
    tops = list(map(top_of, summaries))
    right = f"{tops.count(workload.diagnosis)} of {runs}"
    measured = ""
    if name == "wide":
        right, measured = "", f"memory parts within {max(map(memory_error, summaries)):.2%}"
    elif tops.count(workload.diagnosis) < runs:
        print(name, [summary["verdict"] for summary in summaries], file=sys.stderr)
    elif workload.planted_ms:
        costs = [summary["findings"][0]["cost_ms"] for summary in summaries]
        measured = f"{min(costs):.1f} to {max(costs):.1f} ms of {workload.planted_ms} ms"
    elif name == "leak":
        mib = [
            summary["findings"][0]["evidence"]["bytes_per_step"] / 2**20 for summary in summaries
        ]
        measured = f"{min(mib):.2f} to {max(mib):.2f} MiB of 8 MiB"
    kind = f"`{workload.diagnosis[0]}`" if workload.diagnosis else "none" if right else ""
    print_row(name, kind, right, measured, f"{max(map(budget_error, summaries)):.2%}")
    return summaries


def check_prediction(name, summaries, repeats):
    workload = WORKLOADS[name]
    findings = sorted((s["findings"][0] for s in summaries), key=lambda f: f["predicted_speedup"])
    finding = findings[len(findings) // 2]
    runs = [functools.partial(own_clock_ms, workload, c) for c in (None, finding["config"])]
    plain_ms, fixed_ms = in_turn(runs, repeats)
    predicted, gained = finding["predicted_speedup"], plain_ms / fixed_ms
    config = ", ".join(f"`{key}: {str(value).lower()}`" for key, value in finding["config"].items())
    steps = f"{plain_ms:.0f} to {fixed_ms:.0f} ms"
    error = predicted / gained - 1
    print_row(name, config, steps, f"{predicted:.2f}x", f"{gained:.2f}x", f"{error:+.1%}")
    return abs(error)


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--runs", type=int, default=5)
    parser.add_argument("--repeats", type=int, default=3, help="of each run by the script's clock")
    parser.add_argument("--only", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    options = parser.parse_args()
    print_header(
        "Workload", "Top finding", "Right", "Measured, of what was planted", "Budget off by"
    )
    summaries = {name: diagnose(name, options.runs) for name in options.only}
    if options.repeats and (names := [name for name in PREDICTED if name in summaries]):
        print_header("Workload", "Config", "Step", "Predicted", "Gained", "Error")
        errors = [check_prediction(name, summaries[name], options.repeats) for name in names]
        print(f"\nMedian error: {statistics.median(errors):.1%}")


if __name__ == "__main__":
    main()
