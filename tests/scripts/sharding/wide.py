"""Eight square layers. Each rank ends by printing its live tensors, in units of the model."""

import gc
import json

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel


def live():
    # A gloo thread lets go of its last buffer a moment after the collective has ended.
    counts = []
    for _ in range(3):
        dist.barrier()
        counts.append(count())
    return min(counts)


def count():
    tensors = (each for each in gc.get_objects() if type(each) in (torch.Tensor, nn.Parameter))
    sizes = {each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in tensors}
    return sum(sizes.values()) / (8 * (256 * 256 + 256) * 4)


dist.init_process_group("gloo")
model = DistributedDataParallel(nn.Sequential(*(nn.Linear(256, 256) for _ in range(8))))
optimizer = torch.optim.AdamW(model.parameters())
seen = {}
for step in range(5):
    optimizer.zero_grad()
    loss = model(torch.ones(1, 256)).sum()
    if step == 4:
        seen["after forward"] = live()
    loss.backward()
    optimizer.step()
    if step == 3 and dist.get_rank() == 0:
        with torch.no_grad():
            model.module(torch.ones(1, 256))
        torch.save([model.state_dict(), optimizer.state_dict()], "wide.pt")
seen["between steps"] = live()
print(json.dumps(seen))
