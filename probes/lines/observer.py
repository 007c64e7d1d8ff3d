"""Samples the training thread in every part of the step, and times what samples cannot see."""

import gc
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from threading import get_ident
from time import perf_counter
from types import FrameType

import torch

from ..data import loader_label
from ..modules import ModuleStack
from ..observer import Observer
from ..records import GRADIENT_SYNC, MOST_STEPS, LineRecord, Phase, RankRecord, SampledRecord, Step
from ..runtime import private
from ..runtime.events import Call
from ..runtime.patching import Patcher
from ..runtime.tensors import largest_bytes
from .entry import EntryFinder
from .loading import WorkerSamples, loading_key
from .places import Line, charged_line, current_line, nearest_to_script, origin_of, place_of
from .sampler import LineSampler
from .variables import Growth, variables

# The phase, the line, its module, the stage of loading, and whether torch's own code is running.
_Key = tuple[Phase, Line, str | None, str | None, bool]
# The phase, the line and the label of a call that is timed directly.
_Site = tuple[Phase, Line, str]


@dataclass
class _SampledStep:
    seconds: dict[_Key, float] = field(default_factory=dict)
    busy_seconds: dict[_Key, float] = field(default_factory=dict)
    # The site, the seconds and the bytes of each call that is timed directly.
    calls: list[tuple[_Site, float, int]] = field(default_factory=list)
    # "inference" if it ran a model without gradients, and the label of each loader that it read.
    uses: set[str] = field(default_factory=set)
    workers: set[int] = field(default_factory=set)
    # The first line that took a batch.
    loop: Line | None = None


