"""Sends every DataLoader's loads through the cache, in its workers too, and reports the gain."""

import atexit
import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from time import perf_counter
from typing import Any, NamedTuple
from weakref import WeakKeyDictionary

import torch.distributed as dist
from torch.utils.data import DataLoader, IterableDataset, get_worker_info

from ...errors import Declined
from ...probes.data import loader_label
from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function, Patcher
from ...probes.runtime.ranks import distributed
from ...remedies.cache.dataset import (
    LATE,
    Cache,
    CachedDataset,
    Reader,
    StaleSample,
    Tally,
    Uncacheable,
)
from ...reports.units import format_bytes, format_count, format_ms
from ..common import private
from ..common.fallback import fall_back
from ..common.models import require_by_first_update
from ..common.values import NO_LOADER
from .constants import ITERABLE, KEY


@dataclass
class _Epochs:
    count: int = 0
    batches: int = 0
    seconds: float = 0.0
    waited_seconds: float = 0.0
    tally: Tally = field(default_factory=Tally)

    def __str__(self) -> str:
        batch, wait = (
            format_ms(1e3 * s / self.batches) for s in (self.seconds, self.waited_seconds)
        )
        share = self.tally.hits / max(self.tally.hits + self.tally.misses, 1)
        return f"{batch} a batch, {wait} of it loading, {share:.0%} from the cache"


@dataclass
class _Source:
    """A dataset, as one kind of loader reads it."""

    name: str
    cache: Cache | None = None
    refusal: str | None = None
    trains: bool = False
    first: _Epochs = field(default_factory=_Epochs)
    later: _Epochs = field(default_factory=_Epochs)
    reported: int = 0


@dataclass
class _Pass:
    source: _Source
    epochs: _Epochs | None = None
    handed_out_at: float | None = None
    # Of the batches since the last that was counted.
    tally: Tally = field(default_factory=Tally)


class _Loaded(NamedTuple):
    """A batch on its way from a worker. Pinning reaches into a named tuple."""

    batch: Any
    tally: Tally


class _Collate:
    """Takes the cache to where the loading is done, and leaves the dataset as the script has it."""

    def __init__(self, collate: Function, cache: Cache, report: Callable[[Tally], None] | None):
        self._collate, self.cache, self.report = collate, cache, report

    def __call__(self, samples: Any) -> Any:
        return self._collate(samples)

    def __reduce__(self) -> tuple[Any, ...]:
        return _arrive, (self._collate, self.cache)


_readers: WeakKeyDictionary[object, Reader] = WeakKeyDictionary()
_patched: list[bool] = []


def _arrive(collate: Function, cache: Cache) -> _Collate:
    # A spawned worker has not run an `autotune.apply` that is under the script's main guard.
    _patch_fetcher(Patcher())
    return _Collate(collate, cache, None)


def _patch_fetcher(patcher: Patcher) -> None:
    if not _patched:
        _patched.append(True)
        patcher.on_undo(_patched.clear)
        seams.MAP_FETCH.wrap(patcher, _fetch)


def _fetch(original: Function, fetcher: Any, indices: Any) -> Any:
    """torch makes a fetcher for each epoch, also in workers that persist."""
    collate, dataset = fetcher.collate_fn, fetcher.dataset
    if not isinstance(collate, _Collate):
        return original(fetcher, indices)
    if fetcher not in _readers:
        _readers[fetcher] = Reader(dataset, collate.cache)
    reader = _readers[fetcher]
    reader.begin()
    fetcher.dataset = dataset if reader.tally.refusal else reader
    try:
        batch = original(fetcher, indices)
    finally:
        fetcher.dataset = dataset
    reader.end()
    tally, reader.tally = reader.tally, Tally(refusal=reader.tally.refusal)
    if tally.late:
        reader.tally.refusal = Uncacheable(LATE.format(tally.late))
    if get_worker_info():
        return _Loaded(batch, tally)
    assert collate.report is not None
    collate.report(tally)
    return batch


