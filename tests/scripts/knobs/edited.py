"""The classifier's default loop, edited as the `by_hand.py` in the working folder says."""

import contextlib
import gc
import multiprocessing
import runpy

import torch
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

edits = runpy.run_path("by_hand.py")


def edit(name, *args, otherwise=None):
    return edits[name](*args) if name in edits else otherwise


toy.start()
batch_size, accumulate = edit("micro_batches", 8, 2, otherwise=(8, 2))
batches = toy.epochs(toy.loader_of(toy.Points(), batch_size, **edits.get("LOADER_OPTIONS", {})))
network, seen, as_is = toy.Network(), {}, contextlib.nullcontext()
network.stem.register_forward_hook(
    lambda module, inputs, output: seen.update(dtype=str(output.dtype), rows=len(output))
)
edit("split_forward", network, accumulate)
model = DistributedDataParallel(network, **edits.get("DDP_OPTIONS", {}))
edit("compress_gradients", model)
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
scaler = edit("loss_scaler", toy.DEVICE, otherwise=torch.amp.GradScaler("cpu", enabled=False))

for step in range(1, 9):
    before = toy.collectives()
    optimizer.zero_grad()
    for index in range(accumulate):
        with edit("gradient_sync", model, index == accumulate - 1, otherwise=as_is):
            with edit("mixed_precision", toy.DEVICE, otherwise=as_is):
                loss = toy.loss_of(model, next(batches)) / accumulate
            scaler.scale(loss).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(model.parameters(), 0.5)
    scaler.step(optimizer)
    scaler.update()
    schedule.step()
    edit("collect_garbage", step)

toy.report(
    network,
    **seen,
    passes=accumulate,
    collectives=toy.collectives() - before,
    workers=len(multiprocessing.active_children()),
    gc=gc.get_threshold(),
)
torch.distributed.destroy_process_group()
