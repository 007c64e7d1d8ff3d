"""Deals each global batch so that all ranks take as long over it, and keeps the update the same."""

import copy
import itertools
import zlib
from abc import abstractmethod
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from functools import cached_property
from typing import Any, Literal

import torch
import torch.distributed as dist
from torch.utils.data import BatchSampler, DistributedSampler

from ...probes.runtime.clock import Mark, clock_for, seconds_of
from ...probes.runtime.private import after_backward
from .. import batch_splits
from ..batch_splits import BySpeed, ByTokens, Extent, Split
from .exchange import Exchange
from .lengths import extent_of, load, stand_in
from .loss_terms import Scale, Term, Unbalanceable, Weight, share_of, terms_of, weigh, weights_for

__all__ = ["BalancedBatchSampler", "Unbalanceable"]

By = Literal["speed", "tokens"]

# The loss is read in the first steps although nothing has moved, so that a refusal comes early.
FIRST_STEPS = 3
ONE_RANK = "a single rank has nobody to share its batch with"
ONE_SAMPLE = "a batch of one sample cannot be split otherwise"
_numbers = itertools.count()


def unfit(batches: Any) -> str | None:
    """Why one rank cannot tell from this batch sampler what the others get."""
    if getattr(type(batches), "__iter__", None) is not BatchSampler.__iter__:
        return "the batches do not come from torch's own BatchSampler"
    sampler = batches.sampler
    if type(sampler).__iter__ is not DistributedSampler.__iter__:
        return f"the samples come from a {type(sampler).__name__}, not torch's DistributedSampler"
    if not dist.is_initialized() or dist.get_world_size() == 1:
        return ONE_RANK
    if (sampler.rank, sampler.num_replicas) != (dist.get_rank(), dist.get_world_size()):
        return "the DistributedSampler does not span all the ranks"
    return ONE_SAMPLE if batches.batch_size < 2 else None


@dataclass
class BatchAssignment:
    """One global batch, and how it was split."""

    source: "Pass"
    position: int
    # This rank's samples.
    indices: list[int]
    # None if every rank has its own.
    moved: Split | None = None
    # Whether all ranks' own batches have the usual size, where a sampler does not promise that.
    even: bool = True
    # Why it must not be trained on.
    refusal: str | None = None

    @cached_property
    def everyones(self) -> list[int]:
        return self.source.global_batch(self)

    @cached_property
    def split(self) -> Split:
        return self.moved or batch_splits.plain(len(self.everyones), dist.get_world_size())


class Pass(Iterator[list[int]]):
    """One pass over a batch sampler. It is left as it is until one of its batches is trained on."""

    batch_size: int

    def __init__(self, batches: Any, dataset: Any, own: Iterator[Any]) -> None:
        self.dataset = dataset
        self.balancer: Balancer | None = None
        # Workers are sent their batches long before the script gets them, in the same order.
        self.dealt: deque[BatchAssignment] = deque()
        self.drawn = 0
        self._batches, self._own = batches, own

    def __next__(self) -> list[int]:
        deal = BatchAssignment(self, self.drawn, self.draw())
        if self.balancer and (split := self.split(deal)):
            places = split[dist.get_rank()]
            deal.moved, deal.indices = split, [deal.everyones[place] for place in places]
        self.drawn += 1
        self.dealt.append(deal)
        return deal.indices

    def split(self, deal: BatchAssignment) -> Split | None:
        assert self.balancer is not None
        return self.balancer.split(deal)

    @abstractmethod
    def draw(self) -> list[int]:
        """This rank's own next batch."""

    @abstractmethod
    def global_batch(self, deal: BatchAssignment) -> list[int]:
        """All ranks' own samples, by turns."""

    @abstractmethod
    def to_measure(self, deal: BatchAssignment) -> list[int]:
        """The samples whose lengths this rank should share as it trains on that batch."""


class DistributedPass(Pass):
    """Over torch's DistributedSampler, whose order every rank can work out by itself."""

    def __init__(self, batches: Any, dataset: Any, own: Iterator[Any]) -> None:
        super().__init__(batches, dataset, own)
        self.batch_size = batches.batch_size

    def draw(self) -> list[int]:
        if not self.drawn:
            # As it is now, whatever epoch the script sets later.
            self._sampler = copy.copy(self._batches.sampler)
        indices: list[int] = next(self._own)
        return indices

    def global_batch(self, deal: BatchAssignment) -> list[int]:
        return self._batch_at(deal.position)

    def to_measure(self, deal: BatchAssignment) -> list[int]:
        """Its own share of the batches that are about to be dealt."""
        coming = range(self.drawn, 2 * self.drawn - deal.position)
        rank, ranks = self._sampler.rank, self._sampler.num_replicas
        batches = map(self._batch_at, (deal.position, *coming))
        return [index for batch in batches for index in batch[rank::ranks]]

    def _batch_at(self, position: int) -> list[int]:
        size: int = self.batch_size * self._sampler.num_replicas
        return self._order[position * size : (position + 1) * size].tolist()

    @cached_property
    def _order(self) -> torch.Tensor:
        # Ranks take turns at one list, which has the padding. A lone rank would get all of it.
        whole = copy.copy(self._sampler)
        whole.rank, whole.num_replicas, whole.num_samples = 0, 1, whole.total_size
        return torch.tensor(list(whole), device="cpu")


