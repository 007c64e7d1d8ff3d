"""Starts the script for a search, and keeps it alive from one timed block to the next."""

import contextlib
import dataclasses
import itertools
import math
import shutil
import time
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import AutotuneError
from ..knobs.base import Config as AnyConfig
from ..knobs.common.values import on_cuda
from ..launch import orders
from ..launch.local.failures import JobFailure, first_decline, log_of, tail_of
from ..launch.local.results import read_records
from ..launch.orders import Order
from ..launch.plan import Plan
from ..launch.supervisor.job import Outcome, RunningJob
from ..launch.supervisor.launcher import Launcher
from ..launch.target import Target
from ..probes import status
from ..probes.fingerprint.format import Request
from ..probes.schedule import MIN_WARMUP, Window
from ..profiling import summarize_folder
from ..reports.summary import Environment, Summary
from ..verification.runner import RunFailed, numbered_folder, read_run
from ..verification.runs import Run
from ..verification.verifier import UPDATES
from .budget import Budget
from .objective import peak_bytes, sustained_ms

Config = dict[str, Any]

_REFERENCE = Request(UPDATES, "fixed")
_FEWEST_BASELINE_STEPS = 6
# Of a block's batches.
_MOST_DRAINED = 0.25
_NO_TRACE = (
    "The script failed under torch's profiler, so the search could not see an idle GPU or "
    "FSDP's communication."
)


@dataclass
class Measurement:
    """One block. It has either a summary or a failure."""

    launch: int
    wall_s: float = 0.0
    summary: Summary | None = None
    failure: JobFailure | None = None
    # Whether the job came to this config in mid-run, and whether it ended before the block did.
    switched: bool = False
    cut_short: bool = False
    # Whether its first steps were so slow that only a few were timed.
    gave_up: bool = False
    # Whether it lay at the end of an epoch, where the workers have nothing left to load.
    drained: bool = False
    compile_ms: float | None = None
    # After a failure: the most updates that its launch can have made, the log, from the search's
    # folder, and the end of that.
    updates: int = 0
    log: str | None = None
    output: str | None = None

    @property
    def step_ms(self) -> float | None:
        return sustained_ms(self.summary) if self.summary else None

    @property
    def peak_bytes(self) -> int | None:
        return peak_bytes(self.summary) if self.summary else None


@dataclass
class _Live:
    job: RunningJob
    fixed: Config
    began: float = field(default_factory=time.monotonic)
    blocks: int = 0
    # All that torch.compile has taken in it so far.
    compile_ms: float = 0.0