class Caching:
    def __init__(self, new_cache: Callable[[], Cache], runtime: Runtime) -> None:
        self._new_cache = new_cache
        self._sources: dict[str, _Source] = {}
        self._passes: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        # That of the latest batch, which is a training batch if a backward pass comes next.
        self._latest: _Source | None = None
        self._training = self._leads = False
        patcher = runtime.patcher
        _patch_fetcher(patcher)
        seams.ITERATOR_INIT.wrap(patcher, self._starting)
        seams.ITERATOR_RESET.wrap(patcher, self._resetting)
        seams.ITERATOR_NEXT.wrap(patcher, self._next)
        seams.WORKERS_PROCESS_DATA.wrap(patcher, self._received)
        runtime.subscribe(["backward"], self._backward)
        runtime.on_update(self._updated)
        require_by_first_update(runtime, KEY, self._trains_on_one, NO_LOADER)
        atexit.register(self._report_all)

    def _starting(self, original: Function, iterator: object, loader: DataLoader[Any]) -> None:
        original(iterator, loader)
        # A loader inside a worker belongs to the dataset.
        if multiprocessing.current_process().daemon:
            return
        label = f"{type(loader.dataset).__qualname__} {loader_label(loader)}"
        if label not in self._sources:
            self._sources[label] = self._source(loader.dataset, iterator)
        source = self._sources[label]
        self._passes[iterator] = current = _Pass(source)
        if source.cache and not source.refusal:
            collate = _Collate(loader.collate_fn, source.cache, lambda t: _count(current, t))
            private.set_collate(iterator, collate)

    def _source(self, dataset: object, iterator: object) -> _Source:
        source = _Source(type(dataset).__name__)
        if isinstance(dataset, IterableDataset):
            source.refusal = ITERABLE
        elif isinstance(dataset, CachedDataset):
            source.refusal = "the script caches its dataset itself"
        elif not private.is_stock(iterator):
            source.refusal = f"its loader has an iterator of its own, {type(iterator).__name__}"
        else:
            try:
                source.cache = self._new_cache()
            except (OSError, Uncacheable) as error:
                source.refusal = f"the cache cannot be made: {error}"
        return source

    def _resetting(self, original: Function, iterator: object, *args: Any, **kwargs: Any) -> None:
        if current := self._passes.get(iterator):
            current.epochs = current.handed_out_at = None
        original(iterator, *args, **kwargs)

    def _received(self, original: Function, iterator: object, data: Any, *args: Any) -> Any:
        if isinstance(data, _Loaded):
            _count(self._passes[iterator], data.tally)
            data = data.batch
        return original(iterator, data, *args)

    def _next(self, original: Function, iterator: object) -> Any:
        if not (current := self._passes.get(iterator)):
            return original(iterator)
        source, began = current.source, perf_counter()
        try:
            batch = original(iterator)
        except StopIteration:
            if reader := _readers.get(private.fetcher_of(iterator) or iterator):
                reader.finish()
                _count(current, reader.tally)
                self._note_refusal(current)
            raise
        self._latest = source
        self._note_refusal(current)
        self._time(current, began)
        return batch

    def _note_refusal(self, current: _Pass) -> None:
        source, late, refusal = current.source, current.tally.late, current.tally.refusal
        if source.refusal or not (late or refusal):
            return
        source.refusal = f"{source.name} {LATE.format(late) if late else refusal}"
        if late or isinstance(refusal, StaleSample) or (source.trains and self._training):
            fall_back(KEY, source.refusal, "for this dataset")

    def _time(self, current: _Pass, began: float) -> None:
        """From one batch to the next, so a peek at the data is no epoch."""
        source, now = current.source, perf_counter()
        if current.handed_out_at is not None:
            if current.epochs is None:
                if source.later.count == 1:
                    self._report(source)
                current.epochs = source.later if source.first.count else source.first
                current.epochs.count += 1
            epochs = current.epochs
            epochs.batches += 1
            epochs.seconds += now - current.handed_out_at
            epochs.waited_seconds += now - began
            epochs.tally.hits += current.tally.hits
            epochs.tally.misses += current.tally.misses
            current.tally.hits = current.tally.misses = 0
        current.handed_out_at = now

    def _trains_on_one(self) -> bool:
        return any(source.trains for source in self._sources.values())

    def _backward(self, call: Call) -> None:
        source = self._latest
        if source is None:
            return
        source.trains = True
        if source.refusal and not self._training:
            raise Declined(KEY, source.refusal)

    def _updated(self, optimizer: object) -> None:
        if not self._training:
            self._training = True
            self._leads = not (distributed() and dist.get_rank())

    def _report_all(self) -> None:
        for source in self._sources.values():
            self._report(source)

    def _report(self, source: _Source) -> None:
        batches = source.first.batches + source.later.batches
        cached = source.trains and not source.refusal
        if not (self._leads and cached and source.cache) or batches == source.reported:
            return
        source.reported = batches
        later, store = source.later, source.cache.store
        rest = f"{format_count(later.count, 'later epoch')}: {later}" if later.count else ""
        size = f"The node's cache holds {format_bytes(store.used_bytes)}"
        size += ", and is full" if store.full else ""
        parts = (source.name, f"First epoch: {source.first}", rest or "No later epoch", size)
        _say(". ".join(parts))


def _count(current: _Pass, tally: Tally) -> None:
    current.tally.hits += tally.hits
    current.tally.misses += tally.misses
    current.tally.late += tally.late
    current.tally.refusal = tally.refusal or current.tally.refusal


def _say(text: str) -> None:
    print(f"autotune: `{KEY}`: {text}.", file=sys.stderr)
