"""An ordinary DDP script. Each name in `--habits` adds something that such scripts do.

Rank 0 evaluates and saves alone. What it has observed goes into the checkpoint, under `seen`.
"""

import argparse
import contextlib
import copy
import os

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

WORDS, WIDTH = 11, 10


class Block(nn.Module):
    def __init__(self):
        super().__init__()
        self.norm = nn.LayerNorm(WIDTH)
        self.up, self.down = nn.Linear(WIDTH, 15), nn.Linear(15, WIDTH)

    def forward(self, hidden):
        return self.down(torch.tanh(self.up(self.norm(hidden))))


class Tagger(nn.Module):
    def __init__(self, habits):
        super().__init__()
        self.recompute = "recompute" in habits
        self.words = nn.Embedding(WORDS, WIDTH)
        self.blocks = nn.ModuleList(Block() for _ in range(3))
        self.gate = nn.Linear(WIDTH, 1)  # Its one row leaves other ranks an empty shard.
        self.head = nn.Linear(WIDTH, WORDS, bias=False)
        self.head.weight = self.words.weight
        self.temperature = nn.Parameter(torch.tensor(0.5))
        self.blocks[1].up.requires_grad_(False)
        self.spare = nn.Linear(WIDTH, WIDTH) if "find_unused" in habits else None
        self.norm = nn.BatchNorm1d(5) if "batch_norm" in habits else nn.Identity()

    def forward(self, words):
        hidden = self.words(words)
        for block in self.blocks:
            if self.recompute:
                change = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=False)
            else:
                change = block(hidden)
            change += hidden  # In place, on what may be a view.
            hidden = change
        hidden = self.norm(hidden)
        return self.head(hidden * self.gate(hidden).sigmoid()) * self.temperature

    def embed(self, words):
        return self.blocks[0](self.words(words)) @ self.head.weight.T


def loss_of(model, seed, device):
    words = torch.randint(WORDS, (4, 6), generator=torch.Generator().manual_seed(seed)).to(device)
    return nn.functional.cross_entropy(model(words[:, :-1]).flatten(0, 1), words[:, 1:].flatten())


def parse_args():
    parser = argparse.ArgumentParser()
    parser.add_argument("save")
    parser.add_argument("--steps", type=int, default=4)
    parser.add_argument("--habits", default="")
    parser.add_argument("--optimizer", default="AdamW")
    parser.add_argument("--resume")
    parser.add_argument("--device", default="cpu")
    return parser.parse_args()


def main():
    args = parse_args()
    habits, device = args.habits.split(","), torch.device(args.device)
    rank = int(os.environ["RANK"])
    if "nccl" in habits:
        torch.cuda.set_device(rank)
    if "default_device" in habits:
        torch.set_default_device(device)
    dist.init_process_group("nccl" if "nccl" in habits else "gloo")
    torch.manual_seed(rank)
    network = Tagger(habits).to(device)
    parameters = list(network.parameters())
    early = network.state_dict()
    groups = [
        {"params": [p for p in parameters if p.dim() > 1]},
        {"params": [p for p in parameters if p.dim() <= 1], "lr": 0.003},
    ]
    options = {"find_unused_parameters": "find_unused" in habits}
    model = DistributedDataParallel(network, **options) if "wrap_first" in habits else None
    optimizer = getattr(torch.optim, args.optimizer)(groups, lr=0.01)
    schedule = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.9)
    scaler = torch.amp.GradScaler(device.type, enabled="scaler" in habits)
    first, seen = 0, {}
    if args.resume:
        loaded = torch.load(args.resume)
        network.load_state_dict(loaded["model"])
        optimizer.load_state_dict(loaded["optimizer"])
        schedule.load_state_dict(loaded["schedule"])
        first = schedule.last_epoch
    model = model or DistributedDataParallel(network, **options)
    assert isinstance(model, DistributedDataParallel)
    assert type(model.module) is Tagger
    model.to(device)
    average = copy.deepcopy(model.module).requires_grad_(False)
    live = network.state_dict()
    trained = torch.compile(model, backend="eager") if "compile" in habits else model

    def gradients(step):
        for part in range(2):
            with contextlib.nullcontext() if part or "sync" in habits else model.no_sync():
                loss = loss_of(trained, 100 * step + 10 * rank + part, device) / 2
                if not part:
                    model.zero_grad(set_to_none=step % 2 == 0)
                scaler.scale(loss).backward()
        if "scaler" in habits and step == 1:
            network.words.weight.grad[0, 0] = float("inf")
        scaler.unscale_(optimizer)
        if "own_clipping" in habits:
            norm = sum(p.grad.norm().item() ** 2 for p in parameters if p.grad is not None) ** 0.5
            for parameter in model.parameters():
                if parameter.grad is not None:
                    parameter.grad.data.mul_(min(1, 0.5 / norm))
        elif "two_call_clipping" in habits:
            if rank == 0:
                alone = nn.utils.get_total_norm(p.grad for p in parameters if p.grad is not None)
                seen[f"logged {step}"] = float(alone)
            norm = nn.utils.get_total_norm([p.grad for p in parameters if p.grad is not None])
            nn.utils.clip_grads_with_norm_(parameters, max_norm=0.5, total_norm=norm)
        else:
            norm = nn.utils.clip_grad_norm_(parameters, 0.5)
        if rank == 0 and float(norm) < float("inf"):
            seen[f"norm {step}"] = float(norm)
            seen[f"gradient {step}"] = network.blocks[0].up.weight.grad.abs().max().item()
        return loss

    for step in range(first, args.steps):
        if "closure" in habits:
            seen[f"loss {step}"] = optimizer.step(lambda step=step: gradients(step)).item()
        else:
            gradients(step)
            scaler.step(optimizer)
            scaler.update()
        schedule.step()
        if "clamp" in habits:
            network.blocks[2].down.weight.data.clamp_(-0.2, 0.2)
        if rank == 0 and "average" in habits:
            with torch.no_grad():
                for kept, current in zip(average.parameters(), model.parameters(), strict=True):
                    kept.lerp_(current, 0.5)
        if rank == 0 and step % 2:
            seen |= evaluate(network, average, step, device)
        if "barrier" in habits:
            dist.barrier()
    dist.destroy_process_group()
    if rank == 0:
        state = {"model": network.state_dict(), "optimizer": optimizer.state_dict()}
        seen["kept"] = [each["words.weight"].sum().item() for each in (early, live)]
        torch.save({**state, "schedule": schedule.state_dict(), "seen": seen}, args.save)
    return model


def evaluate(network, average, step, device):
    network.eval()
    seen = {f"with gradients {step}": loss_of(network, 0, device).item()}
    with torch.inference_mode():
        seen[f"embedding {step}"] = network.embed(torch.arange(3, device=device)).sum().item()
    own = copy.deepcopy(network.state_dict())
    network.load_state_dict(average.state_dict())
    with torch.no_grad():
        seen[f"average {step}"] = loss_of(network, 0, device).item()
    network.load_state_dict(own)
    network.train()
    return seen


if __name__ == "__main__":
    # Freeing DDP's gloo group just after a collective can hang.
    kept = main()
