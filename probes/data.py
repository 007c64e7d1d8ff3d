"""What each DataLoader is, what it costs, and which samples it hands out."""

import contextlib
import math
import zlib
from collections import Counter, deque
from collections.abc import Sized
from dataclasses import dataclass, field
from itertools import pairwise
from time import perf_counter, thread_time
from typing import Any
from weakref import WeakKeyDictionary, finalize

import psutil
import torch
from msgspec import Struct
from torch.utils.data import DataLoader, DistributedSampler, IterableDataset

from . import machine
from .observer import Observer
from .records import LoaderRecord, RankRecord, Step
from .runtime import private, seams
from .runtime.batches import PendingBatches
from .runtime.events import Call
from .runtime.tensors import leading_size, spread_digest, spread_values, tensors_in
from .samples import samples_used

_BATCHES_DIGESTED = 3
_ELEMENTS_DIGESTED = 4096
# By id, which is quicker to look up than a weak key.
_labels: dict[int, str] = {}


def loader_label(loader: object) -> str:
    """The same for a loader that is built again for every epoch, but not for any on its dataset."""
    # Kept, since a knob may change the loader while it is in use.
    if (label := _labels.get(id(loader))) is None:
        sampler, size = (getattr(loader, name, None) for name in ("sampler", "batch_size"))
        label = f"{id(getattr(loader, 'dataset', loader))} {type(sampler).__name__} {size}"
        _labels[id(loader)] = label
        finalize(loader, _labels.pop, id(loader)).atexit = False
    return label


@dataclass
class _Loader:
    index: int
    record: LoaderRecord
    # Held so that its id, and so the label, is not used again.
    dataset: object
    position: int = 0
    sampler_epoch: int | None = None
    workers: list[int] = field(default_factory=list)
    worker_cpu_s: dict[int, float] = field(default_factory=dict)
    cpu_s: float = 0.0
    worker_wait_ms: dict[int, float] = field(default_factory=dict)
    wait_ms: float = 0.0


class _Work(Struct):
    """What one step did."""

    step: Step | None = None
    backwards: int = 0
    # The batches that were fetched before its backward passes, with their sizes.
    fed: list[tuple[_Loader, int | None]] = []
    # The leading size of its first forward pass's input.
    input_size: int | None = None

    def sizes_from(self, loader: _Loader) -> list[int]:
        return [size or 0 for source, size in self.fed if source is loader]


