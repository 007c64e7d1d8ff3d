"""One rank's measurement: warm-up, timed steps, traced steps, and then the record."""

import dataclasses
import itertools
import json
from collections.abc import Callable
from pathlib import Path
from time import perf_counter
from typing import Any

from . import status
from .data import Data
from .device import training_device
from .flags import ScriptFlags
from .frameworks import Frameworks
from .gradients import Replica, Tables, WastedGradients
from .layer_inputs import LayerInputs
from .lines.observer import Lines
from .link import Link
from .memory import Memory
from .model import Model
from .observer import Observer, Training
from .rank_record import new_record
from .records import RankRecord, Step, record_path, write_json
from .runtime.events import Runtime
from .runtime.ranks import Peers
from .schedule import MIN_WARMUP, Schedule, Window, decide
from .settings import Cores, DebugModes
from .timers import Timers
from .tokens import Tokens
from .tracing import Tracing

# In the order in which they hear of an event and report.
OBSERVERS: tuple[type[Observer], ...] = (
    Model,
    Frameworks,
    Timers,
    Data,
    LayerInputs,
    Memory,
    Link,
    Cores,
)
# Only where the diagnosis goes down to the line.
BY_LINE: tuple[type[Observer], ...] = (Lines, Tokens, WastedGradients, Tables, DebugModes, Replica)

_PROGRESS_INTERVAL_S = 0.25
_NEVER = Schedule(-1, -1, -1)
_sessions = itertools.count()


