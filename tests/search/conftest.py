"""A search on a simulated machine, where a config's true speed and safety are known."""

import itertools
import math
import random
from dataclasses import dataclass, field, replace
from types import SimpleNamespace

import pytest

from autotune import knobs
from autotune.errors import Declined
from autotune.launch.local.failures import JobFailure
from autotune.launch.target import Target
from autotune.probes.fingerprint.format import Request
from autotune.reports.verification import Verification
from autotune.search import budget, proof, results, running
from autotune.search.objective import block_steps
from autotune.search.options import Options
from autotune.search.trial_runner import Measurement
from autotune.verification.search_verifier import needs_own_draws
from support.records import GIB, USUAL, job, summary_of
from support.searches import Silent


@dataclass
class Machine:
    load_ms: float = 0.0
    transfer_ms: float = 1.0
    micro_batches: int = 1
    # In every fourth step.
    inference_ms: float = 0.0
    # Between blocks, and of a pace that wanders from one block to the next.
    noise: float = 0.0
    drift: float = 0.0
    pace: float = 0.0
    # What the network adds to a block's transfers.
    congestion_ms: object = lambda config: 0.0
    startup_s: float = 20.0
    between_blocks_s: float = 0.1
    # For each graph, in each launch.
    compile_s: float = 30.0
    clock_s: float = 0.0
    launches: int = 0
    capacity_gib: float = 80.0
    steps: int = 8
    # After so many the script ends.
    updates: float = math.inf
    streams: bool = False
    # Beyond the config's own, for each verification.
    more_launches: int = 0
    # The first launch's fingerprint.
    reference: object = None
    # Each takes a config.
    is_traced: object = lambda config: True
    compute: object = lambda config: 1.0
    optimizer_ms: object = lambda config: USUAL["optimizer"]
    fails: object = lambda config: None
    # The same as `fails`, and the update at which it does.
    fails_at: object = lambda config: (None, math.inf)
    hangs: object = lambda config: False
    starts_slowly: object = lambda config: False
    # By how much one of a block's steps is longer.
    stall_ms: object = lambda config: 0.0
    is_wrong: object = lambda config: False
    reorders: object = lambda config: False
    # Of each run in turn: whether it lies at the end of an epoch.
    drains: object = lambda count: False
    on_run: object = lambda count: None
    # Each changes a summary: any, and one for which CUDA was traced.
    describe: object = lambda summary: None
    describe_trace: object = lambda summary: None
    runs: list = field(default_factory=list)
    # Of each run.
    windows: list = field(default_factory=list)
    titles: list = field(default_factory=list)
    verified: list = field(default_factory=list)
    draw: random.Random = field(default_factory=lambda: random.Random(0))

    def measure(self, config):
        split = {"zero1": 1, "none": 0}.get(config.get("sharding", "none"), 3)
        optimizer, gradient, parameter = (
            size / (2 if index < split else 1) for index, size in enumerate((16, 8, 8))
        )
        activation = 16 * self.micro_batches / config.get("accumulation_steps", self.micro_batches)
        sizes = {"optimizer": optimizer, "gradient": gradient, "parameter": parameter}
        sizes |= {"activation": activation, "peak": sum(sizes.values()) + activation}
        if sizes["peak"] > self.capacity_gib:
            return JobFailure("out_of_memory", "rank 0 failed: CUDA out of memory")
        if failure := self.fails(config):
            return failure
        self.pace = 0.9 * self.pace + self.draw.gauss(0, self.drift)
        scale = self.compute(config) * self.draw.lognormvariate(self.pace, self.noise)
        scale *= 1 + 0.1 * split + 0.2 * ("accumulation_steps" in config)
        workers = config.get("num_workers", 0)
        data = max(self.load_ms / workers - 89 * scale, 0.1) if workers else self.load_ms + 0.1
        memory = {f"{name}_bytes": int(size * GIB) for name, size in sizes.items()}
        times = {"data": data, "forward": 30 * scale, "backward": 50 * scale}
        times["optimizer"] = self.optimizer_ms(config)
        inference = {"inference": self.inference_ms} if self.inference_ms else {}
        stalled = times | {"forward": times["forward"] + self.stall_ms(config)}
        transfer_ms = self.transfer_ms / (2 if "gradient_compression" in config else 1)
        records = job(
            lambda rank, step: stalled if step == 1 else times if step % 4 else times | inference,
            transfer_ms=transfer_ms + self.congestion_ms(config),
            micro_batches=self.micro_batches,
            syncs=1 if config.get("defer_gradient_sync") else None,
            workers=workers,
            batch=config.get("script_args", {}).get("batch", 8),
            host_ms={},
            steps=self.steps,
            memory=memory if self.is_traced(config) else None,
        )
        for record in records:
            record.loaders[0].iterable = self.streams
            record.loaders[0].batches_per_epoch = 1000
            record.model.autocast_dtype = "bfloat16" if config.get("precision") == "bf16" else None
        summary = summary_of(records, config)
        summary.compile_ms = 1e3 * self.compile_s if config.get("compile") else None
        self.describe(summary)
        return summary


@pytest.fixture
def machine():
    return Machine()


@pytest.fixture
def two_faults(machine):
    machine.load_ms, machine.transfer_ms, machine.micro_batches = 250.0, 40.0, 4
    return machine


