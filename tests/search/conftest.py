"""A search on a simulated machine, where a config's true speed and safety are known."""

import itertools
import random
from dataclasses import dataclass, field

import pytest

from autotune import knobs
from autotune.errors import Declined
from autotune.launch.local.failures import JobFailure
from autotune.launch.target import Target
from autotune.reports.verification import Verification
from autotune.search import proof, results, running
from autotune.search.options import Options
from autotune.search.trial_runner import Measurement
from support.records import GIB, job, summary_of
from support.searches import Silent


@dataclass
class Machine:
    load_ms: float = 0.0
    transfer_ms: float = 1.0
    micro_batches: int = 1
    # Between runs, and between the stretches of one run.
    noise: float = 0.0
    drift: float = 0.0
    capacity_gib: float = 80.0
    steps: int = 20
    streams: bool = False
    # Each takes a config.
    is_traced: object = lambda config: True
    compute: object = lambda config: 1.0
    fails: object = lambda config: None
    is_wrong: object = lambda config: False
    reorders: object = lambda config: False
    on_run: object = lambda count: None
    runs: list = field(default_factory=list)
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
        scale = self.compute(config) * self.draw.lognormvariate(0, self.noise)
        scale *= 1 + 0.1 * split + 0.2 * ("accumulation_steps" in config)
        workers = config.get("num_workers", 0)
        data = max(self.load_ms / workers - 89 * scale, 0.1) if workers else self.load_ms + 0.1
        memory = {f"{name}_bytes": int(size * GIB) for name, size in sizes.items()}
        records = job(
            lambda rank, step: {"data": data, "forward": 30 * scale, "backward": 50 * scale},
            transfer_ms=self.transfer_ms / (2 if "gradient_compression" in config else 1),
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
            record.model.autocast_dtype = "bfloat16" if config.get("precision") == "bf16" else None
        summary = summary_of(records, config)
        if self.drift:
            paces = [self.draw.lognormvariate(0, self.drift) for _ in range(4)]
            series = summary.ranks[0].series_ms["step"]
            series[:] = [ms * paces[4 * at // len(series)] for at, ms in enumerate(series)]
        summary.compile_ms = 30_000.0 if config.get("compile") else None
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
        def __init__(self, target, allow_write, *callbacks):
            self.target, self.allow_write, self.notes = target, allow_write, {}
            self.warm = self.timeout_s = None
            self.launches = 0

        def measure(self, title, config, window, parent, limit_s=None, cold=False):
            machine.on_run(len(machine.runs))
            machine.runs.append(config)
            self.launches += 1
            result = machine.measure(config)
            folder = parent / f"{len(machine.runs):03}"
            folder.mkdir(parents=True)
            failed = isinstance(result, JobFailure)
            return Measurement(folder, 1.0, *((None, result) if failed else (result, None)))

        first = measure

        def go_cold(self):
            pass

    class Verifier:
        def __init__(self, target, folder, reference, **options):
            self.reference, self.launches = reference, 0

        def check(self, config):
            self.launches += 1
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
    monkeypatch.setattr(proof, "Verifier", Verifier)
    for renderer in ("write_search_events", "write_page"):
        monkeypatch.setattr(results, renderer, lambda *arguments: None)
    monkeypatch.chdir(tmp_path)
    (tmp_path / "train.py").write_text("pass")
    numbers = itertools.count()

    def search(folder=None, words=("train.py",), **options):
        folder = running.search_folder(tmp_path / (folder or f"search-{next(numbers)}"))
        return running.search(Target.parse(words, 2), Options(**options), folder, Silent())

    return search


@pytest.fixture
def declining():
    def failure(key):
        declined = Declined(key, "the script does something that it cannot follow")
        return JobFailure("declined", str(declined), declined=declined)

    return failure
