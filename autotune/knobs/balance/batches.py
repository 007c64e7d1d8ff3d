"""Puts a `Pass` behind every loader that could be balanced, and tells which batch is trained on."""

import contextlib
from collections import deque
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import Any
from weakref import WeakKeyDictionary

import torch
import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset

from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.ranks import distributed
from ...probes.runtime.tensors import tensors_in
from ...remedies.balance.exchange import Exchange
from ...remedies.balance.sampler import (
    ONE_RANK,
    BatchAssignment,
    DistributedPass,
    Pass,
    Stopwatch,
    Unbalanceable,
    unfit,
)
from ..common import private
from .any_sampler import GatheredPass
from .constants import ITERABLE

_MOST_WAITING = 4096
_ELEMENTS_KEPT = 1024


@dataclass(eq=False)
class Batch:
    """One that the script has been given."""

    # With a `deal` of None: why its loader is left alone.
    deal: BatchAssignment | None
    refusal: str | None
    iterator_id: int
    collate: Callable[[list[Any]], Any]
    opening: torch.Tensor | None
    watch: Stopwatch
    # Whether it was fetched under `no_grad`, or a model was next called that way.
    evaluated: bool


class _Passes:
    def __init__(self, batches: Any, new_pass: Callable[[Iterator[Any]], Pass]) -> None:
        self._batches, self._new_pass = batches, new_pass

    def __iter__(self) -> Pass:
        return self._new_pass(iter(self._batches))

    def __len__(self) -> int:
        return len(self._batches)


class Batches:
    def __init__(self, runtime: Runtime) -> None:
        self.device = torch.device("cpu")
        # Those that were fetched since the last backward pass.
        self.fresh: deque[Batch] = deque(maxlen=_MOST_WAITING)
        self._waiting: deque[Batch] = deque(maxlen=_MOST_WAITING)
        self._loaders: WeakKeyDictionary[object, tuple[str | None, Any, bool]] = WeakKeyDictionary()
        self._watch = Stopwatch(self.device)
        seams.ITERATOR_INIT.wrap(runtime.patcher, self._starting)
        runtime.subscribe(["data"], self._fetching, self._fetched)
        runtime.subscribe(["inference"], self._inference)

    def _starting(
        self, original: Callable[..., None], iterator: Any, loader: DataLoader[Any]
    ) -> None:
        original(iterator, loader)
        refusal = _refusal(loader, iterator)
        self._loaders[iterator] = refusal, loader.collate_fn, bool(loader.num_workers)
        if refusal:
            return
        batches = private.batch_sampler_of(iterator)
        new_pass = partial(self._new_pass, batches, loader.dataset)
        # It goes on from torch's iterator: asking for another may shuffle a sampler again.
        current = new_pass(private.current_pass(iterator))
        private.draw_from(iterator, _Passes(batches, new_pass), current)

    def _new_pass(self, batches: Any, dataset: Any, own: Iterator[Any]) -> Pass:
        if unfit(batches):
            return GatheredPass(batches, dataset, own, self.gather, self._off_the_clock)
        return DistributedPass(batches, dataset, own)

    def gather(self, message: object) -> list[Any]:
        """Every rank's message, once all have sent theirs."""
        self._exchange.post(message)
        return self._exchange.collect()

    @cached_property
    def _exchange(self) -> Exchange:
        return Exchange("balance/batches")

    @contextlib.contextmanager
    def _off_the_clock(self) -> Iterator[None]:
        """A rank that waits for a slower one must not look slow itself."""
        running = self._watch.stop()
        yield
        if running:
            self._watch.start()

    def _fetching(self, call: Call) -> None:
        self._watch = Stopwatch(self.device)
        # A wait for workers is for a batch that was dealt long ago, and says little about this one.
        if call.args[0] in self._loaders and not self._loaders[call.args[0]][2]:
            self._watch.start()

    def _fetched(self, call: Call) -> None:
        if call.label != "next" or (iterator := call.args[0]) not in self._loaders:
            return
        self._watch.stop()
        refusal, collate, _ = self._loaders[iterator]
        # Also where loading failed: the script may go on to the next batch.
        dealt = None if refusal else private.current_pass(iterator).dealt
        deal = dealt.popleft() if dealt else None
        if call.returned:
            largest = max(tensors_in(call.result), key=torch.numel, default=None)
            opening = None if largest is None else _opening(largest)
            unlearned = not torch.is_grad_enabled()
            batch = Batch(deal, refusal, id(iterator), collate, opening, self._watch, unlearned)
            self._waiting.append(batch)
            self.fresh.append(batch)

    def _inference(self, call: Call) -> None:
        if self.fresh:
            self.fresh[-1].evaluated = True

    def take(self, inputs: object, last: Batch | None) -> Batch | None:
        """The batch that a model is being called on with gradients, which may be `last` again.

        A script may read ahead, skip batches, or evaluate between fetching one and using it.
        """
        waiting = list(self._waiting)
        # A training batch may go through a frozen model first.
        likely = [each for each in waiting if not each.evaluated or _trains(each)]
        likely = likely or [each for each in waiting[-1:] if each in self.fresh]
        if not likely:
            return last
        alone = [each for each in likely if each.iterator_id == likely[-1].iterator_id]
        evident = alone[0] if len(alone) == 1 and alone[0] in self.fresh else None
        found = evident if len(likely) == 1 else None
        found = found or _holding(inputs, [*likely, *waiting, last]) or evident
        if found is None and any(each.deal for each in likely):
            raise Unbalanceable(
                "the script fetches batches ahead and alters them, so that it cannot be told "
                "which one the model is given"
            )
        found = found or likely[0]
        if found is not last:
            while self._waiting.popleft() is not found:
                pass
        return found


def _refusal(loader: DataLoader[Any], iterator: object) -> str | None:
    if isinstance(loader.dataset, IterableDataset):
        return ITERABLE
    if loader.num_workers and not loader.in_order:
        return "with `in_order=False` the ranks' batches do not line up"
    if loader.batch_sampler is None:
        return "the dataset makes its own batches"
    if not private.is_stock(iterator) and unfit(loader.batch_sampler):
        # It may save its sampler's state, which ours would hide.
        return f"its loader has an iterator of its own, {type(iterator).__name__}"
    return None if distributed() and dist.get_world_size() > 1 else ONE_RANK


def _trains(batch: Batch) -> bool:
    return batch.deal is not None and batch.deal.source.balancer is not None


def _opening(tensor: torch.Tensor) -> torch.Tensor | None:
    """The start of its first row, which a move to a device or a shift of targets leaves alone."""
    if tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return None
    row = tensor[0] if tensor.dim() > 1 else tensor
    return row.detach().reshape(-1)[:_ELEMENTS_KEPT].clone()


def _holding(inputs: object, batches: list[Batch | None]) -> Batch | None:
    openings = [each.cpu() for each in map(_opening, tensors_in(inputs)) if each is not None]
    for batch in batches:
        if batch is None or batch.opening is None:
            continue
        for theirs in openings:
            ours, size = batch.opening.to(theirs), min(len(theirs), len(batch.opening))
            if len(ours) - size <= 1 and torch.equal(ours[:size], theirs[:size]):
                return batch
    return None
