"""A regression on made-up rows, with a flag for each fault. Rank 0 prints its step time last."""

import argparse
import json
import os
import random
import resource
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler

parser = argparse.ArgumentParser()
for name, default in {
    "updates": 2000,
    "rows": 20_000,
    "batch-size": 4,
    "grad-accum": 1,
    "hidden": 32,
    "loaders": 0,
    "forward-ms": 20.0,
    "read-ms": 0.0,
    "only-rank": -1,
    "late-ms": 0.0,
    "ms-per-token": 0.0,
    "objects": 0,
    "hoard-kib": 0,
    "save-every": 0,
    "evaluate-every": 0,
    "memory-share-mib": 0,
    "tile": 1,
    "loss-scale": 1.0,
}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
parser.add_argument("--unsharded", action="store_true")
parser.add_argument("--one-order", action="store_true")
args = parser.parse_args()
RANK = int(os.environ.get("RANK", 0))
AFFECTED = args.only_rank in (-1, RANK)


class Rows:
    def __len__(self):
        return args.rows

    def __getitem__(self, index):
        if args.read_ms and AFFECTED:
            time.sleep(args.read_ms / 1e3)
        draw = random.Random(index)
        features = torch.tensor([draw.uniform(-1, 1) for _ in range(8)])
        # Most sequences are short, and a few are very long.
        return features, features.sum(0, keepdim=True), 1000 if draw.random() < 0.12 else 20


class Regressor(nn.Sequential):
    def forward(self, features, tokens):
        ms = args.forward_ms + args.late_ms * AFFECTED + args.ms_per_token * int(tokens.max())
        time.sleep(ms / args.tile / 1e3)
        return super().forward(features)


class SlowDisk:
    """Takes a while to pickle."""

    def __reduce__(self):
        time.sleep(0.2)
        return dict, ()


def main():
    if args.memory_share_mib:
        resource.setrlimit(resource.RLIMIT_RSS, (args.memory_share_mib << 20,) * 2)
    torch.manual_seed(3)
    wide = args.hidden
    model = Regressor(
        nn.Linear(8, wide),
        nn.Tanh(),
        nn.Linear(wide, wide),
        nn.Linear(wide, wide),
        nn.Linear(wide, 1),
    )
    sampler, network = None, model
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = nn.parallel.DistributedDataParallel(model)
        sampler = None if args.unsharded else DistributedSampler(Rows())
    loader = DataLoader(Rows(), args.batch_size, sampler=sampler, num_workers=args.loaders)
    optimizer = torch.optim.Adam(model.parameters(), 1e-3)
    # Each rank meets its collector's threshold at other steps.
    hoard, recent, ends, passes = [], [[] for _ in range(RANK * args.objects // 2)], [], 0
    for epoch in range(args.updates):
        if sampler and not args.one_order:
            sampler.set_epoch(epoch)
        for features, targets, tokens in loader:
            loss = nn.functional.mse_loss(model(features, tokens), targets)
            (loss * args.loss_scale / args.grad_accum).backward()
            passes += 1
            if passes % args.grad_accum:
                continue
            optimizer.step()
            optimizer.zero_grad()
            ends.append(time.perf_counter())
            recent[:] = [[] for _ in range(args.objects)]
            if args.hoard_kib:
                hoard.append(torch.ones(args.hoard_kib * 256))
            if RANK == 0 and args.save_every and len(ends) % args.save_every == 0:
                torch.save([network.state_dict(), SlowDisk()], "checkpoint.pt")
            if RANK == 0 and args.evaluate_every and len(ends) % args.evaluate_every == 0:
                with torch.no_grad():
                    for _ in range(10):
                        network(features, tokens)
            if len(ends) == args.updates:
                return ends
    return ends


if __name__ == "__main__":
    steady = main()[args.updates // 4 :]
    if RANK == 0:
        print(json.dumps({"step_ms": (steady[-1] - steady[0]) / (len(steady) - 1) * 1e3}))
    if dist.is_initialized():
        dist.destroy_process_group()
