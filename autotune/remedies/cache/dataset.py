"""Keeps the samples of a slow, deterministic dataset across epochs.

    loader = DataLoader(CachedDataset(dataset), ...)

All the ranks and workers of a node share one cache, which ends with the job. It needs Linux.
"""

import hashlib
import os
import sys
import warnings
from collections.abc import Callable, Sequence, Sized
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from ...probes.state.snapshot import Uncomparable, file_version
from ...probes.state.watch import Watch
from .samples import Uncacheable, are_equal, canonical, decode, encode
from .store import Where, node_store
from .watch import Drew, watched

__all__ = ["CachedDataset", "StaleSample", "Uncacheable"]

# A process loads its first hit of an epoch again, and then one in so many.
_HITS_PER_CHECK = 256
# It watches its first misses closely, and then one in so many.
_CLOSE_MISSES = 16
# A dataset may open its files at the first loads. One that goes on changing keeps a count.
_CHANGES_IN_A_ROW = 8

_DIFFERS = "gives another sample each time for the same index, and a cache would freeze that"
_CHANGES = "changes itself as it loads, which it would not do for a cached sample"
_STALE = (
    "gave another sample for index {!r} than before, with no change that could be seen. Stale "
    "samples may have been trained on since that change"
)

LATE = "was changed, which was found late: up to {} of the batches so far may be stale"


class StaleSample(Uncacheable):
    """A check has found that a cached sample is no longer what the dataset gives."""


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
    # The batches that may have held stale samples, because a change was found after them.
    late: int = 0
    # Once set, the reader only passes loads on.
    refusal: Uncacheable | None = None


class Cache:
    """One dataset's place in the node's store. It can be sent to a worker."""

    def __init__(self, where: Where, limit: int | None = None, folder: str | None = None) -> None:
        if where not in ("memory", "disk"):
            raise ValueError(f"`where` must be memory or disk, not {where!r}")
        if sys.platform != "linux":
            raise Uncacheable("can be cached on Linux only")
        self.store = node_store(where, limit, folder)
        self._name = os.urandom(16)

    def note(self, digest: bytes) -> None:
        """A full store may be full of what this dataset was before."""
        if (earlier := self.store.get(self._name)) != digest:
            if earlier and self.store.full:
                self.store.clear()
            self.store.put(self._name, digest, beyond_limit=True)


class Reader:
    """Loads through the cache, in one process. A sample's key is its index and the dataset's state,
    so a dataset that has changed, or that differs between ranks, finds no sample of the other."""

    def __init__(self, dataset: Any, cache: Cache) -> None:
        self.tally = Tally()
        self._dataset, self._cache = dataset, cache
        self._hits = self._misses = self._changes = self._batch = 0
        self._watch: Watch | None = None
        self._loaded: list[tuple[bytes, bytes]] = []
        # Since the last comparison: the batches that had a hit, and whether samples were stored.
        self._served: set[int] = set()
        self._stored = False
        self._doubts = True
        if _loads_batches(dataset):
            self.tally.refusal = Uncacheable(
                "loads whole batches with `__getitems__`, where a sample may depend on the others"
            )

    def begin(self, new_epoch: bool = False) -> None:
        """Before each batch."""
        self._loaded.clear()
        self._batch += 1
        if new_epoch:
            self._served.clear()  # Between epochs is where scripts change their datasets.
        if not self.tally.refusal:
            self._changed(surely=new_epoch)

    def __getitem__(self, index: Any) -> Any:
        if self.tally.refusal or not (key := self._key(index)):
            return self._dataset[index]
        if stored := self._cache.store.get(key):
            files, data = decode(stored)
            if all(file_version(path) == version for path, version in files.items()):
                self.tally.hits += 1
                self._hits += 1
                if self._hits % _HITS_PER_CHECK == 1:
                    return self._check(index, data)
                assert self._watch is not None
                self._served.update([self._batch] if self._watch.unchecked else [])
                return decode(data)
        self.tally.misses += 1
        self._misses += 1
        return self._load(index, key)

    def end(self) -> None:
        """After each batch. Its samples are kept only if the dataset has held still."""
        if self._loaded and self._watch and self._watch.unchecked:
            self._changed()
        if self._loaded and self._watch and not self.tally.refusal:
            self._stored |= bool(self._watch.unchecked)
            for key, value in self._loaded:
                self._cache.store.put(key, value)
        self._loaded.clear()

    def finish(self) -> None:
        """After an epoch's last batch."""
        if (self._served or self._stored) and not self.tally.refusal:
            self._changed(surely=True)

    def _changed(self, surely: bool = False, in_batch: bool = False) -> bool:
        if self._watch and not self._watch.changed(surely, handles=False, in_batch=in_batch):
            if not self._watch.unchecked:
                self._served, self._stored = set(), False
            return False
        if self._watch and self._watch.late:
            self.tally.late += len(self._served)
            if self._stored:
                self._cache.store.clear()  # It may hold new samples under the old state.
        self._served, self._stored, self._loaded = set(), False, []
        try:
            if self._watch is None or self._watch.lost:
                self._watch = Watch(self._dataset, portable=True)
            self._cache.note(self._watch.snapshot.content)
        except Uncomparable as reason:
            self.tally.refusal = Uncacheable(str(reason))
        return True

    def _key(self, index: Any) -> bytes | None:
        assert self._watch is not None
        try:
            return hashlib.sha256(self._watch.snapshot.content + canonical(index)).digest()[:16]
        except Uncacheable:
            self.tally.refusal = Uncacheable("has indices that cannot be pickled")
            return None

    def _watched(self, index: Any, closely: bool, then: Callable[..., object]) -> Any:
        """Load a sample, and unless that shows a reason not to cache, pass its bytes on."""
        assert self._watch is not None
        generators = self._watch.snapshot.generators
        try:
            sample, files = watched(lambda: self._dataset[index], generators, closely)
        except Drew as drew:
            self.tally.refusal = Uncacheable(str(drew))
            return drew.sample
        try:
            then(encode(sample), files)
        except Uncacheable as refusal:
            self.tally.refusal = refusal
        return sample

    def _load(self, index: Any, key: bytes) -> Any:
        def keep(data: bytes, files: object) -> None:
            changed = self._changed(surely=self._doubts or self._changes > 0, in_batch=True)
            self._changes = self._changes + 1 if changed else 0
            if self._changes >= _CHANGES_IN_A_ROW:
                raise Uncacheable(_CHANGES)
            if changed:
                return
            self._loaded.append((key, encode((files, data))))
            # A second load shows the clock, and chance in C code.
            doubts, self._doubts = self._doubts, False
            if doubts and not are_equal(encode(self._dataset[index]), data):
                raise Uncacheable(_DIFFERS)

        closely = self._misses <= _CLOSE_MISSES or self._misses % _CLOSE_MISSES == 0
        return self._watched(index, closely, keep)

    def _check(self, index: Any, stored: bytes) -> Any:
        def compare(data: bytes, files: object) -> None:
            if not are_equal(data, stored) and not self._changed(surely=True):
                # An epoch's first hit is not served until it has been checked.
                first = self._hits == 1
                raise Uncacheable(_DIFFERS) if first else StaleSample(_STALE.format(index))

        return self._watched(index, True, compare)


