"""The parts that the knobs' test scripts are made of. Nothing here knows of autotune."""

import json
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler

FEATURES, CLASSES = 12, 5
DEVICE = torch.device(os.environ.get("TOY_DEVICE", "cpu"))
# Inductor takes half a minute for the smallest model.
if backend := os.environ.get("TOY_COMPILER"):
    torch.compiler.set_stance(force_backend=backend)


def start():
    dist.init_process_group(os.environ.get("TOY_BACKEND", "gloo"))
    torch.manual_seed(dist.get_rank())
    return dist.get_rank()


class Points(Dataset):
    def __init__(self, size=96, noise=0.0):
        generator = torch.Generator().manual_seed(1)
        self.inputs = torch.randn(size, FEATURES, generator=generator)
        self.noise = noise

    def __len__(self):
        return len(self.inputs)

    def __getitem__(self, index):
        point = self.inputs[index]
        label = point[:CLASSES].argmax()
        if self.noise:
            point = point + self.noise * torch.randn(FEATURES)
        return point, label


class Block(nn.Module):
    def __init__(self, width, norm, dropout):
        super().__init__()
        self.norm, self.linear, self.dropout = norm(width), nn.Linear(width, width), dropout

    def forward(self, hidden):
        change = nn.functional.gelu(self.linear(self.norm(hidden)))
        return hidden + nn.functional.dropout(change, self.dropout, self.training)


class Network(nn.Module):
    def __init__(self, width=32, norm=nn.LayerNorm, dropout=0.0, outputs=CLASSES):
        super().__init__()
        self.stem = nn.Linear(FEATURES, width)
        self.blocks = nn.Sequential(*(Block(width, norm, dropout) for _ in range(2)))
        self.head = nn.Linear(width, outputs)
        self.to(DEVICE)

    def forward(self, points):
        return self.head(self.blocks(self.stem(points)))


def loader_of(dataset, batch=8, **options):
    return DataLoader(dataset, batch, sampler=DistributedSampler(dataset), **options)


def epochs(loader):
    for epoch in range(10**6):
        loader.sampler.set_epoch(epoch)
        yield from loader


def loss_of(model, batch):
    points, labels = (tensor.to(DEVICE) for tensor in batch)
    return nn.functional.cross_entropy(model(points), labels)


def save(network, optimizer):
    if not dist.is_initialized() or dist.get_rank() == 0:
        torch.save({"model": network.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")


def collectives():
    """How many this rank has started so far, DDP's own among them."""
    return dist.group.WORLD._get_sequence_number_for_group()


def report(network=None, **seen):
    if network is not None:
        state = network.state_dict().values()
        seen["weights"] = torch.cat([each.flatten().float() for each in state]).tolist()
    print("REPORT", json.dumps(seen), flush=True)
