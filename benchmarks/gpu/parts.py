"""The parts, the main job first, each with the seconds that it may take."""

import json
from pathlib import Path

from autotune.reports.search import SearchResult
from autotune.reports.summary import Summary
from autotune.reports.verification import Verification
from autotune.verification import tolerances

HERE = Path(__file__).resolve().parent
TRAIN, WAITS, MEASURE = HERE / "train.py", HERE / "waits.py", HERE / "measure.py"
KNOWN_MS = {"data": 30, "forward": 40, "backward": 60}
# Those of the `gpu` tests that the other parts do not cover, and that need few launches.
TESTS = [
    "tests/probes/test_cuda.py",
    "tests/probes/test_link.py",
    "tests/remedies/test_checkpoints.py",
    "tests/knobs/test_env.py",
    "tests/knobs/test_balance.py",
    "tests/knobs/test_on_cuda.py",
]


def nccl(part):
    """Profile, search and run a transformer on one NCCL rank, with DDP."""
    _main_job(part, _target(part, "transformer", "nccl", ranks=1), search_s=280)


def gloo(part):
    """The same for a convolutional network, on two gloo ranks that share the GPU."""
    _main_job(part, _target(part, "convolutional", "gloo", ranks=2), search_s=130)


def clock(part):
    """The budget against known waits and a trace, the timers' cost, and the noise floors."""
    target = ["--nproc-per-node", 1, WAITS, "--device", _device(part)]
    target += [f"--{name}-ms={ms}" for name, ms in KNOWN_MS.items()]
    timed = part.autotune("waits", Summary, "profile", "--steps", 10, *target, "--sync")
    traced = part.autotune("trace", Summary, "analyze", part.folder / "waits" / "traces")
    ahead = part.autotune("ahead", Summary, "profile", "--steps", 10, *target)
    budgets = {"timed": timed, "traced": traced, "ahead": ahead}
    budgets = {name: summary.ranks[0].budget_ms for name, summary in budgets.items()}
    part.note("budget_ms", {"known": KNOWN_MS, **budgets})
    for name, ms in KNOWN_MS.items():
        ours = budgets["timed"][name]
        part.check(f"{name} is its known wait", _near(ours, ms), timed=True)
        part.check(
            f"{name} agrees with the trace", _near(ours, budgets["traced"][name]), timed=True
        )
        # A host that runs ahead loads while the device computes.
        hidden = _near(budgets["ahead"][name], 0 if name == "data" else ms)
        part.check(f"{name} follows the device while the host runs ahead", hidden, timed=True)

    printed = part.python("measure", MEASURE, "--device", _device(part))
    measured = json.loads(printed.splitlines()[-1])
    part.note("timers", measured["timers"])
    part.check("the timers add under 1 ms a step", measured["timers"]["added_ms"] < 1, timed=True)
    part.note("gradient_error", measured["gradient_error"])
    for name, errors in measured["gradient_error"].items():
        rounding = tolerances.rounding([name], first=True)
        part.check(f"{name}: reordered sums pass as exact", errors["reordered"] <= rounding)
        part.check(f"{name}: it passes as lossy", errors["to_float32"] <= tolerances.LOSSY_FIRST)


def keys(part):
    """`verify` holds the keys for GPUs to their classes."""
    small = ["--batch-size", 4, "--dropout", 0.1]
    copies = {"pin_memory": True, "non_blocking": True}
    cases = {
        "kernels": (
            _target(part, "convolutional", "nccl", 1, *small),
            {"cudnn_benchmark": True, "expandable_segments": True, **copies},
        ),
        "graphs": (
            _target(part, "transformer", "nccl", 1, *small, "--depth", 1),
            {"compile": "reduce-overhead"},
        ),
        "fsdp2": (
            _target(part, "transformer", "nccl", 1, *small, "--fsdp2"),
            {"reshard_after_forward": False, "fsdp_prefetch": 2},
        ),
    }
    for name, (target, config) in cases.items():
        path = part.folder / f"{name}.json"
        path.write_text(json.dumps(config))
        result = part.autotune(name, Verification, "verify", "--config", path, *target)
        part.note(name, {"config": config, "verdict": result.verdict, "detail": result.detail})
        expected = "same" if part.on_gpu or name == "fsdp2" else "declined"
        part.check(f"{name}: the outcome is `{expected}`", result.outcome == expected)


def edits(part):
    """`verify --against` passes the same batch in other micro-batches, and fails a smaller one."""
    target = _target(part, "transformer", "nccl", 1, "--batch-size", 8)
    record = part.autotune("record", dict, "verify", "--record", *target)
    part.note("noise_floor", record["noise_floor"])
    cases = {"same": ["--batch-size", 16, "--accumulate", 1], "different": ["--accumulate", 1]}
    for name, edit in cases.items():
        words = ["verify", "--against", part.folder / "record", *target, *edit]
        result = part.autotune(name, Verification, *words)
        part.note(name, {"verdict": result.verdict, "speedup": result.speedup})
        part.check(f"{name}: the outcome is `{name}`", result.outcome == name)


