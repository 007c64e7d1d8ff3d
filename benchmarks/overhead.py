"""What the timer tier adds to a step, beside plain training and torch.profiler.

    python benchmarks/overhead.py

The cost is per call, not per millisecond, so the step is tiny, to keep its noise small: a loader,
DDP on one gloo rank, a model of 17 modules, clipping and AdamW. Short blocks of each kind
alternate in one process. Prints a Markdown table.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import print_header, print_row

from autotune.probes.runtime.events import Runtime
from autotune.probes.schedule import Window
from autotune.probes.session import Session

WARMUP = 12


@contextlib.contextmanager
def timers():
    """As under `autotune profile`, with a window that outlasts the block."""
    runtime = Runtime()
    with tempfile.TemporaryDirectory() as folder:
        runtime.on_update(Session(runtime, Window(warmup=3, steps=10**6), Path(folder)).update)
        yield
        runtime.close()


KINDS = {
    "Plain training": contextlib.nullcontext,
    "autotune's timers": timers,
    "torch.profiler": torch.profiler.profile,
    "torch.profiler with shapes and memory": lambda: torch.profiler.profile(
        record_shapes=True, profile_memory=True
    ),
}


def block_ms(steps):
    layers = [layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.GELU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer = torch.optim.AdamW(model.parameters())
    loader = DataLoader(TensorDataset(torch.randn(8 * (WARMUP + steps), 16)), 8)
    ends = []
    for (inputs,) in loader:
        model(inputs).square().mean().backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        ends.append(time.perf_counter())
    return statistics.median(b - a for a, b in itertools.pairwise(ends[WARMUP:])) * 1e3


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--blocks", type=int, default=100)
    parser.add_argument("--steps", type=int, default=20)
    options = parser.parse_args()
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    times = {name: [] for name in KINDS}
    for _, (name, kind) in itertools.product(range(options.blocks), KINDS.items()):
        with kind():
            times[name].append(block_ms(options.steps))
    print_header("Measured by", "Step (ms)", "Added (ms)")
    plain = next(iter(times.values()))
    for name, own in times.items():
        added = statistics.median(ms - base for ms, base in zip(own, plain, strict=True))
        print_row(name, f"{statistics.median(own):.3f}", f"{added:.3f}" if own is not plain else "")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
