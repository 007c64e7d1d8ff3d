"""Checks autotune on one GPU, in parts. Each writes a small results file, PART.json.

    python benchmarks/gpu [--cpu] [--output DIR] [PART ...]

Exits with 1 if a check fails. With --cpu the sizes are tiny, and no time is judged.
"""

import argparse
import sys
from pathlib import Path

from harness import Part, describe_machine
from parts import BY_DEFAULT, PARTS


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"of {', '.join(PARTS)}")
    parser.add_argument("--cpu", action="store_true", help="rehearse without a GPU")
    parser.add_argument("--output", type=Path, default=Path("autotune-runs/gpu"))
    args = parser.parse_args()
    if unknown := set(args.parts) - set(PARTS):
        parser.error(f"no part {min(unknown)}: the parts are {', '.join(PARTS)}")
    machine = describe_machine(args.cpu)
    passed = []
    for name in args.parts or BY_DEFAULT:
        check, limit_s = PARTS[name]
        passed.append(Part(name, args.output.resolve(), machine, limit_s).carry_out(check))
    return 0 if all(passed) else 1


if __name__ == "__main__":
    sys.exit(main())
