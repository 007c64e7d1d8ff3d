"""Balances any batch sampler: ranks that cannot work out each other's batches tell each other."""

import itertools
import math
import operator
from collections.abc import Callable, Iterator, Sized
from contextlib import AbstractContextManager
from typing import Any, cast

from ...remedies.balance.sampler import FIRST_STEPS, ONE_SAMPLE, BatchAssignment, Pass
from ...remedies.batch_splits import Extent

_SAMPLES_SPREAD = 16
_UNEQUAL_EPOCHS = "the ranks have different numbers of batches"

# Returns every rank's message, once all have sent theirs.
Gather = Callable[[object], list[Any]]


class GatheredPass(Pass):
    """It never draws ahead of the loader, so a sampler's state and random draws stay as they are.

    Ranks meet once for each batch: as it is drawn or, before the pass is known to be for
    training, as it is trained on.
    """

    def __init__(
        self,
        batches: Any,
        dataset: Any,
        own: Iterator[Any],
        gather: Gather,
        off_the_clock: Callable[[], AbstractContextManager[None]],
    ) -> None:
        super().__init__(batches, dataset, own)
        self._gather, self._off_the_clock = gather, off_the_clock
        # The position at which some rank's sampler was heard to end.
        self._end = math.inf

    def draw(self) -> list[int]:
        try:
            indices = next(self._own)
        except StopIteration:
            # A rank that has one more batch is waiting to hear of ours.
            if self.balancer and self._end == math.inf:
                self._end = self.drawn
                self._gather(None)
            raise
        indices = indices if isinstance(indices, Sized) else list(indices)
        if not self.drawn:
            self.batch_size = len(indices)
        return cast(list[int], indices)

    def split(self, deal: BatchAssignment) -> list[list[int]] | None:
        with self._off_the_clock():
            everyones = deal.everyones
        return super().split(deal) if everyones and deal.even else None

    def global_batch(self, deal: BatchAssignment) -> list[int]:
        """Empty if the deal gets a refusal. That is raised only once its batch is trained on."""
        assert self.balancer is not None
        own = _whole_numbers(deal.indices)
        message = {
            "position": deal.position,
            "sizes": [_length(self._batches), _length(self.dataset)],
            "indices": own,
            "extents": self.balancer.measure(own or []),
        }
        heard: list[Any] = self._gather(message) if deal.position < self._end else [None]
        if None in heard:
            self._end = min(self._end, deal.position)
        deal.refusal = _UNEQUAL_EPOCHS if None in heard else self._refusal(deal, heard)
        if deal.refusal:
            return []
        for each in heard:
            self.balancer.extents.update((i, Extent(*rest)) for i, *rest in each["extents"])
        deal.even = all(len(each["indices"]) == self.batch_size for each in heard)
        rounds = itertools.zip_longest(*(each["indices"] for each in heard))
        return [index for each in rounds for index in each if index is not None]

    def to_measure(self, deal: BatchAssignment) -> list[int]:
        # One batch of equal lengths does not show that all samples have that length.
        return self.spread() if self.balancer and not self.balancer.steps else []

    def spread(self) -> list[int]:
        """Indices from all over the dataset."""
        length = _length(self.dataset) or 0
        return sorted({length * each // _SAMPLES_SPREAD for each in range(_SAMPLES_SPREAD)})

    def _refusal(self, deal: BatchAssignment, heard: list[Any]) -> str | None:
        assert self.balancer is not None
        batches, samples = zip(*(each["sizes"] for each in heard), strict=True)
        if any(each["indices"] is None for each in heard):
            return "the sampler's indices are not whole numbers"
        if len({each["position"] for each in heard}) > 1:
            return "the ranks' loaders do not read equally far ahead"
        if len(set(samples)) > 1:
            return "the ranks' datasets differ in length"
        if len(set(batches)) > 1:
            return _UNEQUAL_EPOCHS
        if self.balancer.steps >= FIRST_STEPS:
            return None
        sizes = {len(each["indices"]) for each in heard}
        last = deal.position + 1 == batches[0]
        if len(sizes) > 1 or not (last or sizes == {self.batch_size}):
            return "the batch sampler makes batches of different sizes"
        return ONE_SAMPLE if self.batch_size < 2 else None


def _whole_numbers(indices: Any) -> list[int] | None:
    try:
        return [operator.index(index) for index in indices]
    except TypeError:
        return None


def _length(value: Any) -> int | None:
    try:
        return len(value)
    except (TypeError, NotImplementedError):
        return None