class Stopwatch:
    """Adds up a rank's own work, without its waits. On CUDA, by the device's clock."""

    def __init__(self, device: torch.device) -> None:
        self._clock = clock_for(device)
        self._spans: list[tuple[Mark, Mark]] = []
        self._since: Mark | None = None

    def start(self) -> None:
        self._since = self._since or self._clock.mark()

    def stop(self) -> bool:
        """Whether it was running."""
        since, self._since = self._since, None
        if since:
            self._spans.append((since, self._clock.mark()))
        return since is not None

    def ms(self) -> float:
        return sum(
            self._clock.device_ms(a, b) or (seconds_of(b) - seconds_of(a)) * 1e3
            for a, b in self._spans
        )


class Balancer:
    """What the ranks agree on. Each calls `before_backward` and `after_backward` for every batch.

    All hear the same messages at the same point of their loop, so all come to the same split.
    """

    def __init__(self, by: By, first: Pass, lengths: Sequence[int] | None = None) -> None:
        self._exchange = Exchange(f"balance/{next(_numbers)}")
        self._rank, self._ranks = self._exchange.rank, self._exchange.ranks
        self.batch_size, self.dataset = first.batch_size, first.dataset
        self.on_the_side = stand_in(self.dataset)
        # The most samples that this rank has memory for, and the most that it has had.
        self.limit = self.most_rows = self.batch_size
        self._limits = [self.limit] * self._ranks
        self.policy = BySpeed(self.limit, self._ranks) if by == "speed" else ByTokens(self._ranks)
        self._lengths = lengths
        self.extents: dict[int, Extent] = {}
        self.steps = 0
        # All ranks must set it at the same point. No batch that is drawn later is dealt anew.
        self.stopped = False
        self._timed: tuple[BatchAssignment, Stopwatch] | None = None
        # For each term: whether it is a mean over samples, once unequal batches have shown that.
        self._means: dict[tuple[str, ...], list[bool]] = {}
        self._counts_vary = False
        self._assumed: list[Weight] | None = None
        self._heard: list[Any] | None = None

    def split(self, deal: BatchAssignment) -> Split | None:
        if self.stopped:
            return None
        if isinstance(self.policy, BySpeed):
            sizes = self.policy.sizes
            whole = len(deal.indices) == self.batch_size
            return batch_splits.resized(sizes) if whole and min(sizes) < max(sizes) else None
        if not (samples := self._known(deal.everyones)):
            return None
        split = self.policy.split(samples, self._limits)
        return None if split == batch_splits.plain(len(samples), self._ranks) else split

    def before_backward(
        self, deal: BatchAssignment, loss: torch.Tensor, watch: Stopwatch, note: object = None
    ) -> list[Term]:
        """Weigh the loss's gradient. Return its terms, if they had to be read."""
        deal.source.balancer = self
        reads = deal.moved is not None or self.steps < FIRST_STEPS
        watch.stop()
        terms = terms_of(loss, len(deal.indices)) if reads else []
        self._exchange.post(
            {
                "deal": zlib.crc32(repr((deal.everyones, deal.moved)).encode()),
                "scales": [term.scale for term in terms],
                # Of the batch before, which a device has had time to finish.
                "ms": self._timed and self._timed[1].ms(),
                "limit": self.limit,
                "extents": self.measure(deal.source.to_measure(deal)),
                "note": note,
            }
        )
        self._heard = self._assumed = None
        if deal.moved:
            means = self._means.get(tuple(term.scale.kind for term in terms))
            if means is None or any(term.varies for term in terms):
                weights = self._listen(deal)
            else:
                # Waiting here would hold up a rank that is fast in only one of the two passes.
                share = share_of(deal.moved, self._rank)
                weights = self._assumed = [share if mean else 1.0 for mean in means]
            for term, weight in zip(terms, weights, strict=True):
                weigh(term, weight)
        watch.start()
        return terms

    def after_backward(self, deal: BatchAssignment, watch: Stopwatch) -> list[Any]:
        """Raise before an update that would be wrong. Return each rank's note."""
        if self._heard is None:
            weights = self._listen(deal)
            if self._assumed not in (None, weights):
                raise Unbalanceable("the loss no longer weighs its samples as it did at first")
        assert self._heard is not None
        self._limits = [message["limit"] for message in self._heard]
        for message in self._heard:
            self.extents.update((index, Extent(*rest)) for index, *rest in message["extents"])
        if self._timed and self._timed[0].even:
            self._observe(self._timed[0], [message["ms"] for message in self._heard])
        self._timed = deal, watch
        if deal.moved:
            self.most_rows = max(self.most_rows, len(deal.indices))
        self.steps += 1
        return [message["note"] for message in self._heard]

    def _listen(self, deal: BatchAssignment) -> list[Weight]:
        heard = self._heard = self._exchange.collect()
        if len({message["deal"] for message in heard}) > 1:
            raise Unbalanceable(
                "the ranks do not share one global batch: their samplers' seeds, epochs or "
                "sizes differ, or how far their loaders read ahead"
            )
        scales = [[Scale(*each) for each in message["scales"]] for message in heard]
        weights = weights_for(scales, deal.split, self._rank)
        kinds = tuple(scale.kind for scale in scales[0])
        if any(isinstance(weight, list) for weight in weights):
            self._means.pop(kinds, None)
            self._counts_vary = True
        elif share_of(deal.split, self._rank) != 1 and not self._counts_vary:
            self._means[kinds] = [weight != 1 for weight in weights]
        return weights

    def _observe(self, deal: BatchAssignment, ms: list[float]) -> None:
        if isinstance(self.policy, BySpeed):
            self.policy.observe(ms, list(map(len, deal.split)), self._limits)
        elif samples := self._known(deal.everyones):
            self.policy.observe(ms, [[samples[p] for p in places] for places in deal.split])

    def _known(self, indices: list[int]) -> list[Extent] | None:
        if self._lengths is not None:
            return [Extent(*[int(self._lengths[index])] * 2) for index in indices]
        known = [self.extents[index] for index in indices if index in self.extents]
        return known if len(known) == len(indices) else None

    def measure(self, indices: list[int]) -> list[tuple[int, int, int]]:
        """Each index whose length is needed and not yet known, with its `Extent`."""
        if isinstance(self.policy, BySpeed) or self._lengths is not None or self.stopped:
            return []
        new = [index for index in indices if index not in self.extents]
        samples = load(self.on_the_side, new) if new else []
        return [(index, *extent_of(sample)) for index, sample in zip(new, samples, strict=True)]


