"""Memory per rank: tensors on the training device, and the process with its workers."""

import contextlib
import gc

import psutil
import torch
from torch.nn.parallel import DistributedDataParallel

from . import machine
from .cuda_memory import CudaMemory
from .heap import Fragmentation
from .model import all_modules
from .observer import Observer, Training
from .parameters import all_parameters, model_parameters
from .records import MemoryRecord, RankRecord, Step
from .runtime import cuda, private
from .runtime.events import Call
from .runtime.patching import Function
from .runtime.tensors import storages, tensors_in


def census(training: Training) -> int:
    """The bytes of all live tensors on the device. The CPU allocator keeps no such count."""
    objects = gc.get_objects()
    kinds = {kind for kind in set(map(type, objects)) if issubclass(kind, torch.Tensor)}
    tensors = [each for each in objects if type(each) in kinds]
    # Gradients and DDP's buckets are owned by C++, and may have no Python object.
    buckets = 0
    gradients = [p.grad for p in all_parameters(training) if p.grad is not None]
    found = storages([*tensors, *gradients], training.device)
    for model in all_modules(training):
        if isinstance(model, DistributedDataParallel):
            buckets += private.bucket_buffers_bytes(model)
            if model.gradient_as_bucket_view:
                views = (p.grad for p in model.parameters() if p.grad is not None)
                for address in storages(views, training.device):
                    found.pop(address, None)
    return sum(found.values()) + buckets


class Memory(Observer):
    def attach(self) -> None:
        self._record = MemoryRecord()
        self._size: machine.OwnSize | None = None
        self._host_peak = 0
        self._heap: Fragmentation | None = None
        self._cuda: CudaMemory | None = None
        self._gradient_bytes: dict[torch.device, int] = {}
        self._before_forward: int | None = None
        self.subscribe(["optimizer"], ended=self._stepped)
        self.subscribe(["forward", "backward"], self._passing)

    def start(self) -> None:
        self.runtime.unsubscribe(self._stepped, self._passing)
        if self._cuda:
            self._cuda.restart()

    def step(self, step: Step) -> None:
        if self._size is None:
            self._size = machine.OwnSize()
            if self.training.device.type == "cuda":
                self._cuda = CudaMemory(self.training.device)
                self.runtime.wrap(cuda.api, "empty_cache", self._emptying)
        resident, shared = self._size.read()
        # Pages of a mapped dataset come and go with the page cache: they are no leak.
        step.host_bytes = resident - shared
        self._heap = self._heap or Fragmentation(step.host_bytes)
        self._heap.note(step.host_bytes)
        if resident > self._host_peak:
            self._host_peak = resident
        if self._cuda:
            step.device_bytes = self._cuda.step()

    def stop(self) -> None:
        record, device = self._record, self.training.device
        record.parameter_bytes = self._bytes(model_parameters(self.training)) or None
        if self._gradient_bytes:
            record.gradient_bytes = self._gradient_bytes.get(device, 0)
        # ZeRO keeps its state in the optimizer that it wraps.
        optimizers = [getattr(each, "optim", each) for each in self.training.optimizers.values()]
        states = [list(getattr(each, "state", {}).values()) for each in optimizers]
        record.optimizer_bytes = self._bytes(list(tensors_in(states))) if optimizers else None
        own_peak = max(self._host_peak, machine.peak_resident_bytes())
        record.host_peak_bytes = own_peak + self._workers_bytes()
        record.fragmented_share = self._heap.share if self._heap else None
        if self._cuda:
            self._cuda.report(record)
        elif device.type == "cpu":
            record.capacity_bytes = machine.memory_bytes()

    def report(self, record: RankRecord) -> None:
        record.memory = self._record

    def _emptying(self, original: Function) -> None:
        assert self._cuda is not None
        self._cuda.script_emptied = True
        original()

    def _passing(self, call: Call) -> None:
        """On CUDA, the activations are what is added from a forward pass to its backward pass."""
        if not self._cuda:
            return
        level, before = cuda.allocator_stats(self.training.device).allocated, self._before_forward
        if call.phase == "forward":
            self._before_forward = level if before is None else before
        elif before is not None:
            self._record.activation_bytes = max(self._record.activation_bytes or 0, level - before)
            self._before_forward = None

    def _stepped(self, call: Call) -> None:
        # Here, because the script may drop its gradients right after the update.
        if call.label == "step":
            gradients = [p.grad for p in all_parameters(self.training) if p.grad is not None]
            # The training device is not known at the first update, and may not be theirs.
            for device in {gradient.device for gradient in gradients}:
                self._gradient_bytes[device] = sum(storages(gradients, device).values())

    def _bytes(self, tensors: list[torch.Tensor]) -> int:
        return sum(storages(tensors, self.training.device).values())

    def _workers_bytes(self) -> int:
        total = 0
        for pid in self.training.workers:
            with contextlib.suppress(psutil.Error):
                # A forked worker shares most of its pages with us, so count only its own.
                total += psutil.Process(pid).memory_full_info().uss
        return total
