"""All that watching does on the training thread. It raises nothing of its own into the script."""

import contextlib
import os
from collections.abc import Callable
from pathlib import Path
from threading import get_native_id
from time import perf_counter
from typing import Any

from .. import machine
from ..cuda_memory import LifetimePeaks
from ..device import training_device
from ..model import Model
from ..observer import Training
from ..rank_record import new_record
from ..records import MemoryRecord, RankRecord
from ..runtime import cuda
from ..runtime.events import Runtime
from ..runtime.ranks import Peers
from ..schedule import Window
from ..session import Session
from .batches import BatchCounter
from .errors import from_signal_handler
from .format import BLOCK_STEPS, TraceOrder
from .ledger import Ledger, WatchedStep
from .rolling import RollingTimers


class Watcher:
    """Another thread may read the public fields, set `trace` and call `fail`."""

    def __init__(self, runtime: Runtime, on_first_update: Callable[[int, int], object]) -> None:
        """`on_first_update` gets the rank and the world size."""
        self.ledger = Ledger()
        self.updates = 0
        self.first_update: float | None = None
        # All of a sample's record but its steps.
        self.record: RankRecord | None = None
        self.error: str | None = None
        # A trace to take and an empty folder for it, and the number of the last that is over.
        self.trace: tuple[TraceOrder, Path] | None = None
        self.traced = 0
        self._runtime, self._on_first_update = runtime, on_first_update
        self._scope, self._first_step, self._tracing = (runtime.scope() for _ in range(3))
        self._session: Session | None = None
        self._pid = 0
        self._training, self._batches = Training(), BatchCounter()
        self._model = Model(self._first_step, self._training)
        self._timers = RollingTimers(self._scope, self._training, self._read, self._failed)
        self._guarded(self._attach)

    @property
    def timed_s(self) -> float:
        return max(0.0, self._timers.read_until - self.first_update) if self.first_update else 0.0

    def fail(self, reason: str) -> None:
        """The probes are taken out at the next update."""
        self.error = self.error or reason

    def finish(self) -> None:
        """The script has ended."""
        if self.error is None and self.updates:
            self._guarded(self._timers.finish)
            self.ledger.take_sample()
        self._detach()

    def _attach(self) -> None:
        self._model.attach()
        self._timers.attach()
        self._scope.subscribe(["data"], ended=self._batches.fetched, on_error=self._failed)
        self._scope.subscribe(["forward"], self._batches.forward, on_error=self._failed)
        self._scope.on_update(self._updated)

    def _detach(self) -> None:
        with contextlib.suppress(Exception):
            self._end_trace()
        for scope in (self._tracing, self._first_step, self._scope):
            scope.close()

    def _guarded(self, function: Callable[..., object], *args: object) -> None:
        try:
            function(*args)
        except Exception as error:
            self._failed(error)

    def _failed(self, error: Exception) -> None:
        if from_signal_handler(error):
            raise error
        self.fail(f"{type(error).__name__}: {error}")
        self._timers.unsubscribe()

    def _updated(self, optimizer: Any) -> None:
        if self.error is None:
            self._guarded(self._update, optimizer)
        if self.error is not None:
            self._detach()

    def _update(self, optimizer: Any) -> None:
        if not self.updates:
            self._begin(optimizer)
        elif self._pid != os.getpid():
            self.fail("this is a child of the rank")
            return
        self.updates = updates = self.updates + 1
        batches = self._batches
        batches.updated(updates)
        step = WatchedStep([], batches.size, traced=bool(self._session), tokens=batches.tokens)
        if self._session or self.trace:
            self._follow_trace(optimizer)
        if updates % BLOCK_STEPS == 0 or updates == 1:
            self._read_gauges(step)
        self._timers.updated(step, updates)

    def _read(self, step: WatchedStep) -> None:
        step.samples = step.samples and step.samples * max(step.micro_batches, 1)
        self.ledger.add(step)

    def _begin(self, optimizer: Any) -> None:
        self._pid, self.first_update, self._size = os.getpid(), perf_counter(), machine.OwnSize()
        peers, training = Peers("watch"), self._training
        self._on_first_update(peers.rank, peers.world_size)
        training.device = device = training_device(training, optimizer)
        self._memory, self._peaks = MemoryRecord(), LifetimePeaks()
        if device.type == "cuda":
            self._memory.capacity_bytes = cuda.api.get_device_properties(device).total_memory
        record = new_record(peers, device)
        record.groups, record.memory = self._timers.groups, self._memory
        self._model.warm_up()
        self._model.stop()
        self._model.report(record)
        self.record = record
        # A script may free its model and build another, so nothing of it is kept.
        self._first_step.close()
        for held in (training.modules, training.optimizers, training.without_gradient):
            held.clear()
        del self._model

    def _read_gauges(self, step: WatchedStep) -> None:
        resident, shared = self._size.read()
        step.host_bytes, step.core_wait_s = resident - shared, _core_wait_s()
        self._memory.host_peak_bytes = machine.peak_resident_bytes()
        if self._training.device.type == "cuda":
            stats = cuda.allocator_stats(self._training.device)
            step.device_bytes = stats.allocated
            self._memory.peak_bytes, self._memory.reserved_bytes = self._peaks.read(stats)

    def _follow_trace(self, optimizer: Any) -> None:
        assert self.trace is not None
        order, folder = self.trace
        if self._session:
            self._session.update(optimizer)
            if self._session.record is not None:
                self._end_trace()
        elif self.updates == order.after_update:
            # With a fixed warm-up the ranks have nothing to agree on, so none waits for another.
            # Its second step tells slices of a batch from duplicates.
            self._tracing = self._runtime.scope()
            self._session = Session(self._tracing, Window(warmup=2, steps=order.steps), folder)
        elif self.updates > order.after_update:
            self._end_trace()  # The order came too late to trace the same steps as the others.

    def _end_trace(self) -> None:
        session, self._session = self._session, None
        try:
            if session and self._pid == os.getpid():
                session.finish()
        finally:
            self._tracing.close()
            if self.trace:
                self.traced, self.trace = self.trace[0].number, None


def _core_wait_s() -> float:
    """This thread's, in all."""
    scheduled = machine.scheduled_ms(os.getpid(), get_native_id())
    return scheduled[1] / 1e3 if scheduled else 0.0