class BalancedBatchSampler:
    """Takes the place of a DataLoader's `sampler`, `batch_size` and `drop_last` under DDP.

        batches = BalancedBatchSampler(DistributedSampler(dataset), 32, by="speed")
        for inputs, labels in DataLoader(dataset, batch_sampler=batches):
            backward = batches.begin(device)
            backward(cross_entropy(model(inputs), labels))

    Each global batch holds the samples that it would have held, and its gradient is the same,
    provided that a sample's own loss depends neither on the rest of its batch nor on padding.

    `max_batch` is the most samples that this rank has memory for, by default half as many again.
    Without `lengths`, `by="tokens"` loads each sample once more to measure it.
    """

    def __init__(
        self,
        sampler: DistributedSampler[Any],
        batch_size: int,
        drop_last: bool = False,
        *,
        by: By = "speed",
        lengths: Sequence[int] | None = None,
        max_batch: int | None = None,
    ) -> None:
        self.sampler, self._batches = sampler, BatchSampler(sampler, batch_size, drop_last)
        if by not in ("speed", "tokens"):
            raise ValueError(f"`by` must be speed or tokens, not {by!r}")
        if max_batch is not None and max_batch < batch_size:
            raise ValueError("`max_batch` must be at least `batch_size`")
        if reason := unfit(self._batches):
            raise Unbalanceable(reason)
        self._pass = DistributedPass(self._batches, sampler.dataset, iter(()))
        self._balancer = Balancer(by, self._pass, lengths)
        self._balancer.limit = max_batch or batch_size * 3 // 2

    def __len__(self) -> int:
        return len(self._batches)

    def __iter__(self) -> Iterator[list[int]]:
        self._pass = DistributedPass(self._batches, self.sampler.dataset, iter(self._batches))
        return self._pass

    def begin(self, device: torch.device | str = "cpu") -> Callable[[torch.Tensor], None]:
        """Call once for each batch, before its forward pass. Return what runs its backward pass."""
        if not self._pass.dealt:
            raise RuntimeError("`begin` was called more often than the loader has given a batch")
        deal, watch = self._pass.dealt.popleft(), Stopwatch(torch.device(device))
        watch.start()

        def backward(loss: torch.Tensor) -> None:
            self._balancer.before_backward(deal, loss, watch)
            # Queued as the pass starts, so the clock stops before DDP waits for other ranks.
            loss.register_hook(lambda _: after_backward(watch.stop))  # type: ignore[arg-type]
            torch.autograd.backward(loss)
            self._balancer.after_backward(deal, watch)

        return backward