def _loads_batches(dataset: Any) -> bool:
    methods = ("__getitem__", "__getitems__")
    while all(getattr(type(dataset), name, None) is getattr(Subset, name) for name in methods):
        dataset = dataset.dataset
    return callable(getattr(dataset, "__getitems__", None))


class CachedDataset(Dataset[Any]):
    """Wraps a map-style dataset, whose other attributes and methods stay within reach.

    `limit` is in bytes, for all of the node's cached datasets: by default a quarter of the free
    memory, or half of the free space in `folder`. Samples beyond it are loaded as usual. A load
    raises `Uncacheable` if it draws random numbers: wrap the slow part, and augment around it.
    """

    dataset: Any
    _cache: Cache
    _readers: dict[int, Reader]

    def __init__(
        self,
        dataset: Any,
        where: Where = "memory",
        *,
        limit: int | None = None,
        folder: str | None = None,
    ) -> None:
        if isinstance(dataset, IterableDataset):
            raise Uncacheable("an IterableDataset has no indices to keep its samples by")
        vars(self).update(dataset=dataset, _cache=Cache(where, limit, folder), _readers={})

    @property
    def tally(self) -> Tally:
        """The hits and misses in this process, since the last `refresh`."""
        return self._reader().tally

    def refresh(self) -> None:
        """Compare the dataset now. A large one is otherwise compared only every so often."""
        self._readers.clear()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        reader = self._reader()
        loads, sized = reader.tally.hits + reader.tally.misses, isinstance(self.dataset, Sized)
        reader.begin(new_epoch=sized and loads % max(len(self), 1) == 0)
        samples = [reader[index] for index in indices]
        reader.end()
        if late := reader.tally.late:
            reader.tally.late = 0
            warnings.warn(f"{type(self.dataset).__name__} {LATE.format(late)}", stacklevel=2)
        if refusal := reader.tally.refusal:
            raise type(refusal)(f"{type(self.dataset).__name__} {refusal}")
        return samples

    def __getattr__(self, name: str) -> Any:
        if name.startswith("__") or "dataset" not in vars(self):
            raise AttributeError(name)
        return getattr(self.dataset, name)

    def __setattr__(self, name: str, value: object) -> None:
        setattr(self.dataset, name, value)
        self.refresh()

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_readers": {}}

    def _reader(self) -> Reader:
        if os.getpid() not in self._readers:
            self._readers[os.getpid()] = Reader(self.dataset, self._cache)
        return self._readers[os.getpid()]