def watch(part):
    """A watched run has the script's own step time, and names a leak on the device."""
    folder = part.folder / "watched"
    target = _target(part, "transformer", "nccl", 1, "--batch-size", 8, "--steps", 800, "--leak")
    printed = part.python("run", "-P", "-m", "autotune", "run", "--watch", "-o", folder, *target)
    own_ms = json.loads(printed.splitlines()[-1])["step_ms"]
    summary = part.read(folder / "summary.json", Summary)
    findings = {each.kind: each.message for each in summary.findings}
    part.note("watch", {"own_ms": own_ms, "step_ms": summary.step_ms, "findings": findings})
    part.check("the step time is the script's own", _near(summary.step_ms, own_ms), timed=True)
    part.check("the leak is named", "memory_growth" in findings)


def memory(part):
    """A search makes a job fit that runs out of the GPU's memory."""
    target = _target(part, "transformer", "nccl", 1, "--batch-size", 32, "--free-gib", 4)
    keys = ["--knobs", "accumulation_steps,activation_checkpointing", "--trials", 4, "--steps", 3]
    result = part.autotune("search", SearchResult, "search", *keys, *target)
    trials = [[each.config, each.state, each.peak_bytes, each.reason] for each in result.trials]
    part.note("search", {"verdict": result.verdict, "launches": result.launches, "trials": trials})
    part.check("the script does not fit", result.trials[0].state == "out_of_memory", timed=True)
    words = ["run", "--config", part.folder / "search" / "recommended.yaml", *target, "--steps", 10]
    real = json.loads(part.python("run", "-P", "-m", "autotune", *words).splitlines()[-1])
    part.check("the loss falls", real["last_loss"] < real["first_loss"])


def tests(part):
    """Some of the `gpu` tests. `make test-gpu` runs them all."""
    only = [] if part.on_gpu else ["--collect-only"]
    words = ["-P", "-m", "pytest", "-q", "--tb=short", "-m", "gpu", *only, *TESTS]
    part.note("pytest", part.python("pytest", *words).splitlines()[-1])


def _main_job(part, target, search_s):
    summary = part.autotune("profile", Summary, "profile", "--steps", 10, *target)
    rank = summary.ranks[0]
    seen = {"verdict": summary.verdict, "step_ms": summary.step_ms, "notes": summary.notes}
    seen |= {"budget_ms": rank.budget_ms, "host_ms": rank.host_ms, "memory": rank.memory}
    part.note("profile", seen | {"findings": [each.message for each in summary.findings]})
    part.check("the device is found", rank.device.startswith(_device(part)))
    part.check("DDP is found", summary.setup.parallelism == "ddp")
    part.check("no probe failed", not any("failed" in note for note in summary.notes))

    budget = ["--timeout", search_s] if part.on_gpu else ["--trials", 3, "--steps", 3]
    result = part.autotune("search", SearchResult, "search", "--accept", "lossy", *budget, *target)
    best = result.recommended
    trials = [[each.config, each.state, each.step_ms, each.reason] for each in result.trials]
    seen = {"verdict": result.verdict, "config": best.config, "speedup": best.speedup}
    seen |= {"launches": result.launches, "wall_s": result.wall_s, "estimate_s": result.estimate_s}
    part.note("search", seen | {"trials": trials})
    part.check("no trial crashed", all(each.state != "failed" for each in result.trials))
    part.check("something faster is found", best.config, timed=True)

    words = ["run", "--config", part.folder / "search" / "recommended.yaml", *target, "--steps", 30]
    printed = part.python("run", "-P", "-m", "autotune", *words)
    real = json.loads(printed.splitlines()[-1])
    part.note("run", real | {"promised_step_ms": best.step_ms})
    part.check("the loss falls", real["last_loss"] < real["first_loss"])
    part.check(
        "a real run is as fast as promised", _near(real["step_ms"], best.step_ms), timed=True
    )


def _target(part, model, backend, ranks, *more):
    words = ["--nproc-per-node", ranks, TRAIN, "--model", model, "--device", _device(part)]
    if not part.on_gpu:
        return [*words, "--width", 16, "--depth", 2, "--size", 8, "--batch-size", 4, *more]
    # Enough to keep any GPU busy, with room left to merge the micro-batches.
    size = 512 if model == "transformer" else 128
    words += ["--backend", backend, "--width", size, "--size", size, "--depth", 8]
    return [*words, "--batch-size", part.gpu_gib, *more]


def _device(part):
    return "cuda" if part.on_gpu else "cpu"


def _near(ms, expected_ms):
    return None not in (ms, expected_ms) and abs(ms - expected_ms) <= 2 + 0.15 * expected_ms


PARTS = {
    "nccl": (nccl, 360),
    "gloo": (gloo, 270),
    "clock": (clock, 180),
    "keys": (keys, 390),
    "tests": (tests, 300),
    "edits": (edits, 200),
    "watch": (watch, 100),
    "memory": (memory, 240),
}
# The others run only when they are named.
BY_DEFAULT = "nccl", "gloo", "clock", "keys", "tests"
