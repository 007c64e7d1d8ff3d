"""Tags each token of padded sentences. Flags choose its habits, and `--fault` plants a mistake."""

import argparse
import contextlib
import os
import random

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler

WORDS, TAGS, WIDTH, IGNORED = 50, 5, 24, -100

parser = argparse.ArgumentParser()
add = parser.add_argument
add("--steps", type=int, default=12)
add("--seed", type=int, default=0)
add("--batch", type=int, default=4)
add("--accumulate", type=int, default=2)
add("--workers", type=int, default=0)
add("--average", choices=["sentences", "tokens"], default="sentences")
add("--clip", choices=["torch", "by-hand", "no"], default="torch")
add("--dropout", type=float, default=0.0)
add("--augment", type=float, default=0.0, help="the share of words that are swapped at random")
add("--jitter", type=float, default=0.0, help="noise drawn inside the model")
add("--drop-path", type=float, default=0.0, help="the share of samples that skip a block")
add("--mixup", action="store_true", help="each sentence gets words of another in its micro-batch")
add("--lazy-sampler", action="store_true", help="draws each index as it is asked for it")
add("--entropy", type=float, default=0.0, help="noise that no seed controls")
add("--batch-norm", action="store_true")
add("--bf16", action="store_true")
add("--smooth", action="store_true", help="GELU in place of ReLU")
add("--unseeded", action="store_true")
add("--read-ahead", action="store_true")
add("--room", type=int, help="how many rows fit in the device's memory")
add("--fault", default="none")
add("--save")
args = parser.parse_args()


class Sentences(Dataset):
    def __init__(self):
        lengths = torch.randint(2, 12, (240,), generator=torch.Generator().manual_seed(1))
        generator = torch.Generator().manual_seed(2)
        self.rows = [torch.randint(1, WORDS, (n,), generator=generator) for n in lengths.tolist()]

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, index):
        words = tags = self.rows[index]
        if args.augment:
            chance = np.random.default_rng().random if args.unseeded else torch.rand
            swapped = torch.as_tensor(chance(len(words)) < args.augment)
            words = torch.where(swapped, random.randrange(1, WORDS), words)
        return words, tags % TAGS


def collate(pairs):
    words, tags = zip(*pairs, strict=True)
    pad = nn.utils.rnn.pad_sequence
    return pad(words, batch_first=True), pad(tags, batch_first=True, padding_value=IGNORED)


class Tagger(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        activation = nn.GELU if args.smooth else nn.ReLU
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Linear(WIDTH, WIDTH), activation(), nn.Dropout(args.dropout))
            for _ in range(2)
        )
        self.norm = (nn.BatchNorm1d if args.batch_norm else nn.LayerNorm)(WIDTH)
        self.head = nn.Linear(WIDTH, TAGS)
        self.offset = nn.Parameter(torch.zeros(1))

    def forward(self, words):
        if args.room and len(words) > args.room and torch.is_grad_enabled():
            raise torch.OutOfMemoryError("the device is out of memory")
        hidden = self.words(words)
        if args.jitter:
            hidden = hidden + args.jitter * torch.randn_like(hidden)
        if args.entropy:
            generator = torch.Generator().manual_seed(int.from_bytes(os.urandom(4)))
            hidden = hidden + args.entropy * torch.randn(hidden.shape, generator=generator)
        for block in self.blocks:
            change, kept = block(hidden), 1 - args.drop_path
            if args.drop_path and self.training:
                change = change * change.new_empty(len(change), 1, 1).bernoulli_(kept) / kept
            hidden = hidden + change
        hidden = self.norm(hidden.flatten(0, 1)).view_as(hidden)
        return self.head(hidden + 1e-3 * self.offset)


class LazySampler(DistributedSampler):
    def __iter__(self):
        return (int(torch.randint(len(self.dataset), ())) for _ in range(len(self)))


