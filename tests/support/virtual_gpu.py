"""Stands in for CUDA beneath `probes/runtime/cuda.py`. No kernel runs, and it is no GPU.

Time is virtual, so a budget is exact on any machine. A launch only joins a queue, and the host runs
ahead until it waits or the queue is full. Tensors stay on the CPU, but tell our code otherwise.
"""

import contextlib
import functools
import importlib
import sys
import threading
from collections import deque
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # It remembers Tensor's attributes as they are when it is imported.

from autotune.probes import bandwidth, machine
from autotune.probes.fingerprint import sketch
from autotune.probes.runtime import clock, cuda, private
from autotune.remedies import recompute

GIB = 1 << 30
CONTEXT_BYTES = GIB // 2
LAUNCH_MS = 0.01
_QUEUE_LENGTH = 1024
_TICK_S = 1e-9
_TIMED_MODULES = ("runtime.clock", "session", "data")


class Queue:
    """The host's clock, and the kernels that the device has yet to finish."""

    def __init__(self):
        self._host_s, self._ends = 1.0, deque([0.0], maxlen=_QUEUE_LENGTH)
        self.waits = 0

    def now(self):
        self._host_s += _TICK_S
        return self._host_s

    def drained_at(self):
        return max(self._ends[-1], self._host_s)

    @property
    def ahead_ms(self):
        return (self.drained_at() - self._host_s) * 1e3

    def work_on_host(self, ms):
        self._host_s += ms / 1e3

    def launch(self, ms):
        if len(self._ends) == _QUEUE_LENGTH:
            self.wait_until(self._ends[0])
        self.work_on_host(LAUNCH_MS)
        self._ends.append(self.drained_at() + ms / 1e3)

    def wait_until(self, seconds):
        if seconds == float("inf"):
            raise TimeoutError("this would wait for ever")
        self.waits += seconds > self._host_s
        self._host_s = max(self._host_s, seconds)

    def drain(self):
        self.wait_until(self.drained_at())


class Allocator:
    """Caches what is freed, and gives it back to the driver only when told to or when full."""

    def __init__(self, capacity):
        self.capacity, self.other_processes = capacity, 0
        self.allocated = self.reserved = self.graph_pool = self.returned = self.retries = 0
        self.reset_peaks()

    @property
    def free_bytes(self):
        return self.capacity - CONTEXT_BYTES - self.other_processes - self.reserved

    def allocate(self, size):
        missing = max(self.allocated + self.graph_pool + size - self.reserved, 0)
        if missing > self.free_bytes:
            self.retries += 1
            self.empty_cache()
            raise torch.OutOfMemoryError("CUDA out of memory")
        self.allocated += size
        self.reserve(missing)

    def reserve(self, size):
        """By itself, this is a cache of blocks whose sizes are not asked for again."""
        self.reserved += size
        self.peak_allocated = max(self.peak_allocated, self.allocated)
        self.peak_reserved = max(self.peak_reserved, self.reserved)

    def free(self, size):
        self.allocated -= size

    def borrow(self, size):
        self.allocate(size)
        self.free(size)

    def empty_cache(self):
        kept = self.allocated + self.graph_pool
        self.returned, self.reserved = self.returned + self.reserved - kept, kept

    def reset_peaks(self):
        self.peak_allocated, self.peak_reserved = self.allocated, self.reserved

    def benchmark_convolution(self):
        """As torch does for a new shape under `cudnn.benchmark`."""
        self.borrow(self.free_bytes)
        self.empty_cache()

    def capture_graph(self, size):
        self.graph_pool += size
        self.reserve(size)


class VirtualGpu:
    """By default the second of two, so that a call which names no device goes to the wrong one."""

    def __init__(self, index=1, uuid="GPU-a", capacity=80 * GIB, major=9):
        self.device = torch.device("cuda", index)
        self.queue, self.allocator = Queue(), Allocator(capacity)
        self.properties = SimpleNamespace(
            name="Virtual GPU", uuid=uuid, major=major, total_memory=capacity
        )
        self.contexts, self.capturing = {index}, False
        self.memory_fraction, self.allocator_backend = 1.0, "native"
        self.generator = torch.Generator()
        self.api = Api(self)

    @contextlib.contextmanager
    def installed(self, holds_tensors=True):
        patches = [
            (cuda, "api", self.api),
            (cuda, "has_context", self.contexts.__contains__),
            (clock.HostClock, "mark", staticmethod(self.queue.now)),
            *((module, "torch", _TorchOnHost()) for module in (bandwidth, recompute, sketch)),
            # Fake tensors stand for real ones here.
            (private, "FakeTensor", ()),
            # The scheduler's figures are in real time.
            (machine, "scheduled_ms", lambda *arguments: None),
            # For torch's own `fork_rng` and `autocast`.
            (torch.cuda, "get_rng_state", self.api.get_rng_state),
            (torch.cuda, "set_rng_state", self.api.set_rng_state),
            (torch.cuda, "is_bf16_supported", lambda *arguments: True),
            (torch.cuda.amp.common, "amp_definitely_not_available", lambda: False),
        ]
        for name in _TIMED_MODULES:
            module = importlib.import_module(f"autotune.probes.{name}")
            patches.append((module, "perf_counter", self.queue.now))
        if holds_tensors:
            patches.append((torch.Tensor, "device", _told_to_us("device", self.device)))
            patches.append((torch.Tensor, "is_cuda", _told_to_us("is_cuda", True)))
            patches.append((torch.Tensor, "to", _stay_on_host))
        with contextlib.ExitStack() as stack:
            for patch in patches:
                stack.enter_context(mock.patch.object(*patch))
            yield self


