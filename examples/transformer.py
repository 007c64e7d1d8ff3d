"""Train a small transformer language model on made-up sentences.

python examples/transformer.py
torchrun --nproc-per-node 2 examples/transformer.py
"""

import argparse
import itertools
import json
import math
import os
import random
import statistics
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

ANIMALS = ["fox", "owl", "crab", "yak", "moth", "seal", "wren", "toad"]
TRAITS = ["quick", "sleepy", "small", "proud", "grey", "hungry"]
VERBS = ["follows", "greets", "ignores", "outruns", "watches"]
PLACES = ["river", "barn", "hill", "harbour", "orchard"]
WORDS = ["the", "by", "and", "then", "rests", ".", *ANIMALS, *TRAITS, *VERBS, *PLACES]


def make_text(windows, context, seed):
    """Windows of word numbers. Each sentence names its subject twice, which takes attention."""
    rng = random.Random(seed)
    tokens = []
    while len(tokens) < windows * (context + 1):
        subject, other = rng.sample(ANIMALS, 2)
        sentence = (
            f"the {rng.choice(TRAITS)} {subject} {rng.choice(VERBS)} the {other} "
            f"by the {rng.choice(PLACES)} and then the {subject} rests ."
        )
        tokens += map(WORDS.index, sentence.split())
    text = torch.tensor(tokens[: windows * (context + 1)]).view(windows, context + 1)
    return TensorDataset(text[:, :-1], text[:, 1:])


class Block(nn.Module):
    def __init__(self, width, heads):
        super().__init__()
        self.heads = heads
        self.attention_norm = nn.LayerNorm(width)
        self.qkv = nn.Linear(width, 3 * width)
        self.attention_out = nn.Linear(width, width)
        self.feed_forward_norm = nn.LayerNorm(width)
        self.up = nn.Linear(width, 4 * width)
        self.down = nn.Linear(4 * width, width)

    def forward(self, x):
        qkv = self.qkv(self.attention_norm(x)).unflatten(-1, (3, self.heads, -1))
        query, key, value = qkv.permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(query, key, value, is_causal=True)
        x = x + self.attention_out(attended.transpose(1, 2).flatten(2))
        return x + self.down(F.gelu(self.up(self.feed_forward_norm(x))))


class LanguageModel(nn.Module):
    def __init__(self, context, width, depth, heads=4):
        super().__init__()
        self.words = nn.Embedding(len(WORDS), width)
        self.positions = nn.Embedding(context, width)
        self.blocks = nn.ModuleList(Block(width, heads) for _ in range(depth))
        self.norm = nn.LayerNorm(width)
        self.head = nn.Linear(width, len(WORDS))

    def forward(self, tokens):
        x = self.words(tokens) + self.positions(torch.arange(tokens.size(1), device=tokens.device))
        for block in self.blocks:
            x = block(x)
        return self.head(self.norm(x))


def next_word_loss(model, batch, device):
    inputs, targets = (tensor.to(device, non_blocking=True) for tensor in batch)
    return F.cross_entropy(model(inputs).flatten(0, 1), targets.flatten())


@torch.no_grad()
def evaluate(model, loader, device):
    model.eval()
    loss = statistics.mean(next_word_loss(model, batch, device).item() for batch in loader)
    model.train()
    return loss


def endless(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--steps", type=int, default=300, help="optimizer updates")
    parser.add_argument("--batch-size", type=int, default=1, help="sequences per micro-batch")
    parser.add_argument("--accumulate", type=int, default=8, help="micro-batches per update")
    parser.add_argument("--context", type=int, default=16, help="words per sequence")
    parser.add_argument("--width", type=int, default=160)
    parser.add_argument("--depth", type=int, default=2)
    parser.add_argument("--lr", type=float, default=1e-3)
    parser.add_argument("--eval-every", type=int, default=100, help="updates between evaluations")
    parser.add_argument("--save", metavar="FILE", help="write the final weights there")
    args = parser.parse_args()
    if args.steps < 1:
        parser.error("--steps must be at least 1")
    return args


def main():
    args = parse_args()
    rank, world_size = int(os.environ.get("RANK", 0)), int(os.environ.get("WORLD_SIZE", 1))
    device = torch.device("cpu")
    if torch.cuda.is_available():
        device = torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)))
        torch.cuda.set_device(device)
    if world_size > 1:
        dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    torch.manual_seed(0)

    text = make_text(8192, args.context, seed=0)
    sampler = DistributedSampler(text, world_size, rank)
    batches = endless(DataLoader(text, args.batch_size, sampler=sampler))
    held_out = DataLoader(make_text(64, args.context, seed=1), batch_size=32)
    network = LanguageModel(args.context, args.width, args.depth).to(device)
    model = DistributedDataParallel(network) if world_size > 1 else network
    optimizer = torch.optim.AdamW(model.parameters(), lr=args.lr, weight_decay=0.1)
    warmup = max(1, args.steps // 20)
    schedule = torch.optim.lr_scheduler.LambdaLR(
        optimizer,
        lambda step: min((step + 1) / warmup, (1 + math.cos(math.pi * step / args.steps)) / 2),
    )

    times = []
    for step in range(1, args.steps + 1):
        start = time.perf_counter()
        for _ in range(args.accumulate):
            loss = next_word_loss(model, next(batches), device)
            (loss / args.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        schedule.step()
        times.append(time.perf_counter() - start)
        if rank == 0 and (step % args.eval_every == 0 or step == args.steps):
            held_out_loss = evaluate(network, held_out, device)
            print(f"step {step}: held-out loss {held_out_loss:.3f}", flush=True)

    if rank == 0:
        if args.save:
            torch.save(network.state_dict(), args.save)
        result = {
            "steps": args.steps,
            "loss": round(held_out_loss, 4),
            "step_ms": round(1000 * statistics.median(times), 2),
        }
        print(json.dumps(result), flush=True)
    if world_size > 1:
        # A rank that exits right after a backward pass can abort in gloo's threads.
        dist.barrier()
        dist.destroy_process_group()


if __name__ == "__main__":
    main()