def loss_of(model, words, tags):
    if args.mixup:
        swapped = torch.rand(words.shape) < np.random.beta(1, 4)
        words = torch.where(swapped, words[torch.randperm(len(words))], words)
    with torch.autocast("cpu", torch.bfloat16) if args.bf16 else contextlib.nullcontext():
        logits = model(words)
    losses = nn.functional.cross_entropy(logits.float().mT, tags, reduction="none")
    real = tags != IGNORED
    if args.average == "tokens":
        return losses.sum() / real.sum()
    return (losses.sum(1) / real.sum(1)).mean()


def epochs(loader):
    for epoch in range(args.steps):
        if loader.sampler and args.fault != "frozen-shuffle":
            loader.sampler.set_epoch(epoch)
        yield from loader


def one_ahead(batches):
    current = next(batches)
    for following in batches:
        yield current
        current = following


def clip(model):
    if args.clip == "torch":
        nn.utils.clip_grad_norm_(model.parameters(), 0.01)
    elif args.clip == "by-hand":
        norm = torch.stack([p.grad.norm() for p in model.parameters()]).norm()
        for p in model.parameters():
            p.grad.mul_((0.01 / norm).clamp(max=1))


def main():
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    if not args.unseeded:
        torch.manual_seed(100 * args.seed + rank)
    data = Sentences()
    sampling = LazySampler if args.lazy_sampler else DistributedSampler
    sampler = sampling(data, rank=0 if args.fault == "duplicates" else rank)
    loader = DataLoader(
        data, args.batch, sampler=sampler, collate_fn=collate, num_workers=args.workers
    )
    network = Tagger()
    if args.fault == "forgets-masks":
        torch.set_rng_state = torch.random.set_rng_state = lambda state: None
    if args.fault == "small-tensor":
        network.offset.register_hook(lambda gradient: gradient * 2)
    decay = 0.0 if args.fault == "no-decay" else 0.01
    trained = [p for n, p in network.named_parameters() if args.fault != f"untrained-{n}"]
    optimizer = torch.optim.AdamW(trained, lr=1e-2, weight_decay=decay)
    shift = args.fault == "shifted-schedule"
    schedule = torch.optim.lr_scheduler.LambdaLR(optimizer, lambda step: 0.98 ** (step + shift))
    model = network if args.fault == "no-sync" else DistributedDataParallel(network)
    batches = one_ahead(epochs(loader)) if args.read_ahead else epochs(loader)
    first = {name: each.detach().clone() for name, each in network.named_parameters()}

    for step in range(args.steps - (args.fault == "short")):
        for _ in range(args.accumulate):
            loss = loss_of(model, *next(batches))
            if args.fault == "nan" and step == 2:
                loss = loss * float("nan")
            if args.fault == "slightly-scaled":
                loss = loss * 1.002
            (loss if args.fault == "unscaled" else loss / args.accumulate).backward()
        clip(model)
        optimizer.step()
        schedule.step()
        if args.fault == "lost-moments":
            optimizer.state.clear()
        if args.fault == "rank-drift" and rank == 1:
            network.head.bias.data[0] += 1e-3
        if args.fault != "stale-gradients":
            optimizer.zero_grad()

    if rank == 0:
        with torch.no_grad():
            print("validation", loss_of(network, *collate([data[0], data[1]])).item())
        if args.fault == "crash-at-the-end":
            raise RuntimeError("the evaluation went wrong")
        state = network.state_dict()
        if args.fault == "half-checkpoint":
            state["head.weight"] = state["head.weight"][:2]
        if args.fault == "stale-checkpoint":
            state["head.weight"] = first["head.weight"]
        moments = optimizer.state_dict()["state"]
        if args.fault == "half-the-moments":
            moments[1]["exp_avg"][WORDS // 2 :] = 0
        if args.save and args.save.endswith(".safetensors"):
            from safetensors.torch import save_file

            save_file(state, args.save)
        elif args.save and args.fault != "lost-checkpoint":
            torch.save({"model": state, "moments": moments}, args.save)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
