"""A DDP script whose blocks are the feed-forward styles that its arguments name.

Ranks have batches of different sizes and lengths. Rank 0 saves each update's gradients.
"""

import contextlib
import sys

import torch
import torch.distributed as dist
from torch import nn
from torch.nn import functional as F
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

WIDTH, HIDDEN = 6, 14
SAVE, *WORDS = sys.argv[1:]
step = 0


class Plain(nn.Module):
    def __init__(self):
        super().__init__()
        self.a, self.b = nn.Linear(WIDTH, HIDDEN), nn.Linear(HIDDEN, WIDTH)

    def forward(self, x):
        return self.b(self.between(self.a(x)))

    def between(self, h):
        assert h.shape[-1] == HIDDEN
        return 0.5 * h * (1.0 + torch.tanh(0.8 * (h + 0.04 * torch.pow(h, 3.0))))


class Gated(nn.Module):
    def __init__(self):
        super().__init__()
        self.w1 = nn.Linear(WIDTH, HIDDEN + 2, bias=False)
        self.w2 = nn.Linear(HIDDEN + 2, WIDTH, bias=False)
        self.w3 = nn.Linear(WIDTH, HIDDEN + 2, bias=False)

    def forward(self, x):
        return self.w2(F.silu(self.w1(x)) * self.w3(x)).mul_(2)


class Dropped(nn.Sequential):
    def __init__(self):
        between = nn.ReLU(inplace=True), nn.Dropout(0.3)
        super().__init__(nn.Linear(WIDTH, HIDDEN), *between, nn.Linear(HIDDEN, WIDTH), nn.Dropout())


class Recomputed(Dropped):
    def forward(self, x):
        return checkpoint(super().forward, x, use_reentrant=False)


class Encoder(nn.TransformerEncoderLayer):
    def __init__(self):
        super().__init__(WIDTH, 2, HIDDEN, batch_first=True)


class Normed(Plain):
    def between(self, h):
        return h.softmax(-1)


class LoggedLater(Plain):
    def between(self, h):
        if step == 2:
            print(h.mean())
        return h.relu()


class ScaledByLength(Plain):
    def between(self, h):
        return h.relu() / h.shape[1]


class SkippedOnOneRank(Plain):
    def forward(self, x):
        return x if step == 2 and dist.get_rank() else super().forward(x)


class Clamped(Plain):
    def forward(self, x):
        self.a.weight.data.clamp_(-0.1, 0.1)
        return super().forward(x)


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.blocks = nn.ModuleList(globals()[word]() for word in WORDS if word[0].isupper())

    def forward(self, x):
        for block in self.blocks:
            x = x + block(x)
        return x


dist.init_process_group("nccl" if "nccl" in WORDS else "gloo")
rank = dist.get_rank()
device = torch.device("cuda", rank * ("nccl" in WORDS)) if "cuda" in WORDS else torch.device("cpu")
torch.manual_seed(rank)
network = Model().to(device)
if "by_hand" in WORDS:
    from autotune.remedies.tensor_parallel import TensorParallel, find_pairs

    split = TensorParallel(network, find_pairs(network, torch.ones(1, 2, WIDTH, device=device)))
groups = split.parameter_groups() if "by_hand" in WORDS else network.parameters()
optimizer = torch.optim.SGD(groups, lr=0.05, momentum=0.9)
model = DistributedDataParallel(network)
if "compile" in WORDS:
    model = torch.compile(model, backend="eager")
saved, inputs = {}, set()
narrowing = [m for m in network.modules() if isinstance(m, nn.Linear) and m.in_features > WIDTH]
for number, layer in enumerate(narrowing):
    layer.register_forward_pre_hook(lambda _, x, n=number: inputs.add((n, type(x[0]).__name__)))

for step in range(4):
    inputs.clear()
    for part in range(2):
        with contextlib.nullcontext() if part else model.no_sync():
            x = torch.randn(1 + (rank + step) % 3, 2 + (rank + part) % 2, WIDTH, device=device)
            model(x).square().mean().backward()
    if "by_hand" in WORDS:
        saved[f"norm {step}"] = split.clip_grad_norm_(1.0)
    else:
        if rank == 0:
            saved[f"gradients {step}"] = [p.grad.clone() for p in network.parameters()]
        saved[f"norm {step}"] = nn.utils.clip_grad_norm_(network.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()

saved["next draw"] = torch.rand(2, device=device)
saved["split"] = [kind != "Tensor" for _, kind in sorted(inputs)]
if "by_hand" in WORDS:
    saved["model"] = split.state_dict()
if rank == 0:
    torch.save({"model": saved.get("model") or network.state_dict(), **saved}, SAVE)
dist.barrier()
