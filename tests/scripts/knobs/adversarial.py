"""Two models with an optimizer each, fed by an IterableDataset that does not shard by worker."""

import torch
import torch.distributed as dist
import toy
from torch.nn.functional import softplus
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, IterableDataset


class Stream(IterableDataset):
    def __init__(self, rank, ranks):
        self.points = toy.Points(256).inputs[rank::ranks]

    def __iter__(self):
        return iter(self.points)


rank = toy.start()
maker = DistributedDataParallel(toy.Network(outputs=toy.FEATURES))
judge = DistributedDataParallel(toy.Network(outputs=1))
maker_optimizer, judge_optimizer = (torch.optim.SGD(m.parameters(), 0.05) for m in (maker, judge))

for step, real in enumerate(DataLoader(Stream(rank, dist.get_world_size()), 16)):
    if step == 1:
        toy.save(maker.module, maker_optimizer)
    seeds = torch.randn(len(real), toy.FEATURES)
    judge_optimizer.zero_grad()
    softplus(-judge(real)).mean().backward()
    with torch.no_grad():
        fake = maker(seeds)
    softplus(judge(fake)).mean().backward()
    judge_optimizer.step()

    maker_optimizer.zero_grad()
    softplus(-judge(maker(seeds))).mean().backward()
    maker_optimizer.step()
dist.destroy_process_group()
