"""Drives a `Balancer` from an unmodified loop, and declines where samples may not move."""

import functools
import os
from collections.abc import Callable, Sequence
from typing import Any
from weakref import WeakKeyDictionary

import psutil
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ...errors import Declined
from ...probes import machine
from ...probes.runtime import cuda
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.tensors import tensors_in
from ...remedies.balance.lengths import load
from ...remedies.balance.loss_terms import Term, graph_from, terms_of
from ...remedies.balance.sampler import (
    FIRST_STEPS,
    Balancer,
    BatchAssignment,
    By,
    Stopwatch,
    Unbalanceable,
)
from ...remedies.batch_splits import MOST_GROWTH
from ..common import private
from ..common.fallback import fall_back
from ..common.models import Replicas, require_by_first_update
from ..common.values import NO_DDP, NO_LOADER
from . import independence
from .any_sampler import GatheredPass
from .batches import Batch, Batches
from .constants import KEY
from .independence import Collate, ModelCall, Part
from .loop_ops import Tape

# A first batch may happen to need no padding.
_MOST_AUDITS = 8
_SAMPLES_COMPARED = 2
_SHARE_OF_FREE_MEMORY = 0.7
_STEPS_TO_LOOK_AT_MEMORY = 64
_ABANDONED = "autotune: of an earlier batch"


def _declining(method: Callable[[Call], None]) -> Callable[[Call], None]:
    @functools.wraps(method)
    def subscriber(call: Call) -> None:
        try:
            method(call)
        except Unbalanceable as error:
            raise Declined(KEY, str(error)) from error

    return subscriber


