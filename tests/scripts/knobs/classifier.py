"""An ordinary DDP loop that says what it saw. Flags choose its habits."""

import argparse
import contextlib
import gc
import multiprocessing

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
add = parser.add_argument
add("--steps", type=int, default=8)
add("--batch-size", type=int, default=8)
add("--gradient_accumulation_steps", type=int, default=2, dest="accumulate")
add("--width", type=int, default=32)
add("--workers", type=int, default=0)
add("--log-every", type=int, default=100)
add("--dropout", type=float, default=0.0)
add("--noise", type=float, default=0.0)
add("--batch-norm", action="store_true")
add("--amp", action="store_true", help="its own bf16 autocast, and no_sync")
add("--closure", action="store_true", help="the last micro-batch runs inside optimizer.step")
add("--save-at", type=int)
add("--compile", action="store_true")
args = parser.parse_args()

rank = toy.start()
loader = toy.loader_of(toy.Points(noise=args.noise), args.batch_size, num_workers=args.workers)
network = toy.Network(args.width, nn.BatchNorm1d if args.batch_norm else nn.LayerNorm, args.dropout)
model = ddp = DistributedDataParallel(network)
if args.compile:
    model = torch.compile(ddp, backend="eager")
optimizer = torch.optim.SGD(model.parameters(), lr=0.1, momentum=0.9)
schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
batches, seen = toy.epochs(loader), {}


def watch(module, inputs, output):
    seen["dtype"] = str(output.dtype)
    seen["rows"] = len(output)


def micro_batch(last):
    batch = next(batches)
    seen["samples"] += len(batch[0])
    seen["passes"] += 1
    seen["workers"] = len(multiprocessing.active_children())
    with ddp.no_sync() if args.amp and not last else contextlib.nullcontext():
        with torch.autocast(toy.DEVICE.type, torch.bfloat16, enabled=args.amp):
            loss = toy.loss_of(model, batch) / args.accumulate
        loss.backward()
    if last:
        seen["norm"] = float(nn.utils.clip_grad_norm_(model.parameters(), 0.5))
    return loss


if not args.compile:
    network.stem.register_forward_hook(watch)
for step in range(1, args.steps + 1):
    before = toy.collectives()
    seen.update(samples=0, passes=0)
    optimizer.zero_grad()
    for _ in range(args.accumulate - 1):
        micro_batch(last=False)
    if args.closure:
        loss = optimizer.step(lambda: micro_batch(last=True))
    else:
        loss = micro_batch(last=True)
        optimizer.step()
    schedule.step()
    seen["collectives"] = toy.collectives() - before
    if step == args.save_at:
        toy.save(network, optimizer)
    if step % args.log_every == 0:
        print(step, loss.item())

seen["gc"] = gc.get_threshold()
if rank == 0:
    toy.report(network, **seen)
else:
    toy.report(**seen)
dist.destroy_process_group()