class Data(Observer):
    def attach(self) -> None:
        self._loaders: dict[str, _Loader] = {}
        self._current: _Loader | None = None
        self._pending: PendingBatches[tuple[_Loader, int | None]] = PendingBatches()
        self._work = [_Work()]
        # For each iterator: the sizes of the batches that it has drawn and not yet handed out.
        self._sizes: WeakKeyDictionary[object, deque[int]] = WeakKeyDictionary()
        # The iterator that is being asked for a batch, and its sizes or those of one that starts.
        self._fetcher: object = None
        self._drawn: deque[int] | None = None
        self._has_drawn = False
        self._restarts: list[int] = []
        self._timing = False
        self.subscribe(["data"], self._fetching, self._fetched)
        self.subscribe(["forward"], self._forward)
        self.subscribe(["inference"], self._pending.inference)
        self.subscribe(["backward"], self._backward)
        self.after(seams.ITERATOR_NEXT_INDEX, self._drew)

    def prefetching(self) -> tuple[int, int]:
        """How many steps a full queue can feed, and after how many the workers' turns repeat."""
        records = [loader.record for work in self._work for loader, _ in work.fed]
        batches = max(len(self._work[-2:][0].fed), 1)
        workers = max((record.num_workers for record in records), default=0)
        queued = max((r.num_workers * (r.prefetch_factor or 0) for r in records), default=0)
        period = workers // math.gcd(workers, batches)
        return queued // batches, max(period, 1)

    def start(self) -> None:
        self._timing = True
        for loader in self._loaders.values():
            loader.record.batches = loader.record.drained_batches = 0
            loader.record.fetch_ms = 0.0
            self._read_workers(loader)
            loader.cpu_s = loader.wait_ms = 0.0

    def step(self, step: Step) -> None:
        self._work[-1].step = step
        step.restarts, self._restarts = self._restarts, []
        self._work.append(_Work())

    def stop(self) -> None:
        self._records = []
        fed = Counter(loader.index for work in self._work for loader, _ in work.fed)
        for loader in self._loaders.values():
            self._read_workers(loader)
            record = LoaderRecord(**vars(loader.record))
            record.trains = fed[loader.index] > 1
            record.cpu_ms = loader.cpu_s * 1e3
            record.core_wait_ms = loader.wait_ms if loader.worker_wait_ms else None
            self._records.append(record)
        self._count_samples()

    def report(self, record: RankRecord) -> None:
        record.loaders = self._records
        for step in record.steps:
            for span in step.spans:
                if span.phase == "data":
                    span.label = str(self._loaders[span.label].index)

    def _count_samples(self) -> None:
        work = self._work[:-1]
        passes = [each.backwards for each in work]
        by_loader = [
            samples_used([each.sizes_from(loader) for each in work], passes)
            for loader, record in zip(self._loaders.values(), self._records, strict=True)
            if record.trains
        ]
        for index, each in enumerate(work):
            assert each.step is not None
            if by_loader:
                each.step.samples = sum(samples[index] for samples in by_loader) or None
            elif each.input_size:
                each.step.samples = each.input_size * max(each.step.micro_batches, 1)

    def _fetching(self, call: Call) -> None:
        label = loader_label(call.subject)
        if (loader := self._loaders.get(label)) is None:
            dataset = getattr(call.subject, "dataset", call.subject)
            loader = _Loader(len(self._loaders), _describe(call.subject), dataset)
            self._loaders[label] = loader
        self._current, self._has_drawn = loader, False
        self._pending.fetching(call)
        self._fetcher = None if call.label == "iter" else call.args[0]
        self._drawn = deque() if self._fetcher is None else self._sizes.get(self._fetcher)
        if loader.workers and loader.position == loader.record.batches_per_epoch:
            self._read_workers(loader)  # This fetch ends them.
        self._fetch_began = perf_counter(), thread_time()

    def _fetched(self, call: Call) -> None:
        loader, self._current, self._fetcher = self._current, None, None
        assert loader is not None
        record = loader.record
        if call.label == "iter":
            if call.returned:
                self._restarted(loader, call)
            return
        record.fetch_ms += (perf_counter() - self._fetch_began[0]) * 1e3
        if not record.num_workers:
            loader.cpu_s += thread_time() - self._fetch_began[1]
        if not call.returned:
            return
        record.batches += 1
        record.drained_batches += bool(record.batches_per_epoch) and not self._has_drawn
        loader.position += 1
        # A pass of one batch is a peek at the data, not an epoch.
        if loader.position == 2 and loader.sampler_epoch is not None:
            record.sampler_epochs.append(loader.sampler_epoch)
        # Without a batch sampler, an index stands for a whole batch.
        size = self._drawn.popleft() if self._drawn else None
        if size is None or getattr(call.subject, "batch_sampler", None) is None:
            size = leading_size(call.result)
        self._pending.batches.append((loader, size))
        if not self._timing and len(self._work) == 2 and (rows := leading_size(call.result)):
            record.second_step_rows += rows
            record.second_step_elements += max(each.numel() for each in tensors_in(call.result))
        if not self._timing and len(record.content_digests) < _BATCHES_DIGESTED:
            tensors = list(tensors_in(call.result))
            record.own_iterator |= private.has_own_iterator(call.subject, call.args[0])
            record.on_device |= not all(each.is_cpu for each in tensors)
            record.content_digests.append([spread_digest(t, _ELEMENTS_DIGESTED) for t in tensors])
            record.content_bits.append(list(map(_bits, tensors)))

    def _restarted(self, loader: _Loader, call: Call) -> None:
        self._restarts.append(loader.index)
        resumed = self.runtime.resumes_epoch
        if not resumed:
            if loader.position == 1 and loader.record.batches_per_epoch != 1:
                pending = self._pending.batches
                pending[:] = [each for each in pending if each[0] is not loader]  # A peek.
            loader.position = 0
        if isinstance(call.result, private.LoaderIterator):
            self._sizes[call.result] = self._drawn or deque()
        # A knob, or the script, may have changed these since the loader was first seen.
        described = _describe(call.subject)
        for name in ("num_workers", "prefetch_factor", "persistent_workers", "pin_memory"):
            setattr(loader.record, name, getattr(described, name))
        self.training.workers.difference_update(loader.workers)
        loader.workers = private.workers_of(call.result)
        self.training.workers.update(loader.workers)
        sampler = getattr(call.subject.batch_sampler, "sampler", call.subject.sampler)
        # A subclass may advance by itself, so only the stock iteration is judged.
        stock = getattr(type(sampler), "__iter__", None) is DistributedSampler.__iter__
        judged = stock and sampler.shuffle and not resumed
        loader.sampler_epoch = sampler.epoch + sampler.seed if judged else None

    def _drew(self, indices: object, args: tuple[Any, ...], kwargs: object) -> None:
        if self._current is None:
            return
        # The dataset may draw from a loader of its own.
        own = self._fetcher is None or args[0] is self._fetcher
        self._has_drawn |= own
        sizes = self._drawn if own else self._sizes.get(args[0])
        if sizes is not None and (type(indices) is list or isinstance(indices, Sized)):
            sizes.append(len(indices))
        record = self._current.record
        if not (self._timing or record.iterable) and len(record.index_digests) < _BATCHES_DIGESTED:
            record.index_digests.append(zlib.crc32(repr(indices).encode()))

    def _forward(self, call: Call) -> None:
        self._pending.evaluated = False
        if self._work[-1].input_size is None and not self._pending.batches:
            self._work[-1].input_size = leading_size((call.args[1:], call.kwargs))

    def _backward(self, call: Call) -> None:
        work = self._work[-1]
        work.fed += self._pending.take()
        work.backwards += 1

    def _read_workers(self, loader: _Loader) -> None:
        for pid in loader.workers:
            with contextlib.suppress(psutil.Error):
                total = sum(psutil.Process(pid).cpu_times()[:2])
                loader.cpu_s += total - loader.worker_cpu_s.get(pid, 0.0)
                loader.worker_cpu_s[pid] = total
            if scheduled := machine.scheduled_ms(pid, pid):
                loader.wait_ms += scheduled[1] - loader.worker_wait_ms.get(pid, 0.0)
                loader.worker_wait_ms[pid] = scheduled[1]


