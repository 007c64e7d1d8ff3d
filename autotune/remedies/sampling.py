"""Splits samples between ranks where a `DistributedSampler` cannot."""

from collections.abc import Iterable, Iterator
from typing import Any, TypeVar

import torch.distributed as dist
from torch.utils.data import IterableDataset, Sampler

Item = TypeVar("Item")


class _Share:
    def __init__(self, source: Iterable[Any], group: Any = None) -> None:
        self.source = source
        self.rank, self.ranks = dist.get_rank(group), dist.get_world_size(group)

    def __iter__(self) -> Iterator[Any]:
        # A last round that does not reach every rank is left out, or one would wait for ever.
        rounds = zip(*[iter(self.source)] * self.ranks, strict=False)
        return (items[self.rank] for items in rounds)

    def set_epoch(self, epoch: int) -> None:
        if set_epoch := getattr(self.source, "set_epoch", None):
            set_epoch(epoch)


class ShardedSampler(_Share, Sampler[Item]):
    """This rank's share of any sampler or batch sampler: every Nth of what it yields.

    The shares are disjoint as long as all ranks draw the same order, so give a random sampler a
    generator with the same seed on every rank.
    """

    def __len__(self) -> int:
        return len(self.source) // self.ranks  # type: ignore[arg-type]


class ShardedStream(_Share, IterableDataset[Item]):
    """This rank's share of an `IterableDataset` that is the same on every rank.

    Every rank still reads all of it. Where reading is the cost, split its files by rank instead.
    """
