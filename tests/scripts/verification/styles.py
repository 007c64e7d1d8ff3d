"""A regression, trained in each of the ways that `--style` names. `--gain` scales its loss."""

import argparse
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset, TensorDataset

parser = argparse.ArgumentParser()
parser.add_argument("--style", default="ddp")
parser.add_argument("--gain", type=float, default=1.0)
parser.add_argument("--late-rate", type=float, default=0.01, help="of the second optimizer")
parser.add_argument("--first-scale", type=float, default=2.0**8)
parser.add_argument("--offset", type=int, default=0, help="where the stream of samples starts")
parser.add_argument("--unused", type=int, default=0)
parser.add_argument("--device", default="cpu")
args = parser.parse_args()


class Stream(IterableDataset):
    def __init__(self, rows):
        self.rows = rows

    def __iter__(self):
        start = args.offset + dist.get_rank()
        return (self.rows[index] for index in range(start, len(self.rows), dist.get_world_size()))


def batches(inputs, targets):
    rows = TensorDataset(inputs, targets)
    if args.style == "no-loader":
        picks = (torch.randint(len(rows) - args.offset, (6,)) + args.offset for _ in range(30))
        return (rows[each] for each in picks)
    if args.style == "stream":
        return DataLoader(Stream(rows), 6)
    return DataLoader(rows, 6, sampler=DistributedSampler(rows))


def wrap(network):
    if args.style == "compiled":
        return torch.compile(DistributedDataParallel(network), backend="aot_eager")
    if args.style not in ("fsdp", "hybrid"):
        return DistributedDataParallel(network)
    from torch.distributed.fsdp import fully_shard

    shape = (2, dist.get_world_size() // 2) if args.style == "hybrid" else (dist.get_world_size(),)
    names = ("replicas", "shards")[-len(shape) :]
    mesh = dist.init_device_mesh(args.device, shape, mesh_dim_names=names)
    for module in (network[0], network[2], network):
        fully_shard(module, mesh=mesh)
    return network


def build_optimizers(parameters):
    if args.style == "two-optimizers":
        return [
            torch.optim.Adam(parameters[:2], 0.01),
            torch.optim.SGD(parameters[2:], args.late_rate, momentum=0.9),
        ]
    if args.style == "zero":
        from torch.distributed.optim import ZeroRedundancyOptimizer

        return [ZeroRedundancyOptimizer(parameters, torch.optim.Adam, lr=0.01)]
    return [torch.optim.Adam(parameters, 0.01, fused=args.style == "fused-scaler" or None)]


def train():
    torch.manual_seed(0)
    inputs = torch.randn(720, 10)
    targets = inputs[:, :1].sin()
    network = nn.Sequential(
        nn.Linear(10, 17), nn.Tanh(), nn.Linear(17, 17), nn.Tanh(), nn.Linear(17, 1)
    ).to(args.device)
    torch.manual_seed(dist.get_rank())
    model = wrap(network)
    optimizers = build_optimizers(list(model.parameters()))
    scaled = args.style.endswith("scaler")
    scaler = torch.amp.GradScaler(args.device, args.first_scale, enabled=scaled)

    for batch in batches(inputs, targets):

        def closure(batch=batch):
            model.zero_grad()
            rows, wanted = (each.to(args.device) for each in batch)
            with torch.autocast(args.device, torch.float16, enabled=scaled):
                output = model(rows)
            loss = args.gain * nn.functional.mse_loss(output.float(), wanted)
            scaler.scale(loss).backward()
            if args.style == "scaler":
                scaler.unscale_(optimizers[0])
            if args.style != "fused-scaler":
                nn.utils.clip_grad_norm_(model.parameters(), 0.01)
            return loss

        if args.style == "closure":
            optimizers[0].step(closure)
            continue
        closure()
        for optimizer in optimizers:
            scaler.step(optimizer)
        scaler.update()
    groups = dist.distributed_c10d._world.pg_map
    print(sum(group._get_sequence_number_for_group() for group in groups), "collectives")
    dist.destroy_process_group()


def spawned(rank, store):
    dist.init_process_group("gloo", f"file://{store}", rank=rank, world_size=2)
    train()


if __name__ == "__main__":
    if args.style == "spawn":
        torch.multiprocessing.spawn(spawned, (os.path.abspath("store"),), nprocs=2)
    else:
        dist.init_process_group("gloo")
        train()
