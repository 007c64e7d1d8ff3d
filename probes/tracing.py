"""The trace tier: a few steps under torch.profiler, after the timed ones. Never quoted as speed."""

import gzip
import shutil
import warnings
from pathlib import Path

import torch
from torch.profiler import ProfilerAction, ProfilerActivity, record_function

from .lines import LineSampler
from .memory import census
from .observer import Observer
from .records import ANNOTATION, CENSUS_ANNOTATION, RankRecord, Step
from .runtime import private
from .runtime.events import Call
from .timers import TIMED


class Tracing(Observer):
    def attach(self) -> None:
        self._profiler: torch.profiler.profile | None = None
        self._annotations: list[record_function] = []
        self._lines = LineSampler(self.runtime)
        self._census: int | None = None
        self._steps = 0
        self._path: Path | None = None
        self._note: str | None = None

    def open(self) -> None:
        if private.profiler_running():
            self._note = "The script's own profiler was running, so no trace was taken."
            return
        activities = [ProfilerActivity.CPU]
        if self.training.device.type == "cuda":
            activities.append(ProfilerActivity.CUDA)
        self._profiler = torch.profiler.profile(
            activities=activities,
            schedule=lambda step: ProfilerAction.RECORD,
            record_shapes=True,
            profile_memory=True,
        )
        with warnings.catch_warnings():
            warnings.simplefilter("ignore")
            self._profiler.start()
        self.subscribe(TIMED, self._began, self._ended)

    def next_step(self, step: Step) -> None:
        if self._profiler is None:
            return
        self._steps += 1
        if self._steps == 1:
            # The profiler reports no free of a block that it did not see allocated. After one
            # step, it has seen all that comes and goes.
            if self.training.device.type == "cpu":
                self._census = census(self.training)
            with record_function(CENSUS_ANNOTATION):
                self._lines.start()
        self._profiler.step()

    def close(self, path: Path) -> None:
        if self._profiler is None:
            return
        profiler, self._profiler = self._profiler, None
        self._lines.stop()
        profiler.stop()
        path.parent.mkdir(parents=True, exist_ok=True)
        plain = path.with_suffix("")
        profiler.export_chrome_trace(str(plain))
        with plain.open("rb") as source, gzip.open(path, "wb", compresslevel=1) as packed:
            shutil.copyfileobj(source, packed)
        plain.unlink()
        self._path = path

    def report(self, record: RankRecord) -> None:
        if self._note:
            record.notes.append(self._note)
        if self._path:
            record.trace = f"{self._path.parent.name}/{self._path.name}"
            record.other_lines = self._lines.shares()
            if record.memory:
                record.memory.census_bytes = self._census

    def _began(self, call: Call) -> None:
        self._annotations.append(record_function(ANNOTATION + call.phase).__enter__())

    def _ended(self, call: Call) -> None:
        if self._annotations:
            self._annotations.pop().__exit__(None, None, None)
