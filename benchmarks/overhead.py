"""What the timer tier adds to a step, beside plain training and torch.profiler.

    python benchmarks/overhead.py

The cost is per call, not per millisecond, so the step is tiny, to keep its noise small: a loader,
DDP on one gloo rank, a model of 17 modules, clipping and AdamW. The machine drifts by more than
the timers cost, so each short block is paired with a plain one, before or after it in turn.
Prints a Markdown table.
"""

import argparse
import contextlib
import itertools
import statistics
import tempfile
import time
from pathlib import Path

import scipy.stats
import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, TensorDataset
from workloads import print_header, print_row

from autotune.probes.runtime.sources import new_runtime
from autotune.probes.schedule import Window
from autotune.probes.session import Session

WARMUP, STEPS = 6, 6


@contextlib.contextmanager
def timers():
    """As under `autotune profile`, with a window that outlasts the block."""
    runtime = new_runtime()
    with tempfile.TemporaryDirectory() as folder:
        runtime.on_update(Session(runtime, Window(warmup=3, steps=10**6), Path(folder)).update)
        yield
        runtime.close()


KINDS = {
    "autotune's timers": timers,
    "torch.profiler": torch.profiler.profile,
    "torch.profiler with shapes and memory": lambda: torch.profiler.profile(
        record_shapes=True, profile_memory=True
    ),
}


def block_ms(kind, model, optimizer):
    with kind():
        loader = DataLoader(TensorDataset(torch.randn(8 * (WARMUP + STEPS), 16)), 8)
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
    parser.add_argument("--pairs", type=int, default=600, help="a tenth of that for the profiler")
    pairs = parser.parse_args().pairs
    torch.set_num_threads(1)
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    layers = [layer for _ in range(8) for layer in (nn.Linear(16, 16), nn.GELU())]
    model = nn.parallel.DistributedDataParallel(nn.Sequential(*layers))
    optimizer, plain = torch.optim.AdamW(model.parameters()), contextlib.nullcontext
    print_header("Measured by", "Plain step (ms)", "Added (ms)", "95% interval")
    for name, kind in KINDS.items():
        bases, added = [], []
        for pair in range(pairs if kind is timers else pairs // 10):
            order = (plain, kind) if pair % 2 else (kind, plain)
            times = {each: block_ms(each, model, optimizer) for each in order}
            bases.append(times[plain])
            added.append(times[kind] - times[plain])
        low, high = scipy.stats.quantile_test(added).confidence_interval()
        cells = (f"{statistics.median(each):.3f}" for each in (bases, added))
        print_row(name, *cells, f"{low:.3f} to {high:.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