class Balancing:
    def __init__(self, by: By, runtime: Runtime) -> None:
        self._by = by
        self._batches, self._replicas = Batches(runtime), Replicas()
        self._balancer: Balancer | None = None
        self._batch: Batch | None = None
        # Since the last backward pass: the calls of the model, and the latest batch at the first.
        self._calls: list[ModelCall] = []
        self._latest: Batch | None = None
        self._abandoned = self._paused = self._called = self._updated = False
        self._watch = Stopwatch(self._batches.device)
        self._other_iterators: set[int] = set()
        # For each model, the modes of its layers in which it has been tried.
        self._audited: WeakKeyDictionary[nn.Module, set[bytes]] = WeakKeyDictionary()
        self._stopped = False
        self._audits, self._padding_tried = 0, False
        self._shapes: set[tuple[torch.Size, ...]] = set()
        self._forms: set[tuple[str, ...]] = set()
        self._resting_bytes = 0
        runtime.subscribe(["forward"], _declining(self._forward), self._forward_ended)
        runtime.subscribe(
            ["backward"], _declining(self._backward), _declining(self._backward_ended)
        )
        runtime.subscribe(["comm"], _declining(self._comm), lambda call: self._resume())
        self._tape = Tape(runtime)
        runtime.on_gradients_ready(lambda: self._watch.stop())
        runtime.on_inner_backward(self._pause, self._resume)
        runtime.on_update(self._update)
        require_by_first_update(runtime, KEY, lambda: self._called, NO_DDP)
        require_by_first_update(runtime, KEY, lambda: self._balancer, NO_LOADER)

    @property
    def _deal(self) -> BatchAssignment | None:
        return self._batch.deal if self._batch else None

    def _forward(self, call: Call) -> None:
        if not (models := self._replicas.within(call.subject)):
            return
        model, inputs = models[0], (call.args[1:], call.kwargs)
        self._called = True
        device = self._batches.device = next(model.parameters()).device
        latest = self._batches.fresh[-1] if self._batches.fresh else None
        if not self._calls or latest is not self._latest:
            self._begin(inputs, device)
        self._latest = latest
        if self._deal:
            _check_replicas(models)
            autocasts = torch.is_autocast_enabled(device.type)
            autocast = torch.get_autocast_dtype(device.type) if autocasts else None
            direct = isinstance(private.uncompiled(call.subject), DistributedDataParallel)
            self._calls.append(
                ModelCall(model.module if direct else call.subject, inputs, autocast)
            )

    def _begin(self, inputs: object, device: torch.device) -> None:
        last, self._batch = self._batch, self._batches.take(inputs, self._batch)
        if self._calls and self._batch is last:
            return
        for each in self._calls:
            for edge in each.outputs.values():
                edge.node.metadata[_ABANDONED] = self._abandoned = True  # type: ignore[index]
        self._calls = []
        if self._batch and self._batch.refusal and not self._updated:
            raise Unbalanceable(self._batch.refusal)
        new = self._batch and self._batch is not last
        self._watch = self._batch.watch if self._batch and new else Stopwatch(device)
        self._watch.start()
        if device.type == "cuda" and self._looks_at_memory(self._balancer):
            self._resting_bytes = cuda.allocator_stats(device).allocated

    def _forward_ended(self, call: Call) -> None:
        if self._deal and self._calls and call.returned and self._replicas.within(call.subject):
            self._calls[-1].returned(call.result, len(self._deal.indices))

    def _comm(self, call: Call) -> None:
        self._pause()
        # Only just after a batch was trained on, since an evaluation may gather what it likes.
        if not (deal := self._deal) or (self._batches.fresh and not self._calls):
            return
        rows = len(deal.indices)
        # One row may be a logged loss. If it is a sample's, a rank with more samples sees that.
        if rows == 1:
            return
        if "gather" in call.label or "all_to_all" in call.label:
            shapes = [each.shape[:1] for each in tensors_in((call.args[1:], call.kwargs))]
            if (rows,) in shapes:
                raise Unbalanceable(
                    f"the script calls `{call.label}` on a tensor with a row for each sample, "
                    "which needs batches of one size"
                )

    def _pause(self) -> None:
        self._paused = self._watch.stop()

    def _resume(self) -> None:
        if self._paused:
            self._paused = False
            self._watch.start()

    def _backward(self, call: Call) -> None:
        if self._called and not self._balancer:
            self._check_all_ranks_load()
        if not (self._calls and self._batch and (deal := self._deal)):
            return
        losses = list(tensors_in(call.subject))
        if len(losses) != 1 or list(tensors_in((call.args[1:2], call.kwargs.get("grad_tensors")))):
            raise Unbalanceable("the backward pass does not start from a single loss")
        self._watch.stop()
        balancer = self._balancer_of(deal)
        note: str | int | None = None
        if not deal.everyones:
            raise Unbalanceable(deal.refusal)
        if self._abandoned and any(_ABANDONED in n.metadata for n in graph_from(losses[0].grad_fn)):
            raise Unbalanceable("one backward pass covers several batches")
        if balancer.steps < FIRST_STEPS:
            self._check_one_loader(self._batch)
        try:
            self._audit_models(balancer, self._batch, deal, losses[0])
        except Unbalanceable as error:
            if not self._updated:
                raise
            note = str(error)
        if not (balancer.steps or note):
            note = _dataset_digest(balancer, deal, self._batch.collate)
        if self._looks_at_memory(balancer):
            balancer.limit = self._rows_that_fit(balancer, deal)
        terms = balancer.before_backward(deal, losses[0], self._watch, note)
        self._audit_loss(terms, len(deal.indices))
        self._tape.check(losses[0], len(deal.indices))

    def _backward_ended(self, call: Call) -> None:
        calls, self._calls, self._abandoned = self._calls, [], False
        self._watch.stop()
        if not (calls and call.returned and (deal := self._deal) and deal.source.balancer):
            return
        self._batches.fresh.clear()
        balancer = deal.source.balancer
        notes = balancer.after_backward(deal, self._watch)
        if reason := next((note for note in notes if isinstance(note, str)), None):
            fall_back(KEY, reason, "after the batches that are already drawn")
            self._stopped = balancer.stopped = True
        elif len(set(notes) - {None}) > 1:
            raise Unbalanceable("the ranks' datasets hold different samples under the same index")
        lengths = set(balancer.extents.values()) if balancer.steps == 1 else ()
        if len(lengths) == 1 and not self._updated:
            raise Unbalanceable("the samples of the first batches all have the same length")

    def _update(self, optimizer: object) -> None:
        self._updated = True

    def _balancer_of(self, deal: BatchAssignment) -> Balancer:
        source, known = deal.source, deal.source.balancer or self._balancer
        if (
            not known
            or known.dataset is not source.dataset
            or known.batch_size != source.batch_size
        ):
            known = Balancer(self._by, source, _stated_lengths(source.dataset))
        known.stopped = self._stopped
        self._balancer = source.balancer = known
        return known

    def _check_all_ranks_load(self) -> None:
        """Before any rank waits for another's indices, which one without a loader never sends."""
        if len(set(self._batches.gather(bool(self._calls and self._deal)))) > 1:
            raise Unbalanceable("only some ranks load batches, and the others are sent theirs")

    def _check_one_loader(self, batch: Batch) -> None:
        others = {each.iterator_id for each in self._batches.fresh if not each.evaluated}
        others -= {batch.iterator_id}
        if others & self._other_iterators:
            raise Unbalanceable("each step takes batches from several loaders")
        self._other_iterators = others

    def _audit_models(
        self, balancer: Balancer, batch: Batch, deal: BatchAssignment, loss: torch.Tensor
    ) -> None:
        if self._stopped:
            return
        # A script may keep BatchNorm frozen at first, and switch it on epochs later.
        modes = {each.module: _modes(each.module) for each in self._calls}
        calls = [c for c in self._calls if modes[c.module] not in self._audited.get(c.module, ())]
        if not self._padding_tried and self._audits < _MOST_AUDITS:
            shapes = tuple(each.shape[1:] for each in tensors_in(self._calls[0].inputs))
            calls = calls if shapes in self._shapes else self._calls
            self._shapes.add(shapes)
        if not calls:
            return
        try:
            part = Part(load(balancer.on_the_side, deal.indices), batch.collate)
        except Exception as error:
            reason = f"the training process cannot load a part of a batch: {error}"
            raise Unbalanceable(reason) from error
        terms = terms_of(loss, len(deal.indices))
        for each in calls:
            independence.check_model(each, part, terms)
            self._audited.setdefault(each.module, set()).add(modes[each.module])
        self._audits += 1
        self._padding_tried |= part.padding > 0

    def _audit_loss(self, terms: list[Term], rows: int) -> None:
        form = tuple(term.scale.kind for term in terms)
        if form not in self._forms and rows > 1:
            outputs = [edge for each in self._calls for edge in each.outputs.values()]
            independence.check_terms(terms, outputs, rows)
            self._forms.add(form)

    def _looks_at_memory(self, balancer: Balancer | None) -> bool:
        """Not before the optimizer has its state."""
        if balancer is None or not self._updated:
            return False
        return (
            balancer.limit == balancer.batch_size or not balancer.steps % _STEPS_TO_LOOK_AT_MEMORY
        )

    def _rows_that_fit(self, balancer: Balancer, deal: BatchAssignment) -> int:
        device, batch = self._batches.device, balancer.batch_size
        if device.type == "cuda":
            free, total = cuda.free_and_total_bytes(device)
            allowed, stats = total * cuda.memory_fraction(device), cuda.allocator_stats(device)
            spare = min(free + stats.reserved, allowed) - stats.peak_allocated
            needed = stats.peak_allocated - self._resting_bytes
        else:
            # Nothing tells activations from the rest here, so all is taken to grow with the batch.
            needed = machine.peak_resident_bytes()
            ranks = int(os.environ.get("LOCAL_WORLD_SIZE", dist.get_world_size()))
            available = psutil.virtual_memory().available / ranks
            spare = min(available, machine.memory_bytes() / ranks - needed)
        return rows_that_fit(batch, balancer.most_rows, needed, spare)


