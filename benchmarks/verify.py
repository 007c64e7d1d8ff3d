"""Counts the verdicts of `autotune verify` on wrong changes, and on exact ones run many times.

    python benchmarks/verify.py [--runs 20] [--language-model FILE]

Each run of the exact changes has a reference of its own, with other first weights. It times
nothing. Prints Markdown tables, and exits with 1 if any verdict is not the right one.
"""

import argparse
import itertools
import sys
import tempfile
from collections import Counter
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]
sys.path.insert(0, str(ROOT / "tests"))

from autotune.launch.target import Target  # noqa: E402
from autotune.verification import Verifier  # noqa: E402
from support.changes import EXACT, MERGED, TAGGER, WRONG  # noqa: E402
from support.warm_parent import WarmParent  # noqa: E402

SETTINGS = {"2 ranks": ("", 2), "3 ranks": ("", 3), "its own bf16": ("--bf16", 2)}


def row(*cells):
    print("|", " | ".join(map(str, cells)), "|", flush=True)


def header(*cells):
    row(*cells)
    print("|---" * len(cells) + "|")


def wrong_changes(verifier, language_model):
    cases = {name: (TAGGER, w.flags, w.updates, w.config) for name, w in WRONG.items()}
    if language_model.exists():
        name = f"merged micro-batches, in {language_model.name}"
        cases[name] = (language_model, "--accumulate 2", 5, MERGED)
    else:
        print(f"Leaving out {language_model}, which is not there.", file=sys.stderr)
    header("Wrong change", "Outcome", "First difference")
    missed = 0
    for name, (script, flags, updates, config) in cases.items():
        result = verifier(script, flags, 2, updates).check(config)
        missed += result.outcome != "different"
        first = next((check for check in result.checks if not check.passed), None)
        when = f"update {first.update}: " if first and first.update else ""
        row(name, result.outcome, f"{when}{first.detail}" if first else result.verdict)
    return missed


def exact_changes(verifier, runs):
    passes, worst = Counter(), Counter()
    for run, (setting, (flags, ranks)) in itertools.product(range(runs), SETTINGS.items()):
        fresh = verifier(TAGGER, f"{flags} --seed {run}", ranks, 5)
        for name, config in EXACT.items():
            result = fresh.check(config)
            if result.passed and result.effect == ("recounted" if config == MERGED else "exact"):
                passes[name, setting] += 1
                error = next(check.error for check in result.checks if check.name == "gradient")
                worst[name, setting] = max(worst[name, setting], error)
            else:
                print(f"{name}, {setting}, seed {run}: {result.verdict}", file=sys.stderr)
    header("Exact change", *SETTINGS)
    for name in EXACT:
        row(name, *(f"{passes[name, s]} of {runs} ({worst[name, s]:.0e})" for s in SETTINGS))
    return runs * len(SETTINGS) * len(EXACT) - passes.total()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--runs", type=int, default=20)
    default = ROOT.parent / "shared" / "workloads" / "language_model.py"
    parser.add_argument("--language-model", type=Path, default=default)
    args = parser.parse_args()
    with WarmParent().forking(), tempfile.TemporaryDirectory() as folder:

        def verifier(script, flags, ranks, updates):
            target = Target.parse([str(script), *flags.split()], ranks)
            runs = Path(tempfile.mkdtemp(dir=folder))
            return Verifier(target, runs, updates=updates, timeout_s=300)

        mistakes = wrong_changes(verifier, args.language_model)
        print()
        mistakes += exact_changes(verifier, args.runs)
    sys.exit(bool(mistakes))


if __name__ == "__main__":
    main()
