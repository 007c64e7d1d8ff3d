"""Measures one config at a time, each in a process tree of its own."""

import contextlib
import itertools
import os
import shutil
import sys
import time
from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

from ..errors import AutotuneError
from ..launch.local.failures import JobFailure
from ..launch.local.warm import WarmParent
from ..launch.plan import Plan
from ..launch.supervisor.launcher import Launcher
from ..launch.target import Target
from ..probes import status
from ..probes.schedule import Window
from ..profiling import summarize_folder
from ..reports.summary import Environment, Summary
from .objective import peak_bytes, sustained_ms

Config = dict[str, Any]

# Forking after CUDA's libraries are loaded is unproven, so a machine with a GPU starts cold.
_GPU_DEVICES = ("/dev/nvidiactl", "/dev/kfd", "/dev/dxg")
# A bound that suits forked trials has no room for the imports of a cold one.
_COLD_START_S = 60.0


@dataclass
class Measurement:
    """It has either a summary or a failure."""

    folder: Path
    wall_s: float
    summary: Summary | None = None
    failure: JobFailure | None = None

    @property
    def step_ms(self) -> float | None:
        return sustained_ms(self.summary) if self.summary else None

    @property
    def peak_bytes(self) -> int | None:
        return peak_bytes(self.summary) if self.summary else None


class TrialRunner(Launcher):
    def __init__(
        self,
        target: Target,
        allow_write: list[Path],
        on_progress: Callable[[str, status.Progress], object],
        on_relaunch: Callable[[Target], object],
    ) -> None:
        super().__init__(target, allow_write, on_relaunch)
        self.timeout_s: float | None = None
        # What the scratch layer has had to say about any of the runs.
        self.notes: dict[str, None] = {}
        self._on_progress = on_progress
        self._warm_parents = contextlib.ExitStack()
        self._warm_up()

    def go_cold(self) -> None:
        self._warm_parents.close()
        self.warm = None

    def first(
        self, title: str, config: Config, window: Window, parent: Path, limit_s: float | None
    ) -> Measurement:
        """Also finds out how this script must be started."""
        before = self.target
        measured = self.measure(title, config, window, parent, limit_s)
        on_cpu = measured.summary and all(r.device == "cpu" for r in measured.summary.ranks)
        timed_out = measured.failure and measured.failure.kind == "timeout"
        forks = on_cpu or timed_out
        if not self.warm:
            self.go_cold()
        if not self.warm or (forks and self.target == before):
            return measured
        self.go_cold()
        if forks:
            # The ranks that the script turned out to want have one thread each.
            self._warm_up()
        shutil.rmtree(measured.folder)
        return self.measure(title, config, window, parent, limit_s)

    def measure(
        self,
        title: str,
        config: Config,
        window: Window,
        parent: Path,
        limit_s: float | None = None,
        cold: bool = False,
    ) -> Measurement:
        """Its folder is a new one in `parent`, and keeps the logs."""
        folder, began = _next_folder(parent), time.monotonic()
        timeout_s = self.timeout_s and self.timeout_s + (_COLD_START_S if cold else 0)
        outcome = self.run(
            Plan(dict(config), str(folder.resolve()), window),
            partial(self._on_progress, title),
            min(filter(None, (limit_s, timeout_s)), default=None),
            cold,
        )
        self.notes.update(dict.fromkeys(outcome.scratch.notes))
        measured = Measurement(folder, 0.0, failure=outcome.failure)
        if not outcome.failure:
            environment = Environment(command=self.target.arguments(), config=config)
            try:
                measured.summary = summarize_folder(folder, environment)
            except AutotuneError as error:
                measured.failure = JobFailure("error", str(error))
        for bulky in ("traces", "records"):
            shutil.rmtree(folder / bulky, ignore_errors=True)
        measured.wall_s = time.monotonic() - began
        return measured

    def _warm_up(self) -> None:
        ours = self.target.kind != "command"
        if ours and sys.platform == "linux" and not any(map(os.path.exists, _GPU_DEVICES)):
            parent = WarmParent.for_ranks(self.target.local_ranks)
            self.warm = self._warm_parents.enter_context(parent)


def _next_folder(parent: Path) -> Path:
    folders = (parent / f"{number:03}" for number in itertools.count())
    folder = next(each for each in folders if not each.exists())
    folder.mkdir(parents=True)
    return folder
