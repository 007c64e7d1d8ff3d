"""Tied weights, parameter groups, a loss averaged over real tokens, and work on rank 0 alone."""

import argparse

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH, PADDING = 40, 32, -100

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=2)
parser.add_argument("--log-every", type=int, default=2)
args = parser.parse_args()


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(toy.Block(WIDTH, nn.LayerNorm, 0.0) for _ in range(2))
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = nn.init.normal_(self.words.weight, std=0.2)

    def forward(self, *, words):
        hidden = self.words(words)
        for block in self.blocks:
            hidden = block(hidden)
        return {"logits": self.head(hidden)}


def collate(lines):
    pad = nn.utils.rnn.pad_sequence
    words = pad([line[:-1] for line in lines], batch_first=True)
    return words, pad([line[1:] for line in lines], batch_first=True, padding_value=PADDING)


def loss_of(model, words, targets):
    return nn.functional.cross_entropy(model(words=words)["logits"].mT, targets)


rank = toy.start()
generator = torch.Generator().manual_seed(1)
lengths = torch.randint(2, 20, (128,), generator=generator).tolist()
lines = [(index + torch.arange(length) * 3) % WORDS for index, length in enumerate(lengths)]
batches = toy.epochs(toy.loader_of(lines, args.batch_size, collate_fn=collate))
network = Model()
groups = [
    {"params": [p for p in network.parameters() if p.dim() > 1], "weight_decay": 0.1},
    {"params": [p for p in network.parameters() if p.dim() == 1], "weight_decay": 0.0},
]
optimizer = torch.optim.AdamW(groups)
model = DistributedDataParallel(network)

for step in range(1, 7):
    for _ in range(args.accumulate):
        (loss_of(model, *next(batches)) / args.accumulate).backward()
    nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    model.zero_grad()
    if step == 3:
        toy.save(network, optimizer)
    if rank == 0 and step % args.log_every == 0:
        with torch.no_grad():
            print("validation", loss_of(model.module, *collate(lines[:8])).item())
if rank == 0:
    torch.save({"model": model.module.state_dict(), "optimizer": optimizer.state_dict()}, "last.pt")
dist.destroy_process_group()