class TrialRunner(Launcher):
    """Its methods raise `OutOfTime`."""

    def __init__(
        self,
        target: Target,
        allow_write: list[Path],
        folder: Path,
        budget: Budget,
        on_progress: Callable[[str, status.Progress], object],
        on_relaunch: Callable[[Target], object],
    ) -> None:
        super().__init__(target, allow_write, on_relaunch)
        self.timeout_s: float | None = None
        # From the start of a launch to its first update, without what the `compile` key takes.
        self.startup_s: float | None = None
        # How many launches the script has ended by itself.
        self.script_ends = 0
        # How long the last of them trained.
        self.script_s = math.inf
        # What the scratch layer has had to say about any of the runs.
        self.notes: dict[str, None] = {}
        self._folder, self._budget, self._on_progress = folder.resolve(), budget, on_progress
        self._live: _Live | None = None
        self._reference: tuple[Config, Run] | None = None

    def first(self, title: str, config: Config, window: Window) -> Measurement:
        """Takes the reference's fingerprint on the way, where the script is long enough."""
        measured = self._first(title, config, window)
        if measured.summary and on_cuda(measured.summary):
            self.stop()  # The trace may have left it slow.
        return measured

    def _first(self, title: str, config: Config, window: Window) -> Measurement:
        folder = self._new_folder()
        plan = Plan(
            dict(config), str(folder), _after(_REFERENCE, window), True, _REFERENCE, None, {}
        )
        measured = self._launch(title, plan)
        with contextlib.suppress(RunFailed):
            self._reference = dict(config), read_run(folder)
        if summary := measured.summary:
            clear = (summary.warmup_steps or 0) > UPDATES + 1
            if not measured.cut_short or (clear and summary.steps >= _FEWEST_BASELINE_STEPS):
                return measured
        elif _failed_while_tracing_cuda(folder):
            self.notes[_NO_TRACE] = None
            window = dataclasses.replace(window, traces_cuda=False)
        elif measured.failure and (measured.failure.kind != "error" or self.script_ends):
            return measured
        # It has ended too soon, or may have failed only because its random draws were fixed.
        return self.measure(title, config, config, window)

    def measure(self, title: str, config: Config, fixed: Config, window: Window) -> Measurement:
        """In the running job if that has the same `fixed` keys, and else in a new one."""
        live = {key: value for key, value in config.items() if key not in fixed}
        if self._live and self._live.fixed == fixed:
            self._live.blocks += 1
            orders.send(self._live.job.folder, Order(live, window))
            measured = self._block(title, config)
            if not measured.cut_short:
                return measured
        window = dataclasses.replace(window, switched=False, keeps_workers=False)
        return self._launch(title, Plan(dict(fixed), str(self._new_folder()), window, live=live))

    def fingerprint(
        self, title: str, config: AnyConfig, request: Request, window: Window | None
    ) -> tuple[Run, Measurement | None]:
        """From a cold start, as `autotune run` would make it. Then `window` is timed too."""
        if self._reference and (self._reference[0], _REFERENCE) == (config, request):
            return self._reference[1], None
        self.stop()
        self._budget.require(self.startup_s or 0)
        reading_s = self._budget.reading_s(request.epoch_seconds)
        request = dataclasses.replace(request, epoch_seconds=reading_s)
        folder = numbered_folder(self._folder / "verify", title)
        plan = Plan(dict(config), str(folder), window and _after(request, window), True, request)
        with self.start(plan) as job:
            timeout_s = self.timeout_s and self.timeout_s + request.epoch_seconds
            self._watch(job, config, "Verifying", timeout_s, lambda: False)
            outcome = self._finish(job)
        if outcome.failure:
            if outcome.failure.kind == "timeout" and self._budget.left_s() <= 0:
                # Its fingerprint may be whole, and only its timing not.
                with contextlib.suppress(RunFailed):
                    return read_run(folder), None
                self._budget.require()
            raise RunFailed(outcome.failure)
        timed = self._read(Measurement(self.launches), folder, dict(config)) if window else None
        return read_run(folder), timed if timed and timed.summary and not timed.cut_short else None

    @property
    def reference(self) -> Run | None:
        """The fingerprint that the first launch took."""
        return self._reference[1] if self._reference else None

    def runs(self, launch: int) -> bool:
        return self._live is not None and launch == self.launches

    def stop(self, at_once: bool = False) -> None:
        """End the running job, if there is one."""
        live, self._live = self._live, None
        if live:
            with live.job as job:
                if not at_once:
                    job.dismiss(job.folder)
                self._finish(job)

    def _launch(self, title: str, plan: Plan) -> Measurement:
        assert plan.folder is not None
        self.stop()
        self._budget.require(self.startup_s or 0)
        path = orders.orders_path(Path(plan.folder))
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
        self._live = _Live(self.start(plan), plan.config)
        target, measured = self.target, self._block(title, {**plan.config, **(plan.live or {})})
        return measured if self.target == target else self._launch(title, plan)

    def _block(self, title: str, config: Config) -> Measurement:
        live, began = self._live, time.monotonic()
        assert live is not None
        folder = live.job.folder
        measured = Measurement(self.launches, switched=live.blocks > 0)
        is_done = partial(status.all_done, folder, orders.block_name(live.blocks))
        self._watch(live.job, config, title, self.timeout_s, is_done)
        if not is_done():
            self._live, outcome = None, self._finish(live.job)
            self.adds_ranks(outcome)
            if outcome.failure and outcome.failure.kind == "timeout":
                self._budget.require(self._budget.reserved_s)
            measured.failure, measured.cut_short = outcome.failure, not outcome.failure
            self.script_ends += measured.cut_short
            if measured.cut_short and measured.switched:
                self.script_s = time.monotonic() - live.began - (self.startup_s or 0)
        if not (measured.failure or (measured.cut_short and measured.switched)):
            self._read(measured, folder, config)
        if measured.summary:
            so_far_ms = measured.summary.compile_ms or 0.0
            measured.compile_ms, live.compile_ms = (so_far_ms - live.compile_ms) or None, so_far_ms
        elif measured.failure:
            log = log_of(folder, measured.failure.rank or 0)
            measured.log, measured.output = str(log.relative_to(self._folder)), tail_of(log) or None
            measured.updates = max(map(_most_updates, status.read_pulses(folder)), default=0)
        measured.wall_s = time.monotonic() - began
        return measured

    def _watch(
        self,
        job: RunningJob,
        config: AnyConfig,
        title: str,
        timeout_s: float | None,
        until: Callable[[], bool],
    ) -> None:
        began, starting = time.monotonic(), status.read_progress(job.folder).stage == "starting"

        def progressed(progress: status.Progress) -> None:
            nonlocal starting
            if starting and progress.stage != "starting":
                starting = False
                if not (config.get("compile") and self.startup_s):
                    self.startup_s = time.monotonic() - began
            self._on_progress(title, progress)

        limit_s = max(self._budget.block_limit_s(starting * (self.startup_s or 0)), 1e-3)
        job.watch(min(timeout_s or limit_s, limit_s), progressed, until)

    def _finish(self, job: RunningJob) -> Outcome:
        outcome = job.finish()
        self.notes.update(dict.fromkeys(outcome.scratch.notes))
        return outcome

    def _read(self, measured: Measurement, folder: Path, config: Config) -> Measurement:
        try:
            records = read_records(folder)
            measured.cut_short = any(record.cut_short for record in records)
            measured.gave_up = any(record.gave_up for record in records)
            loaders = (each for record in records for each in record.loaders if each.trains)
            measured.drained = any(e.drained_batches > _MOST_DRAINED * e.batches for e in loaders)
            measured.failure = first_decline(records)
            if not measured.failure:
                environment = Environment(command=self.target.arguments(), config=config)
                measured.summary = summarize_folder(folder, environment)
        except AutotuneError as error:
            measured.failure = JobFailure("error", str(error))
        for bulky in ("traces", "records"):
            shutil.rmtree(folder / bulky, ignore_errors=True)
        return measured

    def _new_folder(self) -> Path:
        folders = (self._folder / "launches" / f"{number:02}" for number in itertools.count())
        folder = next(each for each in folders if not each.exists())
        folder.mkdir(parents=True)
        return folder


def _most_updates(pulse: status.Pulse) -> int:
    """A rank that was killed may have gone on for a beat after its last pulse."""
    if pulse.ended or not pulse.step_s:
        return pulse.updates
    return pulse.updates + math.ceil(status.beat_seconds(pulse.world_size) / pulse.step_s)


def _failed_while_tracing_cuda(folder: Path) -> bool:
    """Ranks save their timed steps before they trace."""
    records = read_records(folder)
    return any(each.device.startswith("cuda") and not each.cut_short for each in records)


def _after(request: Request, window: Window) -> Window:
    """The same window, in a job that first records a fingerprint."""
    recorded = request.updates + 1
    return dataclasses.replace(
        window,
        warmup=None if window.warmup is None else recorded + max(window.warmup, 1),
        least_warmup=recorded + max(window.least_warmup, MIN_WARMUP),
        switched=False,
    )