@pytest.fixture
def simulate(machine, tmp_path, monkeypatch):
    class TrialRunner:
        def __init__(self, target, allow_write, folder, budget, *callbacks):
            self.target, self.notes, self.budget = target, {}, budget
            self.timeout_s, self.startup_s, self.fixed = None, machine.startup_s, None
            self.launches = self.script_ends = 0
            self.script_s, self.reference = math.inf, machine.reference

        def measure(self, title, config, fixed, window):
            machine.on_run(len(machine.runs))
            switched = fixed == self.fixed
            if not switched:
                self.start()
            machine.runs.append(config)
            machine.windows.append(window)
            machine.titles.append(title)
            graph = config.get("compile"), config.get("precision")
            compile_s = machine.compile_s * bool(graph[0] and graph not in self.graphs)
            self.graphs.add(graph)
            if machine.hangs(config) or compile_s > self.budget.block_limit_s():
                self.fixed = None
                machine.clock_s += min(self.timeout_s, self.budget.block_limit_s()) + 1e-9
                self.budget.require(self.budget.reserved_s)
                hung = JobFailure("timeout", "it hung")
                return Measurement(self.launches, 1.0, None, hung, switched)
            result = machine.measure(config)
            if isinstance(result, JobFailure):
                self.fixed = fixed if result.declined and switched else None
                made = self.updates if switched else 0
                return Measurement(self.launches, 1.0, None, result, switched, updates=made)
            if window.traces_cuda:
                machine.describe_trace(result)
            self.fixed, steps = fixed, block_steps(window, result.step_ms)
            failure, last = machine.fails_at(config)
            if self.updates <= last < self.updates + steps:
                self.fixed = None
                self.spend((last - self.updates) * result.step_ms / 1e3)
                return Measurement(self.launches, 1.0, None, failure, switched, updates=last)
            wall_s = machine.between_blocks_s + compile_s
            wall_s += min(steps, machine.updates - self.updates) * result.step_ms / 1e3
            self.spend(wall_s)
            self.updates += steps
            if self.updates > machine.updates and switched:
                self.fixed, self.script_ends = None, self.script_ends + 1
                self.script_s = machine.updates * result.step_ms / 1e3
                return self.measure(title, config, fixed, window)
            measured = Measurement(self.launches, wall_s, result, switched=switched)
            measured.cut_short, measured.compile_ms = machine.steps < 6, result.compile_ms
            if window.give_up_ms and machine.starts_slowly(config):
                # Its one step is fed from the queue.
                measured.gave_up, result.step_ms = True, result.step_ms / 5
            if machine.drains(len(machine.runs)):
                measured.drained, result.step_ms = True, result.step_ms / 2
            return measured

        def first(self, title, config, window):
            measured = self.measure(title, config, config, replace(window, least_warmup=9))
            if measured.summary and measured.summary.kernels:
                self.stop()
            return measured

        def fingerprint(self, title, config, request, window):
            self.stop()
            measured = self.measure(title, config, config, window) if window else self.start()
            self.spend(machine.compile_s * bool(config.get("compile")))
            self.stop()
            return None, measured if measured and measured.summary else None

        def start(self):
            self.launches, self.updates, self.graphs = self.launches + 1, 0, set()
            machine.launches += 1
            self.spend(machine.startup_s)

        def spend(self, seconds):
            machine.clock_s += min(seconds, max(self.budget.left_s(), 0) + 1e-9)
            self.budget.require()

        def runs(self, launch):
            return self.fixed is not None and launch == self.launches

        def stop(self, at_once=False):
            self.fixed = None

    class Verifier:
        def __init__(self, launch, reference):
            self.reference, self.launch = reference, launch

        def check(self, config):
            if needs_own_draws(config):
                self.launch("reference", self.reference, Request(5))
            self.launch("config", config, Request(5))
            for _ in range(machine.more_launches):
                self.launch("reference, smoothed", self.reference, Request(5, smooth=True))
            machine.verified.append((config, self.reference))
            runs = not isinstance(machine.measure(self.reference), JobFailure)
            passed = runs and not machine.is_wrong(config)
            verdict = "The same." if passed else "The gradients differ."
            effect = knobs.effect_of(config)
            result = Verification(
                passed=passed, updates=5, verdict=verdict, config=config, effect=effect
            )
            result.reorders = passed and machine.reorders(config)
            return result

    monkeypatch.setattr(running, "TrialRunner", TrialRunner)
    monkeypatch.setattr(proof, "SearchVerifier", Verifier)
    for renderer in ("write_search_events", "write_page"):
        monkeypatch.setattr(results, renderer, lambda *arguments: None)
    monkeypatch.setattr(budget, "time", SimpleNamespace(monotonic=lambda: machine.clock_s))
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("pass")
    numbers = itertools.count()

    def search(folder=None, words=("train.py",), timeout_s=None, **options):
        folder = running.search_folder(tmp_path / (folder or f"search-{next(numbers)}"))
        target, time = Target.parse(words, 2), budget.Budget(timeout_s)
        return running.search(target, Options(**options), folder, Silent(), time)

    return search


@pytest.fixture
def declining():
    def failure(key):
        declined = Declined(key, "the script does something that it cannot follow")
        return JobFailure("declined", str(declined), declined=declined)

    return failure
