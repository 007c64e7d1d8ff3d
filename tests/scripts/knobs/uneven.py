"""Sequences of uneven length, and ranks of uneven speed. Flags choose the loop's habits."""

import argparse
import itertools
import json
import random
import time
from pathlib import Path

import torch
import torch.distributed as dist
import torch.utils.checkpoint
import toy
from torch import nn
from torch.nn import functional
from torch.nn.parallel import DistributedDataParallel
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader, DistributedSampler

WORDS, WIDTH, IGNORED = 30, 16, -100

parser = argparse.ArgumentParser()
for name, default in {
    "steps": 12,
    "samples": 512,
    "batch": 8,
    "accumulate": 1,
    "workers": 0,
    "ahead": 0,
    "ms-per-token": 0.0,
    "ms-per-sample": 0.0,
    "slow-ms": 0.0,
    "moves-at": 10**9,
    "recovers-at": 10**9,
    "loss": "labels",
    "habit": "",
    "out": "",
}.items():
    parser.add_argument(f"--{name}", type=type(default), default=default)
args = parser.parse_args()
HABITS = args.habit.split(",")
rank, step = toy.start(), 0


def sequences():
    generator = torch.Generator().manual_seed(rank if "own-data" in HABITS else 0)
    lengths = torch.empty(args.samples).log_normal_(2.5, 0.9, generator=generator).clamp(3, 120)
    return [torch.randint(1, WORDS, (int(n),), generator=generator) for n in lengths]


def collate(lines):
    words = pad_sequence([line[:-1] for line in lines], batch_first=True)
    targets = pad_sequence([line[1:] for line in lines], batch_first=True, padding_value=IGNORED)
    return words.to(toy.DEVICE), targets.to(toy.DEVICE)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words, self.head = nn.Embedding(WORDS, WIDTH), nn.Linear(WIDTH, WORDS)
        self.words.requires_grad_("recomputes" not in HABITS)

    def forward(self, words):
        slow = step < args.recovers_at and rank == int(step < args.moves_at)
        tokens = words.numel() if "pays-for-padding" in HABITS else int(words.count_nonzero())
        ms = (args.ms_per_sample + args.slow_ms * slow) * len(words) + args.ms_per_token * tokens
        time.sleep(ms / 1e3)
        self.planted_ms = ms
        hidden = self.words(words).tanh()
        if "sees-padding" in HABITS:
            hidden = hidden + hidden.mean(1, keepdim=True)
        if "centres" in HABITS:
            hidden = hidden - hidden[:, :1].mean(0).detach()
        if "recomputes" in HABITS:
            hidden = hidden.detach().requires_grad_()
            return torch.utils.checkpoint.checkpoint(self.head, hidden, use_reentrant=True)
        return self.head(hidden)


def loss_of(logits, targets):
    first, real = logits[:, 0], targets != IGNORED
    each = functional.cross_entropy(logits.mT, targets, reduction="none")
    order = torch.arange(len(first), device=first.device)
    return {
        "labels": lambda: functional.cross_entropy(first, targets[:, 0]),
        "tokens": lambda: functional.cross_entropy(logits.flatten(0, 1), targets.flatten()),
        "sum": lambda: each.sum() / 100,
        "masked": lambda: each.sum() / real.sum(),
        "padding": lambda: functional.cross_entropy(logits.mT, targets.clamp(0)),
        "time-first": lambda: functional.cross_entropy(
            logits.transpose(0, 1).flatten(0, 1), targets.T.flatten()
        ),
        "contrastive": lambda: functional.cross_entropy(first @ first.detach().T, order),
        "spread": lambda: (first - first.mean(0)).square().mean(),
        "standardised": lambda: functional.mse_loss(
            first[:, 0], targets[:, 0] - targets[:, 0].float().mean()
        ),
        "mixup": lambda: functional.cross_entropy(first, targets[:, 0].roll(1, 0)),
    }[args.loss]()


def read_ahead(batches):
    held = list(itertools.islice(batches, args.ahead))
    for batch in batches:
        held.append(batch)
        yield held.pop(0)


def epochs():
    for epoch in itertools.count():
        sampler.set_epoch(epoch)
        yield from loader


def evaluate():
    with torch.no_grad():
        for words, _ in loader:
            network(words)
            seen["evaluated"].append(int(words.sum()))


class OwnBatches:
    """Shuffles anew whenever it is asked for an iterator, and has no `batch_size` to read."""

    def __init__(self):
        self.random = random.Random(0)

    def __iter__(self):
        order = self.random.sample(range(args.samples), args.samples)
        size = args.batch + rank * ("own-size" in HABITS)
        batches = [order[start : start + size] for start in range(0, len(order), size)]
        ranks = dist.get_world_size()
        return iter(batches[rank::ranks][: len(batches) // ranks])


lines = sequences()
sampler = DistributedSampler(lines, seed=rank if "own-seed" in HABITS else 0)
workers = {"num_workers": args.workers, "persistent_workers": args.workers > 0}
sampling = {"batch_size": args.batch, "sampler": sampler}
if "own-batches" in HABITS:
    sampling = {"batch_sampler": OwnBatches()}
loader = DataLoader(lines, collate_fn=collate, **sampling, **workers)
network = Tagger().to(toy.DEVICE)
model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), lr=0.3, momentum=0.5)
seen = {"sizes": [], "samples": [], "planted_ms": [], "forward_ms": [], "evaluated": [], "ends": []}
if "evaluates" in HABITS and rank == 0:
    evaluate()
batches = read_ahead(epochs())
before = toy.collectives()
for step in range(args.steps):  # noqa: B007
    for _ in range(args.accumulate):
        words, targets = next(batches)
        began = time.perf_counter()
        logits = model(words)
        seen["forward_ms"].append((time.perf_counter() - began) * 1e3)
        if "gathers" in HABITS:
            dist.all_gather([torch.empty_like(targets[:, 0]) for _ in "01"], targets[:, 0].clone())
        (loss_of(logits, targets) / args.accumulate).backward()
        seen["sizes"].append(len(words))
        seen["samples"].append([row[row > 0].tolist() for row in words])
        seen["planted_ms"].append(network.planted_ms)
    optimizer.step()
    optimizer.zero_grad()
    seen["ends"].append(time.perf_counter())
seen["collectives"] = toy.collectives() - before
if "evaluates" in HABITS and rank == 0:
    evaluate()
if args.out:
    Path(args.out, f"rank-{rank}.json").write_text(json.dumps(seen))
else:
    toy.report(network, **seen)
dist.destroy_process_group()
