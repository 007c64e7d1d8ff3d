"""Trains a small network, and prints at each update all that a switch may have left behind."""

import argparse
import gc
import json
import multiprocessing
import os
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
parser.add_argument("--workers", type=int, default=0)
parser.add_argument("--persistent", action="store_true")
parser.add_argument("--updates", type=int, default=10_000)
parser.add_argument("--static", action="store_true", help="with an unused layer")
parser.add_argument("--fault", help="what rank 1 does once its optimizer is fused")
args = parser.parse_args()


class Pictures:
    def __len__(self):
        return 8 * 66

    def __getitem__(self, index):
        return torch.full((3, 4, 4), index / 500), index


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.Tanh())

    def forward(self, pictures):
        return self.layers(pictures)


class Network(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem, self.drop = nn.Conv2d(3, 4, 3, padding=1), nn.Dropout(0.5)
        self.blocks = nn.ModuleList([Block(), Block()])

    def forward(self, pictures):
        pictures = self.stem(pictures)
        seen["rows"], seen["dtype"] = len(pictures), str(pictures.dtype)
        seen["drops"] = not self.drop(torch.ones(64)).all().item()
        for block in self.blocks:
            pictures = block(pictures)
        return pictures.mean((1, 2, 3))


def wrappers(function):
    return 1 + wrappers(function.__wrapped__) if hasattr(function, "__wrapped__") else 0


def state():
    weight, logged = network.stem.weight, model._get_ddp_logging_data()
    return seen | {
        "wrappers": [wrappers(nn.Module.__call__), wrappers(Block.forward)],
        "workers": len(multiprocessing.active_children()),
        "loader": [loader.num_workers, loader.prefetch_factor, loader.persistent_workers],
        "ddp": [model.bucket_bytes_cap, model.gradient_as_bucket_view, model.static_graph],
        "buffers": model.broadcast_buffers,
        "hook": "comm_hook" in logged,
        "fused": optimizer.param_groups[0]["fused"],
        "strides": [weight.stride(), optimizer.state[weight]["exp_avg"].stride()],
        "gc": gc.get_threshold(),
    }


dist.init_process_group("gloo")
torch.manual_seed(0)
seen, network = {}, Network()
network.unused = nn.Linear(1, 1) if args.static else None
model = nn.parallel.DistributedDataParallel(network)
model.broadcast_buffers = False
if args.static:
    model._set_static_graph()
optimizer = torch.optim.Adam(model.parameters())
sampler = DistributedSampler(Pictures())
loader = DataLoader(
    Pictures(), 4, sampler=sampler, num_workers=args.workers, persistent_workers=args.persistent
)
updates = 0
while updates < args.updates:
    sampler.set_epoch(updates)
    samples = []
    for number, (pictures, indices) in enumerate(loader, 1):
        samples += indices.tolist()
        model(pictures).sum().backward()
        if number % 2 or updates == args.updates:
            continue
        if updates:
            print(json.dumps(state()), flush=True)
            pids = sorted(child.pid for child in multiprocessing.active_children())
            print(json.dumps({"pids": pids}), flush=True)
        if optimizer.param_groups[0]["fused"] and os.environ["RANK"] == "1":
            assert args.fault != "raise", "a bad kernel"
            time.sleep(1000 * (args.fault == "hang"))
            torch.empty(1 << 50 if args.fault == "memory" else 1)
        optimizer.step()
        optimizer.zero_grad(set_to_none=False)
        updates += 1
    print(json.dumps({"epoch_is_whole": samples == list(sampler)}), flush=True)
