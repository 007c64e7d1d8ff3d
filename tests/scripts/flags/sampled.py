"""A loop with no DataLoader, and flags parsed by hand. `accumulate` counts over all ranks.

It draws the next batch before each backward pass, and rank 0 evaluates with the same generators.
"""

import json
import os
import random
import sys

import numpy as np
import torch
import torch.distributed as dist
from torch import nn

batch_size, accumulate, steps, loss_scale = 2, 8, 40, 1
for word in sys.argv[1:]:
    if word.endswith(".json"):
        with open(word) as file:
            globals().update(json.load(file))
    else:
        name, value = word.removeprefix("--").split("=")
        globals()[name] = int(value)

dist.init_process_group("gloo")
assert accumulate % dist.get_world_size() == 0
accumulate //= dist.get_world_size()
torch.manual_seed(0)
table = torch.randn(256, 6)
network = nn.Sequential(nn.Linear(6, 16), nn.Dropout(0.1), nn.Tanh(), nn.Linear(16, 1))
model = nn.parallel.DistributedDataParallel(network)
seed = 1 + int(os.environ["RANK"])
for seeding in (torch.manual_seed, np.random.seed, random.seed):
    seeding(seed)
generator = np.random.default_rng(seed)
optimizer = torch.optim.SGD(model.parameters(), 0.05)


def get_batch():
    rows = table[torch.randint(len(table), (batch_size,))]
    rows += table[np.random.randint(len(table), size=batch_size)]
    rows += table[generator.integers(len(table), size=batch_size)]
    rows += table[[random.randrange(len(table)) for _ in range(batch_size)]]
    return rows + torch.randn(batch_size, 6), rows[:, :1] + torch.randn(batch_size, 1)


inputs, targets = get_batch()
for step in range(steps):
    if step % 3 == 0 and dist.get_rank() == 0:
        network.eval()
        held_out = get_batch()
        with torch.no_grad():
            network(held_out[0])
        network.train()
    for _ in range(accumulate):
        loss = nn.functional.mse_loss(model(inputs), targets) * loss_scale / accumulate
        inputs, targets = get_batch()
        loss.backward()
    optimizer.step()
    optimizer.zero_grad()
print("REPORT", json.dumps({"rows": len(inputs), "passes": accumulate}), flush=True)
dist.destroy_process_group()