def rows_that_fit(batch: int, rows: int, needed_bytes: float, spare_bytes: float) -> int:
    """Given what `rows` samples have needed, and what was left then."""
    more = int(_SHARE_OF_FREE_MEMORY * spare_bytes * rows / max(needed_bytes, 1))
    return max(batch, min(rows + more, MOST_GROWTH * batch))


def _dataset_digest(balancer: Balancer, deal: BatchAssignment, collate: Collate) -> int | None:
    dataset, source = balancer.on_the_side, deal.source
    if not isinstance(source, GatheredPass):
        return independence.digest_of(dataset, deal.everyones[:_SAMPLES_COMPARED], collate)
    # Unlike a DistributedSampler, any other is no sign that ranks share one dataset, and it may
    # have a reason to keep some samples apart.
    indices = [*deal.everyones[: _SAMPLES_COMPARED * dist.get_world_size()], *source.spread()]
    independence.check_mixing(dataset, indices, collate)
    digest = independence.digest_of(dataset, indices, collate)
    if digest is None:
        raise Unbalanceable(
            "samples differ from load to load whatever the random seed, so the ranks' datasets "
            "cannot be compared"
        )
    return digest


def _modes(model: nn.Module) -> bytes:
    return bytes(bool(layer.training) for layer in model.modules())


def _check_replicas(models: list[DistributedDataParallel]) -> None:
    for model in models:
        if model.process_group.size() != dist.get_world_size():
            raise Unbalanceable("DistributedDataParallel does not span all the ranks")


def _stated_lengths(dataset: Any) -> Sequence[int] | None:
    lengths = getattr(dataset, "lengths", None)
    try:
        return lengths if len(lengths) == len(dataset) and int(lengths[0]) >= 0 else None  # type: ignore[arg-type, index]
    except (TypeError, ValueError, LookupError):
        return None
