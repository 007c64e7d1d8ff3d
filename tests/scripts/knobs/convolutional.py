"""A convolution, and then a feed-forward pair."""

import torch
import torch.distributed as dist
import toy
from torch import nn
from torch.nn.parallel import DistributedDataParallel

toy.start()
pair = nn.Sequential(nn.Linear(24, 96), nn.GELU(), nn.Linear(96, 24))
picture = nn.Sequential(nn.Unflatten(1, (3, 2, 2)), nn.Conv2d(3, 6, 3, padding=1), nn.Flatten())
network = nn.Sequential(picture, pair, nn.LayerNorm(24), nn.Linear(24, toy.CLASSES))
model = DistributedDataParallel(network)
optimizer = torch.optim.SGD(model.parameters(), 0.1, momentum=0.9)
for step, batch in enumerate(toy.loader_of(toy.Points())):
    optimizer.zero_grad()
    toy.loss_of(model, batch).backward()
    optimizer.step()
    if step == 2:
        toy.save(network, optimizer)
dist.destroy_process_group()