class Api:
    """What the seam uses of `torch.cuda`. A new thread begins on device 0, as it does there."""

    def __init__(self, gpu):
        self._gpu, self._thread = gpu, threading.local()
        self._thread.bound = True
        self.Event = functools.partial(Event, gpu)

    def bind_thread(self):
        """A call without a device guard opens a context if its thread has none."""
        if not getattr(self._thread, "bound", False):
            self._gpu.contexts.add(0)

    def _is_ours(self, device):
        index = self.current_device() if device is None else device.index
        self._gpu.contexts.add(index)
        return index == self._gpu.device.index

    def _allocator(self, device):
        return self._gpu.allocator if self._is_ours(device) else Allocator(0)

    def is_available(self):
        return True

    def is_initialized(self):
        return True

    def device_count(self):
        return self._gpu.device.index + 1

    def current_device(self):
        return getattr(self._thread, "index", 0)

    def set_device(self, device):
        self._thread.index, self._thread.bound = device.index, True
        self._gpu.contexts.add(device.index)

    def synchronize(self, device=None):
        assert not self._gpu.capturing, "operation not permitted when stream is capturing"
        if self._is_ours(device):
            self._gpu.queue.drain()

    def get_device_properties(self, device=None):
        return self._gpu.properties if self._is_ours(device) else None

    def is_current_stream_capturing(self):
        return self._gpu.capturing

    def current_stream(self, device=None):
        return self._gpu.queue if self._is_ours(device) else Queue()

    def default_stream(self, device=None):
        return self.current_stream(device)

    def Stream(self, device=None):
        self._is_ours(device)
        return Queue()

    def stream(self, stream):
        return contextlib.nullcontext()

    def memory_stats_as_nested_dict(self, device=None):
        own = self._allocator(device)
        reserved = {"current": own.reserved, "peak": own.peak_reserved, "freed": own.returned}
        return {
            "allocated_bytes": {"all": {"current": own.allocated, "peak": own.peak_allocated}},
            "reserved_bytes": {"all": reserved},
            "num_alloc_retries": own.retries,
        }

    def get_allocator_backend(self):
        return self._gpu.allocator_backend

    def memory_snapshot(self):
        assert self._gpu.allocator_backend == "native", "this back end has no snapshot"
        own, index = self._gpu.allocator, self._gpu.device.index
        names = ("device", "segment_pool_id", "total_size", "allocated_size")
        segments = [
            (index, (0, 0), own.reserved - own.graph_pool, own.allocated),
            (index, (0, 1), own.graph_pool, 0),
        ]
        return [dict(zip(names, each, strict=True)) for each in segments]

    def reset_peak_memory_stats(self, device=None):
        self._allocator(device).reset_peaks()

    def empty_cache(self):
        self._gpu.allocator.empty_cache()

    def mem_get_info(self, device=None):
        own = self._allocator(device)
        return own.free_bytes, own.capacity

    def get_per_process_memory_fraction(self, device=None):
        return self._gpu.memory_fraction

    def get_rng_state(self, device="cuda"):
        return self._gpu.generator.get_state()

    def set_rng_state(self, new_state, device="cuda"):
        self._gpu.generator.set_state(new_state)


class Event:
    def __init__(self, gpu, enable_timing=False):
        self._gpu, self._timed, self._reached_s = gpu, enable_timing, None

    def record(self, stream):
        assert not self._gpu.capturing, "an event that a graph has captured cannot be read"
        self._reached_s = stream.drained_at()

    def query(self):
        self._gpu.api.bind_thread()
        return self._reached_s <= self._gpu.queue.now()

    def synchronize(self):
        self._gpu.api.bind_thread()
        self._gpu.queue.wait_until(self._reached_s)

    def elapsed_time(self, end_event):
        for each in (self, end_event):
            assert each._timed, "both events must be created with `enable_timing=True`"
            assert each._reached_s <= self._gpu.queue.now(), "both events must be completed"
        return (end_event._reached_s - self._reached_s) * 1e3


def _told_to_us(name, answer):
    truth = getattr(torch._C.TensorBase, name)

    def get(tensor):
        ours = sys._getframe(1).f_globals.get("__name__", "").startswith("autotune.")
        return answer if ours else truth.__get__(tensor)

    return property(get)


def _stay_on_host(tensor, *args, **kwargs):
    args = (torch.device("cpu") if isinstance(each, torch.device) else each for each in args)
    return torch._C.TensorBase.to(tensor, *args, **kwargs)


class _TorchOnHost:
    """For a module that makes tensors on the device."""

    def __getattr__(self, name):
        found = getattr(torch, name)
        if name in ("tensor", "zeros", "empty", "arange"):
            return lambda *args, device=None, **kwargs: found(*args, **kwargs)
        return found
