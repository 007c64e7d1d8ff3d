"""The timer tier: cuts every step into spans of one phase each."""

import gc
import os
from itertools import pairwise
from threading import get_ident
from time import process_time
from typing import Any
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from .data import loader_label
from .model import outermost
from .observer import Observer
from .records import FULL_COLLECTION, GRADIENT_SYNC, Phase, RankRecord, Span, Step
from .runtime.clock import Clock, HostClock, Mark, clock_for
from .runtime.events import Call, has_closure
from .runtime.ranks import distributed

TIMED: tuple[Phase, ...] = (
    *("data", "forward", "inference", "backward", "optimizer", "comm", "checkpoint"),
)  # fmt: skip
_MAX_MARKS_BEFORE_TRAINING = 100_000

# What a span is: its phase, label and process group.
Kind = tuple[Phase, str, str]
_OTHER: Kind = ("other", "", "")
# Labels of optimizer spans that may lie between a forward pass and its backward pass.
_CLOSURE, _ZERO_GRAD = "closure", "zero_grad"


class Timers(Observer):
    def attach(self) -> None:
        self._clock: Clock = HostClock()
        self._kinds: list[Kind] = [_OTHER]
        # Each mark starts a span of its kind. Marks are turned into spans only at the end.
        self._marks: list[tuple[Mark, Kind]] = []
        self._pauses: list[tuple[Mark, Kind | None]] = []
        self._steps: list[tuple[Step, list[tuple[Mark, Kind]], list[tuple[Mark, Kind | None]]]] = []
        self._groups: dict[str, list[int]] = {}
        self._syncing: Any = None
        # Each group is kept, so that no other gets its id.
        self._sync_kinds: dict[int, tuple[Any, Kind]] = {}
        self._ddp: WeakKeyDictionary[object, list[DistributedDataParallel]] = WeakKeyDictionary()
        # Backward passes since the gradients were last used or cleared, and the most in this step.
        self._accumulated = self._micro_batches = 0
        self._reevaluating = False
        self._running = True
        self._cpu_began: float | None = None
        self.subscribe(TIMED, self._began, self._ended)
        self.subscribe(["forward"], ended=self._forward_ended)
        self.runtime.on_gradients_ready(self.guard(self._gradients_ready))
        collecting = self.guard(self._collecting)
        gc.callbacks.append(collecting)
        self.runtime.patcher.on_undo(lambda: gc.callbacks.remove(collecting))
        os.register_at_fork(after_in_child=self._forked)

    def restart(self) -> None:
        """Start the current step now: what came since the last one is not part of it."""
        self._marks = [(self._clock.mark(), self._kinds[-1])]
        self._pauses = []

    def step(self, step: Step) -> None:
        if not self._running:
            return
        step.micro_batches, self._micro_batches = self._micro_batches, 0
        self._mark(self._kinds[-1])
        self._steps.append((step, self._marks, self._pauses))
        self._marks, self._pauses = [self._marks[-1]], []
        if len(self._steps) == 1:
            self._clock = clock_for(self.training.device)
            self.restart()

    def start(self) -> None:
        self._cpu_began = process_time()

    def stop(self) -> None:
        self._running = False
        self._cpu_ms = self._cpu_began and (process_time() - self._cpu_began) * 1e3

    def report(self, record: RankRecord) -> None:
        record.groups, record.cpu_ms = self._groups, self._cpu_ms
        timed = self._steps[record.warmup_steps :]
        for step, marks, pauses in timed:
            step.spans = self._spans(_with_pauses(marks, pauses))
        record.steps = [step for step, _, _ in timed]

    def _forked(self) -> None:
        # A worker must not record CUDA events. A rank that is forked before training goes on.
        if self._steps or self.runtime.stack:
            self._running = False

    def _mark(self, kind: Kind) -> None:
        if self._running:
            self._marks.append((self._clock.mark(), kind))

    def _began(self, call: Call) -> None:
        phase, outer = call.phase, self._kinds[-1]
        kind: Kind = (phase, "", "")
        if phase == "comm":
            # A distributed checkpoint's collectives are part of saving.
            saving = outer[0] == "checkpoint"
            kind = outer if saving else (phase, call.label, self._group(call.subject))
        elif phase == "data":
            kind = (phase, loader_label(call.subject), "")
        elif phase == "backward" and not self._reevaluating:
            self._accumulated += 1
            self._micro_batches = max(self._micro_batches, self._accumulated)
            self._reevaluating = outer[1] == _CLOSURE
        elif call.label == _ZERO_GRAD:
            kind = (phase, _ZERO_GRAD, "")
        elif call.label == "step" and has_closure(call.args, call.kwargs):
            kind = (phase, _CLOSURE, "")
        if not self._steps and len(self._marks) > _MAX_MARKS_BEFORE_TRAINING:
            self.restart()
        self._kinds.append(kind)
        if self._running:
            self._marks.append((self._clock.mark(), kind))

    def _ended(self, call: Call) -> None:
        del self._kinds[len(self.runtime.stack) + 1 :]
        if self._running:
            self._marks.append((self._clock.mark(), self._kinds[-1]))
        if call.phase == "backward":
            self._syncing = None
        elif call.label in ("step", _ZERO_GRAD):
            self._accumulated, self._reevaluating = 0, False

    def _forward_ended(self, call: Call) -> None:
        root = outermost(call)
        if (models := self._ddp.get(root)) is None:
            models = [each for each in root.modules() if isinstance(each, DistributedDataParallel)]
            self._ddp[root] = models
        for model in models:
            if model.require_backward_grad_sync:
                self._syncing = model.process_group

    def _gradients_ready(self) -> None:
        if (group := self._syncing) is not None:
            if id(group) not in self._sync_kinds:
                self._sync_kinds[id(group)] = group, ("comm", GRADIENT_SYNC, self._group(group))
            self._mark(self._sync_kinds[id(group)][1])

    def _collecting(self, event: str, details: dict[str, int]) -> None:
        # A collection can start inside any other callback, so its marks are kept apart.
        # Those of the youngest generation are too short and too many to time.
        if details["generation"] and self._running and get_ident() == self.runtime.thread:
            kind: Kind = ("gc", FULL_COLLECTION if details["generation"] == 2 else "", "")
            self._pauses.append((self._clock.mark(), kind if event == "start" else None))

    def _group(self, group: Any) -> str:
        if not distributed():
            return ""
        group = dist.group.WORLD if group is None else group
        name = str(getattr(group, "group_name", ""))
        if name and name not in self._groups:
            self._groups[name] = dist.get_process_group_ranks(group)
        return name

    def _spans(self, marks: list[tuple[Mark, Kind]]) -> list[Span]:
        spans = [
            Span(phase, (end[0] - start[0]) * 1e3, self._clock.device_ms(start, end), label, group)
            for (start, (phase, label, group)), (end, _) in pairwise(marks)
        ]
        _count_loss_as_forward(spans)
        for span in spans:
            if span.label in (_CLOSURE, _ZERO_GRAD):
                span.label = ""
        return _merged(spans)