def _describe(loader: object) -> LoaderRecord:
    if not isinstance(loader, DataLoader):
        return LoaderRecord("unknown", num_workers=len(private.workers_of(loader)))
    iterable = isinstance(loader.dataset, IterableDataset)
    batches = None
    # Asking for an iterable loader's length changes what it warns about.
    if not iterable:
        with contextlib.suppress(TypeError, NotImplementedError):
            batches = len(loader)
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return LoaderRecord(
        dataset=type(loader.dataset).__name__,
        iterable=iterable,
        batch_size=size if isinstance(size, int) else None,
        batches_per_epoch=batches,
        num_workers=loader.num_workers,
        prefetch_factor=loader.prefetch_factor,
        persistent_workers=loader.persistent_workers,
        pin_memory=loader.pin_memory,
        stateful=hasattr(type(loader), "state_dict"),
    )


def _bits(tensor: torch.Tensor) -> float:
    """Of the first value in each sample, so that a mask or a range of positions has none."""
    has_rows = (
        tensor.layout == torch.strided and not tensor.is_nested and tensor.dim() and tensor.numel()
    )
    if not has_rows:
        return 0.0
    firsts = spread_values(tensor.reshape(len(tensor), -1)[:, 0], _ELEMENTS_DIGESTED)
    if all(before <= after for before, after in pairwise(map(abs, firsts))):
        return 0.0  # A counter, or labels that come sorted.
    return -sum(count * math.log2(count / len(firsts)) for count in Counter(firsts).values())