class Session:
    def __init__(
        self,
        runtime: Runtime,
        window: Window,
        folder: Path,
        flags: ScriptFlags | None = None,
        on_first_update: Callable[[Peers], object] = lambda peers: None,
        on_complete: Callable[[Peers], object] = lambda peers: None,
    ) -> None:
        """The caller calls `update` after every update, and `finish` when training ends."""
        self._window, self._folder, self._flags = window, folder, flags
        self._on_first_update, self._on_complete = on_first_update, on_complete
        self._training = Training(samples_folder=folder)
        kinds: list[type[Observer]] = [*OBSERVERS, *(BY_LINE if window.explains else ()), Tracing]
        if window.switched:
            kinds.remove(LayerInputs)  # In so short a warm-up, it would pass for a slow config.
        self._observers = {kind: kind(runtime, self._training) for kind in kinds}
        self._at_each_step = [
            each for kind, each in self._observers.items() if kind.step is not Observer.step
        ]
        self._namespace = f"session-{next(_sessions)}"
        # Of each step before the timed ones.
        self._seconds: list[float] = []
        self._last_update = self._next_progress = perf_counter()
        self._updates = self._next_turn = 0
        self._schedule: Schedule | None = None
        self._decided: Schedule | None = None
        self._stopped = False
        self._sampling_since: int | None = None
        self.peers: Peers | None = None
        self.record: RankRecord | None = None
        self._each("attach")

    def restart_step(self) -> None:
        """Leave out the time since the last update."""
        self._tell(Timers, "restart")

    def update(self, optimizer: Any = None) -> None:
        if self.record is not None:
            return
        now = perf_counter()
        self._updates += 1
        if self.peers is None:
            self.peers = Peers(self._namespace)
            self._training.device = training_device(self._training, optimizer)
            if self._training.device.type != "cpu" and not self._window.traces_cuda:
                self._window = dataclasses.replace(self._window, traced_steps=0)
            self._on_first_update(self.peers)
        step = Step([])
        for observer in self._at_each_step:
            observer.attempt(observer.step, step)
        if self._updates >= self._next_turn:
            self._turn(self.peers, step, now)
        if now > self._next_progress:
            self._next_progress = now + _PROGRESS_INTERVAL_S
            if self.peers.rank == 0:
                progress = _progress(self._updates, self._schedule or _NEVER)
                status.report_progress(self._folder, progress)

    def _turn(self, peers: Peers, step: Step, now: float) -> None:
        """After each step but those in the midst of the timed ones."""
        updates = self._updates
        if self._schedule is None:
            self._seconds.append(now - self._last_update)
            self._last_update = now
            self._each("warm_up")
            self._schedule = self._agree(peers, updates)
        schedule = self._schedule or _NEVER
        if updates == schedule.start:
            self._next_turn = schedule.trace
            self._each("start")
            self.restart_step()
        if updates == schedule.trace:
            self._stop_timing()
        if updates == schedule.end:
            self.finish()
            self._on_complete(peers)
            return
        if updates == schedule.trace:
            # Tracing takes memory: if that gets this rank killed, its timed steps are kept.
            self._write(self._new_record(peers))
            self._sampling_since = updates
            self._each("sample")
        if updates == schedule.trace + schedule.sampled:
            self._stop_sampling()
            self._tell(Tracing, "open")
        elif self._stopped:
            self._tell(Tracing, "next_step", step)

    def finish(self) -> None:
        """Write the record, with as many steps as there are."""
        peers, updates = self.peers, self._updates
        if peers is None or self.record is not None:
            return
        if self._schedule is None and peers.leads:
            # A rank with more steps than ours must not wait for decisions that never come.
            self._publish(peers, updates + 1, _NEVER)
        self.record = record = self._new_record(peers)
        self._stop_timing()
        self._stop_sampling()
        self._tell(Tracing, "export", self._folder / "traces" / f"rank-{peers.rank}.json.gz")
        self._each("close")
        self._write(record)

    def salvage(self) -> None:
        """`finish`, for another thread, while the training thread may be stuck inside torch."""
        # Only its own thread can stop the profiler, and a DDP model is locked while it waits.
        stuck = [Tracing, *BY_LINE, *(() if self._stopped else (Model,))]
        for kind in filter(stuck.__contains__, self._observers):
            self._observers[kind].failure = "The job had to be ended, so some figures are missing."
        self.finish()

    def _new_record(self, peers: Peers) -> RankRecord:
        schedule, updates = self._schedule or _NEVER, self._updates
        record = new_record(peers, self._training.device)
        record.updates, record.cut_short = updates, not self._stopped
        record.gave_up, record.thorough = schedule.gives_up, self._window.thorough
        timed = 0 < schedule.start < updates
        record.warmup_steps = schedule.start if timed else min(MIN_WARMUP, updates // 2)
        return record

    def _write(self, record: RankRecord) -> None:
        self._each("report", record)
        if record.model and self._flags:
            record.model.flags = self._flags.values()
            record.model.flag_prefixes = self._flags.prefixes()
        failures = [each.failure for each in self._observers.values() if each.failure]
        record.notes += dict.fromkeys(failures)
        write_json(record_path(self._folder, record.rank), record)

    def _agree(self, peers: Peers, updates: int) -> Schedule | None:
        """The first rank decides, and all act on it one update later, so none has to wait."""
        if updates == 1 and self._window.warmup is not None and self._window.warmup <= 1:
            return decide(self._window, [])
        if not peers.leads:
            decided = json.loads(peers.receive(str(updates - 1))) if updates > 1 else None
            return decided and Schedule(*decided)
        if self._decided:
            return self._decided
        data = self._observers[Data]
        assert isinstance(data, Data)
        self._decided = decide(self._window, self._seconds, *data.prefetching())
        self._publish(peers, updates, self._decided)
        return None

    @staticmethod
    def _publish(peers: Peers, updates: int, schedule: Schedule | None) -> None:
        peers.publish(str(updates), json.dumps(schedule and dataclasses.astuple(schedule)))

    def _stop_timing(self) -> None:
        if not self._stopped:
            self._stopped = True
            self._each("stop")

    def _stop_sampling(self) -> None:
        since, self._sampling_since = self._sampling_since, None
        if since is not None:
            self._each("stop_sampling", self._updates - since)

    def _each(self, method: str, *args: object) -> None:
        for kind in self._observers:
            self._tell(kind, method, *args)

    def _tell(self, kind: type[Observer], method: str, *args: object) -> None:
        observer = self._observers[kind]
        observer.attempt(getattr(observer, method), *args)


def _progress(updates: int, schedule: Schedule) -> status.Progress:
    if schedule is _NEVER:
        return status.Progress("warming up", updates)
    stage: status.Stage = "timing" if updates < schedule.trace else "tracing"
    return status.Progress(stage, updates - schedule.start, schedule.end - schedule.start)