def _with_pauses(
    marks: list[tuple[Mark, Kind]], pauses: list[tuple[Mark, Kind | None]]
) -> list[tuple[Mark, Kind]]:
    first, last = marks[0][0][0], marks[-1][0][0]
    inside = [pause for pause in pauses if first < pause[0][0] < last]
    merged, current = [], marks[0][1]
    for mark, kind in sorted([*marks, *inside], key=lambda entry: entry[0][0]):
        if kind and kind[0] != "gc":
            current = kind
        merged.append((mark, kind or current))
    return merged


def _count_loss_as_forward(spans: list[Span]) -> None:
    """The loss is usually computed outside any module, between the model and `backward`."""
    gap: list[Span] | None = None
    for span in spans:
        if span.phase in ("forward", "backward"):
            for between in gap or ():
                between.phase = "forward"
            gap = [] if span.phase == "forward" else None
        elif (span.phase == "other" or span.label == _CLOSURE) and gap is not None:
            gap.append(span)
        elif span.phase not in ("gc", "comm", "inference") and span.label != _ZERO_GRAD:
            gap = None


def _merged(spans: list[Span]) -> list[Span]:
    merged: list[Span] = []
    for span in spans:
        last = merged[-1] if merged else None
        if last and span.phase != "comm" and (last.phase, last.label) == (span.phase, span.label):
            timed_on_device = last.device_ms is not None or span.device_ms is not None
            last.device_ms = last.ms + span.ms if timed_on_device else None
            last.host_ms += span.host_ms
        else:
            merged.append(span)
    return merged
