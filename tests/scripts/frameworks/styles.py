"""One small training job, written in each of the ways that real scripts are: `styles.py STYLE`.

Every style trains on batches of 8 per rank. Loading a batch and computing a loss sleep, so that a
test knows a lower bound for two parts of the budget. Each update prints the job's whole state.
"""

import argparse
import contextlib
import copy
import itertools
import os
import random
import sys
import time
import zlib

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

BATCH, WIDTH = 8, 16
LOAD_MS, LOSS_MS = 4, 3
STYLES, ALIVE = {}, []


def style(function):
    STYLES[function.__name__] = function
    return function


class Samples(Dataset):
    def __init__(self, length):
        self.inputs = torch.randn(length, WIDTH, generator=torch.Generator().manual_seed(length))

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        time.sleep(LOAD_MS / BATCH / 1e3)
        return self.inputs[index], self.inputs[index].roll(1).tanh()


class Stream(IterableDataset):
    def __init__(self, rank, ranks):
        self.samples, self.rank, self.ranks = Samples(1024), rank, ranks

    def __iter__(self):
        return (self.samples[i] for i in range(self.rank, len(self.samples), self.ranks))


def make_loader(batches=64, dataset=None, **options):
    dataset = dataset or Samples(batches * BATCH * dist.get_world_size())
    sampler = DistributedSampler(dataset)
    return DataLoader(dataset, **{"batch_size": BATCH, "sampler": sampler, **options})


def epochs(loader, wrap=iter):
    for epoch in itertools.count():
        if hasattr(loader.sampler, "set_epoch"):
            loader.sampler.set_epoch(epoch)
        yield from wrap(loader)


def network(dropout=0.1):
    return nn.Sequential(nn.Linear(WIDTH, 32), nn.ReLU(), nn.Dropout(dropout), nn.Linear(32, WIDTH))


def loss_of(outputs, targets):
    time.sleep(LOSS_MS / 1e3)
    return (outputs.float() - targets).square().mean()


def train(model, batches, optimizer=None):
    optimizer = optimizer or torch.optim.AdamW(model.parameters())
    for inputs, targets in batches:
        loss = loss_of(model(inputs), targets)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        yield model


def replicated(**options):
    return DistributedDataParallel(network(**options))


@style
def plain():
    return train(replicated(), epochs(make_loader()))


@style
def forward_called_directly():
    model = replicated()
    optimizer = torch.optim.AdamW(model.parameters())
    return (model for _ in train(model.forward, epochs(make_loader()), optimizer))


@style
def ddp_inside_a_module():
    return train(nn.Sequential(replicated(), nn.Identity()), epochs(make_loader()))


@style
def spawned_workers():
    loader = make_loader(num_workers=1, multiprocessing_context="spawn")
    return train(replicated(), epochs(loader))


@style
def iterable():
    stream = Stream(dist.get_rank(), dist.get_world_size())
    return train(replicated(), epochs(DataLoader(stream, batch_size=BATCH)))


@style
def batch_sampler():
    """Batches of indices with no stated size, and the batch in the second dimension."""

    def collate(samples):
        return [torch.stack(column)[None] for column in zip(*samples, strict=True)]

    batches = torch.arange(1024).view(-1, dist.get_world_size(), BATCH)[:, dist.get_rank()]
    loader = DataLoader(Samples(1024), batch_sampler=batches.tolist(), collate_fn=collate)
    return train(replicated(), epochs(loader))


@style
def no_loader():
    def draw():
        inputs = torch.randn(BATCH, WIDTH) + dist.get_rank()
        return inputs, inputs.tanh()

    model, held_out = replicated(), DataLoader(Samples(6), batch_size=3)
    with torch.no_grad():
        for inputs, _ in held_out:
            model.module(inputs)
    return train(model, iter(draw, None))


@style
def peek():
    loader = make_loader()
    next(iter(loader))
    return train(replicated(), epochs(loader))


@style
def read_ahead():
    def ahead(loader):
        batches = iter(loader)
        current = next(batches)
        for following in batches:
            yield current
            current = following
        yield current

    return train(replicated(), epochs(make_loader(batches=2), ahead))


