"""A small convolutional network that says how it computed. Flags choose its habits."""

import argparse
import random

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

parser = argparse.ArgumentParser()
add = parser.add_argument
add("--habit", default="")
add("--own", action="append", default=[], help="a change that the script makes itself")
add("--resume")
add("--save")
args = parser.parse_args()
if args.own:
    import by_hand

seen = {"calls": 0, "saved_bytes": 0}


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.convolution = nn.Conv2d(6, 6, 3, padding=1, bias=False)
        self.norm = nn.GroupNorm(2, 6) if args.habit == "group-norm" else nn.BatchNorm2d(6)
        if args.habit == "spectral-norm":
            nn.utils.parametrizations.spectral_norm(self.convolution)

    def forward(self, hidden):
        if not torch.compiler.is_compiling():
            seen["calls"] += 1
            seen["channels_last"] = not hidden.is_contiguous()
        if args.habit == "python-chance":
            hidden = hidden * random.random()
        if args.habit == "in-place":
            hidden = hidden.mul_(0.5)
        change = nn.functional.gelu(self.norm(self.convolution(hidden)))
        return hidden + nn.functional.dropout(change, 0.2 * (args.habit == "dropout"))


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Conv2d(3, 6, 3, padding=1)
        self.blocks = nn.ModuleList(Block() for _ in range(2))
        self.head = nn.Linear(6 * 4, toy.CLASSES)

    def forward(self, points):
        hidden = self.stem(points.view(-1, 3, 2, 2))
        for block in self.blocks:
            hidden = (
                by_hand.recomputed(block, hidden) if "recomputed" in args.own else block(hidden)
            )
        flat = hidden.view(len(hidden), -1) if args.habit == "view" else hidden.flatten(1)
        return self.head(flat)


def note(tensor):
    seen["saved_bytes"] += tensor.nbytes
    return tensor


rank = toy.start()
network = Network().to(toy.DEVICE)
for change in {"channels_last", "compiled"} & set(args.own):
    network = getattr(by_hand, change)(network)
model = DistributedDataParallel(network)
build = by_hand.fused_adamw if "fused_adamw" in args.own else torch.optim.AdamW
optimizer = build(model.parameters(), lr=0.01, eps=1e-4)
if args.resume:
    state = torch.load(args.resume)
    network.load_state_dict(state["model"])
    optimizer.load_state_dict(state["optimizer"])

for batch in toy.loader_of(toy.Points(64)):
    loss = toy.loss_of(model, batch)
    loss.backward()
    with torch.profiler.profile() if args.habit == "profile" else torch.no_grad() as profile:
        optimizer.step()
    if profile:
        seen["fused"] = any("_fused_adam" in event.name for event in profile.events())
    optimizer.zero_grad()

if args.habit == "count-activations":
    with torch.autograd.graph.saved_tensors_hooks(note, lambda tensor: tensor):
        toy.loss_of(model, batch).backward()
seen["graphs"] = torch._dynamo.utils.counters["stats"]["unique_graphs"]
if rank == 0 and args.save:
    torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, args.save)
toy.report(network, keys=list(network.state_dict()), **seen)
dist.destroy_process_group()
