"""An untuned DDP script, for torchrun. All its ranks use the first GPU."""

import argparse
import itertools
import json
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.utils.data import DataLoader, Dataset, DistributedSampler

# Only the first few classes occur, which any model soon learns.
CLASSES, USED_CLASSES = 4096, 16


class Samples(Dataset):
    def __init__(self, model, size):
        self.model, self.size = model, size

    def __len__(self):
        return 1 << 17

    def __getitem__(self, index):
        generator = torch.Generator().manual_seed(index)
        if self.model == "convolutional":
            return torch.rand(3, self.size, self.size, generator=generator), index % USED_CLASSES
        tokens = torch.randint(USED_CLASSES, (self.size + 1,), generator=generator)
        return tokens[:-1], tokens[1:]


class Attention(nn.Module):
    def __init__(self, width, dropout):
        super().__init__()
        self.heads = max(width // 64, 1)
        self.qkv = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 3 * width))
        self.out = nn.Linear(width, width)
        up, down = nn.Linear(width, 4 * width), nn.Linear(4 * width, width)
        self.feed_forward = nn.Sequential(nn.LayerNorm(width), up, nn.GELU(), down)
        self.dropout = nn.Dropout(dropout)

    def forward(self, x):
        qkv = self.qkv(x).unflatten(-1, (3, self.heads, -1)).permute(2, 0, 3, 1, 4)
        attended = F.scaled_dot_product_attention(*qkv.unbind(), is_causal=True)
        x = x + self.out(attended.transpose(1, 2).flatten(2))
        return x + self.dropout(self.feed_forward(x))


def build(model, width, depth, dropout=0.0):
    """A stem, the blocks and a head."""
    if model == "transformer":
        stem, head = nn.Embedding(CLASSES, width), [nn.LayerNorm(width)]
        blocks = [Attention(width, dropout) for _ in range(depth)]
    else:
        stem = nn.Conv2d(3, width, 3, stride=2, padding=1)
        head = [nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(dropout)]
        blocks = [
            nn.Sequential(nn.Conv2d(width, width, 3, padding=1), nn.GroupNorm(8, width), nn.GELU())
            for _ in range(depth)
        ]
    return nn.Sequential(stem, nn.Sequential(*blocks), *head, nn.Linear(width, CLASSES))


def loss_of(model, batch, device):
    inputs, targets = (tensor.to(device) for tensor in batch)
    return F.cross_entropy(model(inputs).flatten(0, -2), targets.flatten())


def parse_args():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=["transformer", "convolutional"], required=True)
    parser.add_argument("--device", choices=["cuda", "cpu"], required=True)
    parser.add_argument("--backend", default="gloo")
    for name in ("--width", "--depth", "--batch-size"):
        parser.add_argument(name, type=int, required=True)
    parser.add_argument("--size", type=int, required=True, help="tokens, or an image's side")
    parser.add_argument("--accumulate", type=int, default=2)
    parser.add_argument("--steps", type=int, default=100_000)
    parser.add_argument("--dropout", type=float, default=0.0)
    parser.add_argument("--fsdp2", action="store_true")
    parser.add_argument("--leak", action="store_true", help="keep 4 MiB on the device each step")
    parser.add_argument("--free-gib", type=int, help="fill the GPU but for this much")
    return parser.parse_args()


def endless(loader):
    for epoch in itertools.count():
        loader.sampler.set_epoch(epoch)
        yield from loader


def main():
    args = parse_args()
    if args.device == "cuda":
        torch.cuda.set_device(0)
    dist.init_process_group(args.backend)
    kept = []
    if args.free_gib and args.device == "cuda":
        size = torch.cuda.mem_get_info()[0] - (args.free_gib << 30)
        kept.append(torch.empty(size, dtype=torch.uint8, device="cuda"))
    torch.manual_seed(0)
    model = build(args.model, args.width, args.depth, args.dropout).to(args.device)
    if args.fsdp2:
        from torch.distributed.fsdp import fully_shard

        for part in (*model[1], model):
            fully_shard(part)
    else:
        model = nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    samples = Samples(args.model, args.size)
    batches = endless(DataLoader(samples, args.batch_size, sampler=DistributedSampler(samples)))

    # The host waits for the device only at these steps. The second half is timed.
    losses, times, half = [], [], args.steps // 2
    for step in range(1, args.steps + 1):
        for _ in range(args.accumulate):
            loss = loss_of(model, next(batches), args.device)
            (loss / args.accumulate).backward()
        nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if args.leak:
            kept.append(torch.ones(1 << 20, device=args.device))
        if step in (1, half, args.steps):
            losses.append(loss.item())
            times.append(time.perf_counter())
    if dist.get_rank() == 0:
        step_ms = 1e3 * (times[-1] - times[-2]) / (args.steps - half)
        print(json.dumps({"step_ms": step_ms, "first_loss": losses[0], "last_loss": losses[-1]}))
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
