"""One process, with neither DDP, a DataLoader nor flags."""

import torch
import toy

torch.manual_seed(0)
points = toy.Points().inputs
network = toy.Network()
optimizer = torch.optim.Adam(network.parameters())
for step in range(8):
    if step == 3:
        toy.save(network, optimizer)
    batch = points[torch.randint(len(points), (16,))]
    toy.loss_of(network, (batch, batch[:, : toy.CLASSES].argmax(1))).backward()
    optimizer.step()
    optimizer.zero_grad()
