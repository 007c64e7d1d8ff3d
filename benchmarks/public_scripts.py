"""Profile, search and run on public training scripts, whose files must stay as they are.

    python benchmarks/public_scripts.py CHECKOUTS WORK [--only NAME...] [--resume] [--estimates]
    python benchmarks/public_scripts.py CHECKOUTS WORK --gpu [--timeout SECONDS]

CHECKOUTS holds your clones of the repositories below, each in a folder of its own name. WORK gets
each script's data, logs and result. Prints a Markdown table, a row as each script ends.
"""

import argparse
import dataclasses
import json
import sys
from pathlib import Path

from public.gpu_jobs import GPU_JOBS
from public.jobs import JOBS
from public.trial import STAGES, Result, Trial
from workloads import print_header, print_row

from autotune.reports.units import format_config

COLUMNS = "Script", "Worked", "Verdict", "Launches", "Profile, search", "Gain by its own clock"


def script_cell(name, job, result):
    remarks = [f"{job.ranks} ranks"] if (job.ranks or 1) > 1 else []
    if job.remark:
        remarks.append(job.remark)
    if result.commit != job.commit:
        remarks.append(f"at {result.commit[:7] or 'an unknown commit'}")
    return f"{name} ({'; '.join(remarks)})" if remarks else name


def worked_cell(result):
    if result.problems:
        parts = [f"**No**: {', '.join(result.problems)}"]
    else:
        parts = ["Yes" if result.stages == list(STAGES) else f"As far as {result.stages[-1]}"]
    for name, difference in result.weight_difference.items():
        parts.append(f"{name} weights within {difference:.1e}")
    return "; ".join(parts)


def verdict_cell(result):
    parts = []
    if "profile" in result.stages:
        parts.append(f"`{result.top_finding}`" if result.top_finding else "No finding")
    for name, chosen in result.configs.items():
        if not chosen["config"]:
            parts.append(f"nothing {name}")
            continue
        claim = [f"{chosen['speedup']:.2f}x"] if chosen["speedup"] else []
        claim += chosen.get("needs", [])
        shown = f"{name} `{format_config(chosen['config'])}`"
        parts.append(f"{shown} ({', '.join(claim)})" if claim else shown)
    return "; ".join(parts)


def gain_cell(result):
    gains = []
    for name, chosen in result.configs.items():
        if name in result.clock_ms:
            gains.append(f"{result.gain(name):.2f}x {name if chosen['config'] else 'unchanged'}")
    return "; ".join(gains)


def print_result(name, job, result):
    times = [f"{result.wall_s[s]:.0f} s" for s in ("profile", "search") if s in result.wall_s]
    cells = script_cell(name, job, result), worked_cell(result), verdict_cell(result)
    print_row(*cells, result.launches or "", ", ".join(times), gain_cell(result))


def parse_options():
    repositories = sorted({f"  {job.repository} at {job.commit}" for job in JOBS.values()})
    parser = argparse.ArgumentParser(
        description=__doc__,
        epilog="\n".join(["repositories:", *repositories]),
        formatter_class=argparse.RawDescriptionHelpFormatter,
    )
    parser.add_argument("checkouts", type=lambda text: Path(text).resolve())
    parser.add_argument("work", type=lambda text: Path(text).resolve())
    parser.add_argument("--only", nargs="+", choices=JOBS)
    parser.add_argument("--gpu", action="store_true", help="on one GPU, with default searches")
    parser.add_argument("--timeout", type=int, help="of each search, in seconds")
    parser.add_argument("--trials", type=int, default=4, help="of each search")
    parser.add_argument("--repeats", type=int, default=1, help="of the runs that give the gain")
    parser.add_argument("--until", choices=STAGES, default=STAGES[-1], help="the last stage")
    parser.add_argument("--resume", action="store_true", help="skip scripts that worked in WORK")
    parser.add_argument("--table", action="store_true", help="only print the results in WORK")
    parser.add_argument(
        "--estimates", action="store_true", help="only set default searches beside their estimates"
    )
    options = parser.parse_args()
    if options.repeats < 1:
        parser.error("--repeats must be at least 1")
    jobs = GPU_JOBS if options.gpu else JOBS
    if missing := set(options.only or ()) - set(jobs):
        parser.error(f"{min(missing)} has no job for a GPU")
    options.jobs = {name: jobs[name] for name in options.only or jobs}
    if options.gpu:
        options.trials = None
    for name, job in {} if options.table else options.jobs.items():
        if not (options.checkouts / job.folder).is_dir():
            parser.error(f"{name} needs {job.repository} in {options.checkouts / job.folder}")
    return options


def has_worked(result, options):
    """Whether a stored result answers what these options ask, and has no problem."""
    if result is None or result.problems:
        return False
    return options.until in result.stages and result.trials == options.trials


def print_estimates(options):
    print_header("Script", "Launches", "First estimate", "Took", "Error", "Gain")
    for name, job in options.jobs.items():
        folder = options.work / f"{name}.estimate"
        found = Trial(job, options.checkouts, folder, None, 1).search_endless()
        estimate_s, wall_s = found["estimate_s"], found["wall_s"]
        times = f"{estimate_s:.0f} s", f"{wall_s:.0f} s", f"{estimate_s / wall_s - 1:+.0%}"
        best = found["offered"] or found["recommended"]
        gain = f"{best['speedup']:.2f}x" if best["config"] else "None"
        print_row(name, found["launches"], *times, gain)


def main():
    options = parse_options()
    if options.estimates:
        print_estimates(options)
        return
    print_header(*COLUMNS)
    failed = False
    for name, job in options.jobs.items():
        # The suffix keeps this folder, which is emptied, from being a checkout or the user's own.
        folder = options.work / f"{name}.trial"
        stored = folder / "result.json"
        result = Result(**json.loads(stored.read_text())) if stored.exists() else None
        if not (options.table or (options.resume and has_worked(result, options))):
            sizes = options.trials, options.repeats, options.timeout
            trial = Trial(job, options.checkouts, folder, *sizes)
            result = trial.carry_out(options.until)
            stored.write_text(json.dumps(dataclasses.asdict(result), indent=2))
        if result:
            print_result(name, job, result)
            failed = failed or bool(result.problems)
        else:
            print_row(name, "Not run", *[""] * (len(COLUMNS) - 2))
    sys.exit(failed)


if __name__ == "__main__":
    main()
