"""The timer tier: logs when each phase of a step begins and ends.

It runs in every timed step, so all that can wait is left to `spans`.
"""

import gc
import os
from collections.abc import Callable
from threading import get_ident
from time import process_time
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .data import loader_label
from .model import outermost
from .observer import Observer
from .records import FULL_COLLECTION, GRADIENT_SYNC, SAVE_TO_PATH, Phase, RankRecord, Step
from .runtime import private, seams
from .runtime.clock import Clock, HostClock, Mark, clock_for
from .runtime.events import Call, has_closure
from .runtime.ranks import distributed
from .spans import CLOSURE, PERHAPS_SYNC, RESTART, STEP, ZERO_GRAD, Kind, LogReader, spans_of

TIMED: tuple[Phase, ...] = (
    *("data", "forward", "inference", "backward", "optimizer", "comm", "checkpoint"),
)  # fmt: skip
_LONGEST_LOG_BEFORE_TRAINING = 200_000


class Timers(Observer):
    times_collections = True

    def attach(self) -> None:
        self._clock: Clock = HostClock()
        self._mark: Callable[[], Mark] = self._clock.mark
        self._stack = self.runtime.stack
        # As `LogReader` describes it.
        self._log: list[Any] = []
        self._reader = LogReader()
        self._pauses: list[tuple[Mark, Kind | None]] = []
        self.groups: dict[str, list[int]] = {}
        # For each model, the DDP wrappers in it, weakly, each with the kind of its gradient sync.
        self._ddp: WeakKeyDictionary[object, list[tuple[Any, list[Kind]]]] = WeakKeyDictionary()
        self._syncing: list[Kind] | None = None
        # The depth of the backward pass in which that sync is due, if not in one inside it.
        self._sync_depth = 0
        self._inner_wait = False
        self._training = False
        self._running = True
        self._cpu_began: float | None = None
        self.subscribe(["data"], self._fetching)
        self.subscribe(["optimizer"], self._optimizing)
        self.subscribe(["comm"], self._communicating)
        self.subscribe(["forward", "inference", "backward"], self._began)
        self.subscribe(["checkpoint"], self._saving)
        self.subscribe(TIMED, self._idling, self._ended)
        self.subscribe(["forward"], ended=self._forward_ended)
        self.subscribe(["backward"], self._backward_began)
        ready = self.guard(self._gradients_ready)
        self.runtime.on_gradients_ready(ready)
        self.runtime.on_inner_backward(ready, self.guard(self._inner_backward_ended))
        self.after(seams.DDP_POST_FORWARD, self._ddp_forward_ended)
        if self.times_collections:
            collecting = self.guard(self._collecting)
            gc.callbacks.append(collecting)
            self.runtime.patcher.on_undo(lambda: gc.callbacks.remove(collecting))
        os.register_at_fork(after_in_child=self._forked)

    def restart(self) -> None:
        """Start the current step now: what came since the last one is not part of it."""
        if self._running:
            self._log += self._mark(), RESTART

    def step(self, step: Step) -> None:
        if not self._running:
            return
        self._log += self._mark(), step
        if not self._training:
            self._training = True
            self.runtime.unsubscribe(self._idling)
            self._clock = clock_for(self.training.device)
            self._mark = self._clock.mark
            self.restart()

    def start(self) -> None:
        self._cpu_began = process_time()

    def stop(self) -> None:
        self._halt()
        self._cpu_ms = self._cpu_began and (process_time() - self._cpu_began) * 1e3
        self._read()

    def report(self, record: RankRecord) -> None:
        record.groups, record.cpu_ms = self.groups, self._cpu_ms
        timed = self._reader.steps[record.warmup_steps :]
        for step, marks in timed:
            step.spans = spans_of(marks, self._pauses, self._clock)
        record.steps = [step for step, _ in timed]

    def _halt(self) -> None:
        self._running, self._syncing = False, None
        self.unsubscribe()

    def _read(self) -> None:
        log, self._log = self._log, []
        self._reader.read(log)

    def _forked(self) -> None:
        # A worker must not record CUDA events. A rank that is forked before training goes on.
        if self._training or self._stack:
            self._halt()

    def _idling(self, call: Call) -> None:
        """A script may evaluate for hours before it trains."""
        if len(self._log) > _LONGEST_LOG_BEFORE_TRAINING:
            self.restart()
            self._read()
            self._pauses.clear()

    def _began(self, call: Call) -> None:
        self._log += self._mark(), (call.phase, "", "")

    def _fetching(self, call: Call) -> None:
        self._log += self._mark(), ("data", loader_label(call.subject), "")

    def _saving(self, call: Call) -> None:
        target = call.args[1] if call.args[1:] else call.kwargs.get("f")
        to_path = call.label == "torch.save" and isinstance(target, str | os.PathLike)
        self._log += self._mark(), ("checkpoint", SAVE_TO_PATH if to_path else call.label, "")

    def _communicating(self, call: Call) -> None:
        self._log += self._mark(), ("comm", call.label, self._group(call.subject))

    def _optimizing(self, call: Call) -> None:
        if call.label == STEP:
            label = CLOSURE if has_closure(call.args, call.kwargs) else STEP
        else:
            label = ZERO_GRAD if call.label == ZERO_GRAD else ""
        self._log += self._mark(), ("optimizer", label, "")

    def _ended(self, call: Call) -> None:
        self._log += self._mark(), len(self._stack)

    def _forward_ended(self, call: Call) -> None:
        root = outermost(call)
        if (models := self._ddp.get(root)) is None:
            models = self._ddp[root] = [
                (ref(each), self._sync_of(each))
                for each in root.modules()
                if isinstance(each, DistributedDataParallel)
            ]
        for reference, sync in models:
            model = reference()
            if model is not None and model.require_backward_grad_sync:
                self._syncing, self._sync_depth = sync, 0

    def _ddp_forward_ended(self, output: object, args: tuple[Any, ...], kwargs: object) -> None:
        """GradCache runs the model only in the backward pass, where a call has no event."""
        if private.in_backward() and torch.is_grad_enabled() and self._running:
            model = args[0]
            self._syncing = self._sync_of(model) if model.require_backward_grad_sync else None
            self._sync_depth = self.runtime.inner_passes + 1

    def _sync_of(self, model: DistributedDataParallel) -> list[Kind]:
        return [("comm", GRADIENT_SYNC, self._group(model.process_group))]

    def _backward_began(self, call: Call) -> None:
        """Lightning's manual optimization runs backward inside DDP's forward, and has it sync."""
        ddp = private.running_ddp()
        if ddp is not None and getattr(ddp.module, "automatic_optimization", None) is False:
            self._forward_ended(call)

    def _gradients_ready(self) -> None:
        if not self._syncing:
            return
        depth = self.runtime.inner_passes
        self._inner_wait = depth > 0
        if depth > self._sync_depth:
            self._log += self._mark(), [("comm", PERHAPS_SYNC, self._syncing[0][2])]
        else:
            self._log += self._mark(), self._syncing
            self._syncing = None

    def _inner_backward_ended(self) -> None:
        if self._inner_wait:
            self._inner_wait = False
            self._log += self._mark(), len(self._stack)

    def _collecting(self, event: str, details: dict[str, int]) -> None:
        # A collection can start inside any other callback, so its marks are kept apart.
        # Those of the youngest generation are too short and too many to time.
        if details["generation"] and self._running and get_ident() == self.runtime.thread:
            kind: Kind = ("gc", FULL_COLLECTION if details["generation"] == 2 else "", "")
            self._pauses.append((self._mark(), kind if event == "start" else None))

    def _group(self, group: Any) -> str:
        if not distributed():
            return ""
        group = dist.group.WORLD if group is None else group
        name = str(getattr(group, "group_name", ""))
        if name and name not in self.groups:
            self.groups[name] = dist.get_process_group_ranks(group)
        return name