class Lines(Observer):
    def attach(self) -> None:
        self._record = SampledRecord()
        self._sampler: LineSampler[_Key] | None = None
        # Also undone after a failure of ours, since a watched run goes on for days.
        self._sampling, self._following = Patcher(), Patcher()
        for each in (self._sampling, self._following):
            self.runtime.patcher.on_undo(each.undo)
        self._computing_loss = False
        self._steps: list[_SampledStep] = []
        self._ordinary: list[_SampledStep] = []
        self._began_s: dict[str, float] = {}
        self._files: set[str] = set()
        assert self.training.samples_folder is not None
        self._workers = WorkerSamples(self.training.samples_folder, self.runtime.patcher)
        self._find_entries()

    def start(self) -> None:
        self.unsubscribe()

    def sample(self) -> None:
        models = list(self.training.modules.values())
        called = {id(value): name for name, value in reversed(list(variables()))}
        named: dict[str, torch.nn.Module] = {}
        for model in models:
            name = called.get(id(model), type(model).__name__)
            named[f"{name} {len(named)}" if name in named else name] = model
        self._modules = self.training.module_stack = ModuleStack(named)
        if not self._modules.compiled:
            self._modules.follow(self._following)
        self._growth = Growth(models)
        self._current = _SampledStep()
        self.subscribe(["data", "forward", "backward", "optimizer"], ended=self._ended)
        self.subscribe(["data"], ended=self._fetched)
        self.subscribe(["inference"], lambda call: self._current.uses.add(call.phase))
        self.subscribe(["comm"], self._communicating, self._communicated)
        self.subscribe(["backward"], self._backward)
        self._find_entries()
        self._sampler = LineSampler(self._classify)
        collecting = self.guard(self._collect)
        gc.callbacks.append(collecting)
        self._sampling.on_undo(lambda: gc.callbacks.remove(collecting))
        self._workers.start()
        self._sampler.start()
        self._sampling.on_undo(self._sampler.stop)
        self._sampling_began = perf_counter()

    def step(self, step: Step) -> None:
        if self._sampler and self._sampler.is_alive():
            self._current.seconds, self._current.busy_seconds = self._sampler.take()
            self._steps.append(self._current)
            self._current = _SampledStep()

    def stop_sampling(self, steps: int) -> None:
        seconds = perf_counter() - self._sampling_began
        self._sampling.undo()
        self.unsubscribe()
        if not steps:
            return
        record, self._ordinary = self._record, _without_evaluations(self._steps)
        record.steps, record.step_ms = steps, seconds * 1e3 / steps
        record.lines = [*_sampled_lines(self._ordinary), *_timed_lines(self._ordinary)]
        record.growing = self._growth.records(steps, self._files)

    def close(self) -> None:
        if self._sampler:
            self._following.undo()
            self._record.modules = self._modules.records
            loop = next((each.loop for each in self._ordinary if each.loop), None)
            workers = self.training.workers.union(*(each.workers for each in self._steps))
            others = workers.difference(*(each.workers for each in self._ordinary))
            self._record.worker_lines = self._workers.collect(loop, others)

    def report(self, record: RankRecord) -> None:
        record.sampled = self._record

    def _find_entries(self) -> None:
        self.subscribe(["data", "forward", "backward"], EntryFinder().began)

    def _classify(self, frame: FrameType) -> _Key | None:
        """On the sampler's thread."""
        call = next(iter(self.runtime.stack[-1:]), None)
        phase: Phase = call.phase if call else "other"
        # As in the budget, the loss counts as forward, also inside an optimizer's closure.
        if phase == "inference" or (self._computing_loss and phase in ("other", "optimizer")):
            phase = "forward"
        line, stage = None, None
        if call and phase == "data":
            line, stage = loading_key(frame) or (None, call.label)
        if phase == "comm" or not (line := nearest_to_script(line, charged_line(frame))):
            return None
        origin = origin_of(frame)
        if origin == "script":
            self._files.add(line[0])
        module = self._modules.innermost() if phase == "forward" else None
        return phase, line, module, stage, origin == "torch"

    def _fetched(self, call: Call) -> None:
        step = self._current
        step.loop = step.loop or current_line()
        step.uses.add(loader_label(call.subject))
        if call.label == "next":
            step.workers.update(private.workers_of(call.args[0]))

    def _ended(self, call: Call) -> None:
        if call.label != "zero_grad":
            self._computing_loss = call.phase == "forward"

    def _backward(self, call: Call) -> None:
        if line := current_line():
            self._current.calls.append((("comm", line, GRADIENT_SYNC), 0.0, 0))

    def _communicating(self, call: Call) -> None:
        self._began_s["comm"] = perf_counter()

    def _communicated(self, call: Call) -> None:
        self._add("comm", call.label, largest_bytes((call.args, call.kwargs)))

    def _collect(self, event: str, details: dict[str, int]) -> None:
        assert self._sampler is not None
        if details["generation"] and get_ident() == self.runtime.thread:
            if event == "start":
                self._began_s["gc"] = perf_counter()
            elif "gc" in self._began_s:
                self._sampler.excluded_s += self._add("gc", "", 0)

    def _add(self, phase: Phase, label: str, size: int) -> float:
        seconds = perf_counter() - self._began_s[phase]
        if line := current_line():
            self._current.calls.append(((phase, line, label), seconds, size))
        return seconds


def _without_evaluations(steps: list[_SampledStep]) -> list[_SampledStep]:
    """As in the budget, which the lines divide. A teacher model is part of every step."""
    counts = Counter(use for step in steps for use in step.uses)
    rare = {use for use, count in counts.items() if count <= MOST_STEPS * len(steps)}
    return [step for step in steps if not ("inference" in step.uses and step.uses & rare)] or steps


def _sampled_lines(steps: list[_SampledStep]) -> Iterable[LineRecord]:
    lines: dict[_Key, LineRecord] = {}
    for step in steps:
        for key, seconds in step.seconds.items():
            phase, line, module, stage, in_torch = key
            if key not in lines:
                lines[key] = LineRecord(place_of(line, module), phase, 0.0, stage)
            lines[key].ms += seconds * 1e3 / len(steps)
            if not in_torch:
                lines[key].python_ms += step.busy_seconds.get(key, 0.0) * 1e3 / len(steps)
    return lines.values()


def _timed_lines(steps: list[_SampledStep]) -> Iterator[LineRecord]:
    by_site: defaultdict[_Site, list[tuple[float, int]]] = defaultdict(list)
    for site, seconds, size in (call for step in steps for call in step.calls):
        by_site[site].append((seconds, size))
    for (phase, line, label), calls in by_site.items():
        seconds, sent = (sum(column) / len(steps) for column in zip(*calls, strict=True))
        count = len(calls) / len(steps)
        yield LineRecord(place_of(line), phase, seconds * 1e3, label=label, calls=count, bytes=sent)
