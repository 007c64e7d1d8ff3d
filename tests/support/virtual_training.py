"""A training loop whose costs go to a `VirtualGpu`, and the real probes and knobs around it."""

import contextlib
import itertools
import weakref
from collections import Counter
from dataclasses import dataclass
from unittest import mock

import torch
import torch.distributed as dist
from torch import nn
from torch._dynamo.utils import counters
from torch.utils.data import DataLoader, Dataset

from autotune.knobs.common import fallback
from autotune.probes.runtime.sources import new_runtime
from autotune.probes.schedule import Window
from autotune.probes.session import Session
from autotune.switching.handover import Handover
from autotune.switching.switcher import Switcher

from .virtual_gpu import GIB

BLOCKS, BATCH, WIDTH = 4, 8, 4
WINDOW = Window(warmup=3, steps=8, traced_steps=0)


@dataclass
class Costs:
    """Of a step: on the device, but for `load_ms`. Autocast halves the passes."""

    load_ms: float = 0.0
    forward_ms: float = 40.0
    backward_ms: float = 80.0
    optimizer_ms: float = 30.0
    fused_ms: float = 5.0
    resident_bytes: int = 8 * GIB
    activation_bytes: int = 16 * GIB
    # What a fused optimizer keeps beside that.
    fused_bytes: int = 0


class _Kernel(torch.autograd.Function):
    """Its activation lives as long as autograd keeps what it has saved."""

    @staticmethod
    def forward(context, inputs, gpu, costs):
        share = 1 / BLOCKS / (1 + torch.is_autocast_enabled("cuda"))
        size, saved = int(costs.activation_bytes * share), torch.empty(1)
        gpu.queue.launch(costs.forward_ms * share)
        gpu.allocator.allocate(size)
        weakref.finalize(saved.untyped_storage(), gpu.allocator.free, size)
        context.save_for_backward(saved)
        context.launch = lambda: gpu.queue.launch(costs.backward_ms * share)
        return inputs.clone()

    @staticmethod
    def backward(context, gradient):
        assert context.saved_tensors  # Which recomputes a checkpointed block.
        context.launch()
        return gradient, None, None


class Block(nn.Module):
    def __init__(self, kernel):
        super().__init__()
        self.first, self.second = nn.Linear(WIDTH, WIDTH), nn.Linear(WIDTH, WIDTH)
        self.kernel = kernel

    def forward(self, inputs):
        return self.kernel(self.second(self.first(inputs)))


class Rows(Dataset):
    def __init__(self, load):
        self._load = load

    def __len__(self):
        return 1 << 16

    def __getitem__(self, index):
        self._load()
        return torch.full([WIDTH], index / len(self))


class Script:
    """`after_step` is called with the number of each step, from 1."""

    def __init__(self, gpu, costs=None, after_step=lambda step: None, wrap=lambda model: model):
        self.gpu, self.costs, self._after_step = gpu, costs or Costs(), after_step
        costs, self._steps, self._held = self.costs, itertools.count(1), 0
        blocks = (Block(lambda x: _Kernel.apply(x, gpu, costs)) for _ in range(BLOCKS))
        self.model = wrap(nn.Sequential(*blocks))
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.optimizer.register_step_pre_hook(self._update)
        rows = Rows(lambda: gpu.queue.work_on_host(costs.load_ms / BATCH))
        self.batches = iter(DataLoader(rows, BATCH))
        gpu.allocator.allocate(costs.resident_bytes)

    def step(self):
        self.model(next(self.batches)).square().mean().backward()
        self.optimizer.step()
        self.optimizer.zero_grad()
        self._after_step(next(self._steps))

    def _update(self, optimizer, args, kwargs):
        costs, fused = self.costs, bool(optimizer.param_groups[0]["fused"])
        self.gpu.queue.launch(costs.fused_ms if fused else costs.optimizer_ms)
        self.gpu.allocator.free(self._held)
        self._held = costs.fused_bytes * fused
        self.gpu.allocator.allocate(self._held)


class LiveJob:
    """One rank in this process, which goes from block to block as it does in a search."""

    def __init__(self, gpu, folder, runtime, **script):
        self.gpu, self._folder, self._runtime = gpu, folder, runtime
        self.switcher = Switcher(runtime, {}, {}, Handover(runtime))
        self._script, self._options = None, script

    def block(self, config=None, window=WINDOW):
        """Return the rank's record."""
        declined = self.switcher.switch(config or {}) if self._script else {}
        with contextlib.closing(self._runtime.scope()) as scope:
            session = Session(scope, window, self._folder)
            scope.on_update(session.update)
            self._script = self._script or Script(self.gpu, **self._options)
            while session.record is None:
                self._script.step()
        assert not declined, declined
        assert not [note for note in session.record.notes if "failed" in note], session.record.notes
        return session.record


@contextlib.contextmanager
def live_job(gpu, folder, **script):
    # A job sets how keys decline for its whole process.
    own_rules = mock.patch.object(fallback, "_run", fallback._Run())
    # And a process in which another test has compiled would pass for a compiled script.
    eager = mock.patch.dict(counters, stats=Counter())
    with gpu.installed(), own_rules, eager, contextlib.closing(new_runtime()) as runtime:
        yield LiveJob(gpu, folder, runtime, **script)


def as_one_job(records):
    """Of ranks that have run one after the other."""
    for rank, record in enumerate(records):
        record.rank, record.world_size = rank, len(records)
    return records


# A DDP model that outlives its group can deadlock with gloo's threads as it is freed.
_last_group = []


def join_one_rank(init):
    init("gloo", store=dist.HashStore(), rank=0, world_size=1)
    _last_group[:] = [dist.group.WORLD]


@contextlib.contextmanager
def one_rank():
    join_one_rank(dist.init_process_group)
    try:
        yield
    finally:
        dist.destroy_process_group()
