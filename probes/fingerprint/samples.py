"""Which samples each update trains on: by index where a loader has them, and by content."""

import weakref
import zlib
from collections import deque
from collections.abc import Callable
from typing import Any

import torch

from ..runtime import private as runtime_private
from ..runtime import seams
from ..runtime.batches import PendingBatches
from ..runtime.events import Call, Runtime
from ..runtime.patching import Function
from ..runtime.tensors import tensors_in
from .format import Sample


class Samples:
    def __init__(self, runtime: Runtime, on_training: Callable[[object], None]) -> None:
        """`on_training` gets the iterator of each batch that is trained on."""
        self._on_training = on_training
        # Workers are sent indices long before their batch is handed out, in the same order.
        self._ordered: weakref.WeakKeyDictionary[object, deque[Any]] = weakref.WeakKeyDictionary()
        # Each with its iterator.
        self._pending: PendingBatches[tuple[weakref.ref[object], list[Sample]]] = PendingBatches()
        self._fetched: list[Sample] = []
        self._inputs: list[Sample] = []
        seams.ITERATOR_NEXT_INDEX.wrap(runtime.patcher, self._next_index)
        seams.ITERATOR_RESET.wrap(runtime.patcher, self._reset)
        runtime.subscribe(["data"], self._pending.fetching, self._handed_out)
        runtime.subscribe(["inference"], self._pending.inference)

    def trained_on(self, inputs: object) -> None:
        """A forward pass with gradients begins. `inputs` is None unless samples enter there."""
        for source, samples in self._pending.take():
            self._fetched += samples
            if (iterator := source()) is not None:
                self._on_training(iterator)
        self._inputs += rows_of(inputs)

    def take(self) -> tuple[list[Sample], list[Sample]]:
        """What was fetched, and what entered the model, since the last call."""
        if not self._inputs and not self._pending.evaluated:
            self.trained_on(None)  # The model may be a plain function.
        taken = self._fetched, self._inputs
        self._fetched, self._inputs = [], []
        return taken

    def _next_index(self, original: Function, iterator: object) -> Any:
        indices = original(iterator)
        self._ordered.setdefault(iterator, deque()).append(indices)
        return indices

    def _reset(self, original: Function, iterator: object, *args: Any, **kwargs: Any) -> Any:
        self._ordered.pop(iterator, None)
        return original(iterator, *args, **kwargs)

    def _handed_out(self, call: Call) -> None:
        if call.label != "next" or not call.returned:
            return
        loader, ordered = call.subject, self._ordered.get(call.args[0])
        # An IterableDataset's sampler hands out None.
        indices = _listed(ordered.popleft() if ordered else None)
        if any(index is None for index in indices) or not getattr(loader, "in_order", True):
            samples = rows_of(call.result)
        else:
            samples = [[index_digest(index)] for index in indices]
        self._pending.batches.append((weakref.ref(call.args[0]), samples))


def _listed(indices: Any) -> list[Any]:
    indices = indices.tolist() if hasattr(indices, "tolist") else indices
    return indices if isinstance(indices, list) else [indices]


def index_digest(index: Any) -> int:
    index = index.tolist() if hasattr(index, "tolist") else index
    return index if isinstance(index, int) else zlib.crc32(repr(index).encode())


def rows_of(batch: object) -> list[Sample]:
    """The digests of each row of the batch's first tensor."""
    tensor = next((each for each in tensors_in(batch) if each.dim()), None)
    if tensor is None or tensor.layout != torch.strided or tensor.is_nested or not tensor.numel():
        return []
    tensor = next(iter(runtime_private.local_tensors(tensor.detach())))
    length = tensor.shape[1] if tensor.dim() > 1 else 1
    flat = tensor.cpu().reshape(-1).contiguous().view(torch.uint8)
    digests = []
    for row in flat.view(len(tensor), length, -1).numpy():
        changes = (row[1:] != row[:-1]).any(axis=1).nonzero()[0] + 1
        parts = [row]
        if len(changes):
            start, end = changes[0], changes[-1]
            parts += [row[:end], row[start:], row[: end + 1], row[start - 1 :]]
        digests.append([zlib.crc32(part.tobytes()) for part in parts])
    return digests
