"""What gradient compression gains on a slow link, and what the compute keys do to the examples.

    python benchmarks/compute.py [--only compression examples]

The slow link needs root, and `compile` a C++ compiler. Prints Markdown tables.
"""

import argparse
import functools

from workloads import WORKLOADS, Workload, document, in_turn, own_clock_ms, print_header, print_row

from autotune.reports.units import format_config

KEYS = "compile,fused_optimizer,channels_last,activation_checkpointing"


def compression():
    configs = [None, *({"gradient_compression": value} for value in ("fp16", "bf16"))]
    runs = [functools.partial(own_clock_ms, WORKLOADS["slow network"], each) for each in configs]
    times = in_turn(runs, 1)
    print_header("On slow network", "Step", "Gain")
    for config, ms in zip(configs, times, strict=True):
        print_row(format_config(config or {}), f"{ms:.0f} ms", f"{times[0] / ms:.2f}x")


def examples():
    print_header("Example", "Trial", "Step", "Peak", "Compiling")
    for name in ("transformer", "image_classifier"):
        result = document(Workload(f"examples/{name}.py"), "search", "--knobs", KEYS)
        for trial in result["trials"]:
            step_ms, peak, compile_ms = trial["step_ms"], trial["peak_bytes"], trial["compile_ms"]
            print_row(
                name,
                format_config(trial["config"]),
                f"{step_ms:.0f} ms" if step_ms else trial["state"],
                f"{peak / 2**20:.0f} MiB" if peak else "",
                f"{compile_ms / 1e3:.0f} s" if compile_ms else "",
            )
        for each in result["declined"]:
            print_row(name, each["key"], f"declined: {each['reason']}", "", "")
        chosen = format_config(result["recommended"]["config"])
        print_row(name, f"Recommended: {chosen}", *["", ""], " ".join(result["notes"]))


def main():
    parts = {part.__name__: part for part in (compression, examples)}
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--only", nargs="+", choices=parts, default=list(parts))
    for name in parser.parse_args().only:
        parts[name]()


if __name__ == "__main__":
    main()
