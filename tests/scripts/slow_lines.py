"""A small job with the faults that its arguments name. A comment marks the line of each."""

import gc
import os
import sys
import time

import torch
import torch.distributed as dist
import torch.utils.checkpoint
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, Dataset, DistributedSampler, IterableDataset

FAULTS = set(sys.argv[1:])
BATCH, LENGTH, WIDTH, HEADS, BLOCKS = 8, 16, 32, 2, 3
WORDS = 400_000 if "table" in FAULTS else 50


def burn(ms):
    end = time.thread_time() + ms / 1e3
    while time.thread_time() < end:  # burning
        pass


class Blur:
    def __call__(self, row):
        time.sleep(0.004)  # blurring
        return row


class Compose:
    def __init__(self, *transforms):
        self.transforms = transforms

    def __call__(self, row):
        for transform in self.transforms:
            row = transform(row)
        return row


def sentence(index):
    generator = torch.Generator().manual_seed(index)
    row = torch.randint(1, WORDS, (LENGTH,), generator=generator)
    if "padding" in FAULTS:
        row[LENGTH // 4 :] = 0
    return row


class Sentences(Dataset):
    transform = Compose(nn.Identity(), *[Blur()] * ("blur" in FAULTS))

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        return self.transform(sentence(index)), index % 7


class Stream(IterableDataset):
    """The same on every rank, but for a random change of each input."""

    def __iter__(self):
        for index in range(4096):
            row = sentence(index)
            yield row[torch.randperm(LENGTH)], int(row[0])


class Repeating:
    """Gives every rank the same samples, on purpose."""

    def __init__(self):
        self.rank = dist.get_rank()

    def __iter__(self):
        return iter(range(4096))


class Augmented(Sentences):
    def __getitem__(self, index):
        row, label = super().__getitem__(index)
        return row[torch.randperm(LENGTH)], label


class SlowBackward(torch.autograd.Function):
    @staticmethod
    def forward(context, x):
        return x.clone()  # sleeping backward

    @staticmethod
    def backward(context, gradient):
        time.sleep(0.03)
        return gradient


class Attention(nn.Module):
    def __init__(self):
        super().__init__()
        self.qkv = nn.Linear(WIDTH, 3 * WIDTH)

    def forward(self, x):
        q, k, v = self.qkv(x).view(BATCH, LENGTH, 3, HEADS, -1).permute(2, 0, 3, 1, 4)
        if "sleep" in FAULTS:
            time.sleep(0.015)  # sleeping forward
        return nn.functional.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2)


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.attention, self.out = Attention(), nn.Linear(WIDTH, WIDTH)

    def forward(self, x):
        return x + self.out(self.attention(x))


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(WORDS, WIDTH)
        self.mix = nn.Conv1d(WIDTH, WIDTH, 3, padding=1)
        self.blocks = nn.ModuleList(Block() for _ in range(BLOCKS))

    def forward(self, tokens):
        x = self.mix(self.words(tokens).transpose(1, 2)).transpose(1, 2)  # looking up
        for block in self.blocks:
            if "recompute" in FAULTS:
                x = torch.utils.checkpoint.checkpoint(block, x, use_reentrant=False)
            else:
                x = block(x)
        if FAULTS & {"sleep", "stray"}:
            x = SlowBackward.apply(x)
        return x


ranks = int(os.environ.get("WORLD_SIZE", 1))
if ranks > 1:
    dist.init_process_group("gloo")
torch.set_num_threads(1)
torch.autograd.set_detect_anomaly("anomaly" in FAULTS)  # debugging
torch.manual_seed(0)
model, critic = Model(), nn.Linear(WIDTH, 1)
optimizer = torch.optim.Adam((critic if "stray" in FAULTS else model).parameters(), 1e-4)
if ranks > 1 and "unsynced" not in FAULTS:
    model = DistributedDataParallel(model)
torch.manual_seed(int(os.environ.get("RANK", 0)))
if "stream" in FAULTS:
    loader = DataLoader(Stream(), BATCH)
elif "repeats" in FAULTS:
    loader = DataLoader(Augmented(), BATCH, sampler=Repeating())
else:
    sampler = DistributedSampler(Sentences()) if ranks > 1 else None
    workers = int("worker" in FAULTS)
    loader = DataLoader(Sentences(), BATCH, sampler=sampler, num_workers=workers)


def train():
    batches, total, outputs, history = iter(loader), torch.zeros(()), [], []
    meters = {"loss": torch.zeros(())}
    meters["to walk"] = [[] for _ in range(200_000 * ("collect" in FAULTS))]
    for _ in range(400):
        if "fresh" in FAULTS:
            batches = iter(loader)  # starting again
        tokens, _ = next(batches)
        hidden = model(tokens)
        loss = hidden.square().mean()
        if "stray" in FAULTS:
            loss = critic(hidden).mean()  # judging
        if "rebuild" in FAULTS:
            judge = nn.Linear(WIDTH, 200_000)  # rebuilding
            judge(hidden[0, 0].detach())
        if "tiny" in FAULTS:
            loss = sum((row * row).mean() for row in hidden.reshape(-1, 16))  # looping
        optimizer.zero_grad()
        loss.backward()  # going back
        optimizer.step()
        if "python" in FAULTS:
            burn(40)
        if "collect" in FAULTS:
            gc.collect()  # collecting
        if "graph" in FAULTS:
            total += loss  # summing
            meters.get("loss").add_(loss)  # metering
        if "hoard" in FAULTS:
            outputs.append(bytes([1]) * 500_000)  # hoarding
        if "history" in FAULTS:
            history.append(loss.item())  # remembering
            time.sleep(0.003 * len(history))
        for _ in range(60 * ("gathers" in FAULTS)):
            dist.all_reduce(loss.detach())  # reducing


train()