@style
def two_loaders():
    halves = [epochs(make_loader(batches, batch_size=BATCH // 2)) for batches in (32, 33)]
    joined = (map(torch.cat, zip(*pair, strict=True)) for pair in zip(*halves, strict=True))
    return train(replicated(), joined)


@style
def short_epochs():
    """With a new loader for each, that nothing but its iterator refers to."""
    dataset = Samples(3 * BATCH * dist.get_world_size())

    def batches():
        for epoch in itertools.count():
            sampler = DistributedSampler(dataset, seed=epoch)
            yield from DataLoader(dataset, BATCH, sampler=sampler)

    return train(replicated(), batches())


@style
def evaluation():
    """On rank 0 alone, in the middle of an epoch, and on the very dataset that it trains on."""
    loader = make_loader()
    for update, model in enumerate(train(replicated(), epochs(loader))):
        if update % 3 == 2:
            if dist.get_rank() == 0:
                with torch.no_grad():
                    for inputs, _ in itertools.islice(DataLoader(loader.dataset, 20), 2):
                        model.module(inputs)
            dist.barrier()
        yield model


@style
def ema():
    model = replicated()
    average = copy.deepcopy(model.module).requires_grad_(False)
    optimizer = torch.optim.AdamW(model.parameters())
    for inputs, targets in epochs(make_loader()):
        outputs = model(inputs)
        with torch.no_grad():
            targets = (targets + average(inputs)) / 2
        loss_of(outputs, targets).backward()
        optimizer.step()
        optimizer.zero_grad()
        for kept, new in zip(average.parameters(), model.parameters(), strict=True):
            kept.lerp_(new.detach(), 0.1)
        yield nn.ModuleList([model, average])


@style
def two_optimizers():
    generator, critic = replicated(), replicated()
    optimizers = [torch.optim.Adam(each.parameters()) for each in (critic, generator)]
    for inputs, targets in epochs(make_loader()):
        fake = generator(inputs)
        for optimizer, shown in zip(optimizers, (fake.detach(), fake), strict=True):
            optimizer.zero_grad()
            loss_of(critic(shown), targets).backward()
            optimizer.step()
        yield nn.ModuleList([generator, critic])


@style
def closure():
    model = replicated(dropout=0)
    optimizer = torch.optim.LBFGS(model.parameters(), lr=0.1, max_iter=3)
    for inputs, targets in epochs(make_loader()):

        def evaluate(inputs=inputs, targets=targets):
            model.zero_grad()
            loss = loss_of(model(inputs), targets)
            loss.backward()
            dist.all_reduce(loss.detach())
            return loss

        optimizer.step(evaluate)
        yield model


@style
def no_sync():
    """It fetches a whole window of micro-batches first."""
    model, batches = replicated(), epochs(make_loader(batch_size=BATCH // 2))
    optimizer = torch.optim.AdamW(model.parameters())
    for window in zip(batches, batches, strict=True):
        for (inputs, targets), last in zip(window, (False, True), strict=True):
            with contextlib.nullcontext() if last else model.no_sync():
                (loss_of(model(inputs), targets) / 2).backward()
        optimizer.step()
        optimizer.zero_grad()
        yield model


@style
def amp():
    """The scale starts so high that the scaler skips the first updates."""
    model = replicated()
    optimizer = torch.optim.AdamW(model.parameters())
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**26)
    for inputs, targets in epochs(make_loader()):
        with torch.autocast("cpu", torch.float16):
            loss = loss_of(model(inputs), targets)
        scaler.scale(loss).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        yield model


@style
def comm_hook():
    from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

    model = replicated()
    model.register_comm_hook(None, allreduce_hook)
    return train(model, epochs(make_loader()))


@style
def zero():
    from torch.distributed.optim import ZeroRedundancyOptimizer

    model = replicated()
    optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.AdamW)
    return train(model, epochs(make_loader()), optimizer)


def profiled(**schedule):
    def save(profiler):
        profiler.export_chrome_trace(f"trace-{dist.get_rank()}.json")
        print("own trace saved")

    schedule = torch.profiler.schedule(warmup=1, repeat=1, **schedule)
    with torch.profiler.profile(schedule=schedule, on_trace_ready=save) as profiler:
        for model in plain():
            profiler.step()
            yield model


@style
def profiler_early():
    return profiled(wait=0, active=1)


@style
def profiler_late():
    return profiled(wait=10, active=1)


@style
def profiler_throughout():
    return profiled(wait=0, active=10_000)


@style
def profiler_once():
    updates = plain()
    for update in itertools.count():
        with torch.profiler.profile() if update == 11 else contextlib.nullcontext():
            model = next(updates)
        yield model


@style
def compiled():
    return train(torch.compile(replicated(), backend="aot_eager"), epochs(make_loader()))


@style
def compiled_inside_ddp():
    model = DistributedDataParallel(torch.compile(network(), backend="aot_eager"))
    return train(model, epochs(make_loader()))


@style
def compiled_optimizer():
    model = replicated()
    optimizer = torch.optim.AdamW(model.parameters())
    update = torch.compile(lambda: optimizer.step(), backend="eager")
    for inputs, targets in epochs(make_loader()):
        loss_of(model(inputs), targets).backward()
        update()
        optimizer.zero_grad()
        yield model


@style
def compiled_step():
    model = replicated()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)

    @torch.compile(backend="eager")
    def step(inputs, targets):
        with torch.autocast("cpu", torch.bfloat16):
            loss = torch.compiler.disable(loss_of)(model(inputs), targets)
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        total = loss.detach().clone()
        dist.all_reduce(total)
        return total

    for inputs, targets in epochs(make_loader()):
        step(inputs, targets)
        yield model


def mesh_of(*shape, names=None):
    return dist.device_mesh.init_device_mesh("cpu", shape, mesh_dim_names=names)


def split_between(mesh):
    from torch.distributed.tensor import parallel

    plan = {"0": parallel.ColwiseParallel(), "3": parallel.RowwiseParallel()}
    return parallel.parallelize_module(network(dropout=0), mesh, plan)


@style
def fsdp2():
    from torch.distributed.fsdp import fully_shard

    model, mesh = network(), mesh_of(dist.get_world_size())
    for module in (model[0], model[3], model):
        fully_shard(module, mesh=mesh)
    return train(model, epochs(make_loader()))


@style
def fsdp1():
    from torch.distributed.fsdp import FullyShardedDataParallel

    model = FullyShardedDataParallel(network(), device_id=torch.device("cpu"))
    return train(model, epochs(make_loader()))


@style
def tensor_parallel():
    model = split_between(mesh_of(dist.get_world_size()))
    return train(model, epochs(DataLoader(Samples(512), batch_size=BATCH)))


@style
def fsdp2_and_tensor_parallel():
    from torch.distributed.fsdp import fully_shard

    mesh = mesh_of(dist.get_world_size() // 2, 2, names=("data", "tensor"))
    model = fully_shard(split_between(mesh["tensor"]), mesh=mesh["data"])
    dataset = Samples(1024)
    sampler = DistributedSampler(dataset, mesh["data"].size(), mesh["data"].get_local_rank())
    return train(model, epochs(make_loader(dataset=dataset, sampler=sampler)))


def state_of(model):
    tensors = [getattr(p, "_local_tensor", p).detach() for p in model.parameters()]
    weights = zlib.crc32(b"".join(tensor.numpy().tobytes() for tensor in tensors))
    streams = (torch.get_rng_state().tolist(), random.getstate(), np.random.get_state()[1:3])
    dynamo = sys.modules["torch._dynamo.utils"].counters
    return (
        f"weights={weights} random={zlib.crc32(repr(streams).encode())} "
        f"graphs={dynamo['stats']['unique_graphs']} breaks={dynamo['graph_break'].total()} "
        f"frames={dynamo['frames']['total']}"
    )


def run(name, updates, **group):
    dist.init_process_group("gloo", **group)
    for seed in (torch.manual_seed, random.seed, np.random.seed):
        seed(0)
    training = STYLES[name]()
    for model in itertools.islice(training, updates):
        # In one piece, since spawned ranks share their output.
        print(f"state {state_of(model)}\n", end="", flush=True)
    # Freeing a DDP model right after a collective can deadlock with gloo's threads.
    ALIVE.append(training)
    dist.barrier()


def spawned(rank, name, updates, port):
    torch.set_num_threads(1)
    run(name, updates, init_method=f"tcp://127.0.0.1:{port}", rank=rank, world_size=2)


if __name__ == "__main__":
    parser = argparse.ArgumentParser()
    parser.add_argument("style", choices=STYLES)
    parser.add_argument("--updates", type=int, default=10_000)
    parser.add_argument("--spawn-at-port", type=int, help="start two ranks with mp.spawn")
    args = parser.parse_args()
    print("state", __name__, sys.argv, os.getcwd(), sys.path[0])
    if args.spawn_at_port:
        torch.multiprocessing.spawn(spawned, (args.style, args.updates, args.spawn_at_port), 2)
    else:
        run(args.style, args.updates)
