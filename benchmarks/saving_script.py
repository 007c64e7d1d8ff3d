"""An ordinary DDP loop whose rank 0 saves now and then. It prints its own step time last."""

import argparse
import json
import time

import torch
import torch.distributed as dist
from torch import nn

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("--steps", type=int, default=60)
parser.add_argument("--save", help="where to, with {step} for a file of its own each time")
parser.add_argument("--save-every", type=int, default=10)
parser.add_argument("--device-ms", type=float, default=60, help="a step's wait for its device")
parser.add_argument("--alone", action="store_true", help="one process, without DDP")
args = parser.parse_args()

if not args.alone:
    dist.init_process_group("gloo")
rank = 0 if args.alone else dist.get_rank()
torch.manual_seed(rank)
network = nn.Sequential(*(nn.Linear(512, 512) for _ in range(4)))
model = network if args.alone else nn.parallel.DistributedDataParallel(network)
optimizer = torch.optim.AdamW(model.parameters())
stamps = []
for step in range(args.steps + 1):
    time.sleep(args.device_ms / 1e3)
    model(torch.randn(16, 512)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    stamps.append(time.perf_counter())
    if args.save and rank == 0 and step % args.save_every == 0:
        state = {"step": step, "model": network.state_dict(), "optimizer": optimizer.state_dict()}
        torch.save(state, args.save.format(step=step))
if rank == 0:
    steady = stamps[args.save_every :]
    print(json.dumps({"step_ms": (steady[-1] - steady[0]) * 1e3 / (len(steady) - 1)}))
if not args.alone:
    dist.destroy_process_group()
