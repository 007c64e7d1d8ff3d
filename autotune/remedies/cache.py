"""Keeps the samples of a slow, deterministic dataset across epochs.

    loader = DataLoader(CachedDataset(dataset), ...)

All the ranks and workers of a node share one cache, which ends with the job. It needs Linux.
"""

import hashlib
import os
import sys
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

from torch.utils.data import Dataset, IterableDataset, Subset

from .cache_samples import Uncacheable, decode, encode
from .cache_state import State, file_version
from .cache_store import Where, node_store
from .cache_watch import Drew, watched
from .dataset_state import generators_in

__all__ = ["CachedDataset", "StaleSample", "Uncacheable"]

# A process loads its first hit of an epoch again, and then one in so many.
_HITS_PER_CHECK = 256
# It watches its first misses closely, and then one in so many.
_CLOSE_MISSES = 16
# A dataset may open its file at the first load. One that goes on changing keeps a count.
_CHANGES_IN_A_ROW = 3

_DIFFERS = "gives another sample each time for the same index, and a cache would freeze that"
_CHANGES = "changes itself as it loads, which it would not do for a cached sample"
_STALE = (
    "gave another sample for index {!r} than before, with no change that could be seen. Stale "
    "samples may have been trained on since that change"
)


class StaleSample(Uncacheable):
    """A check has found that a cached sample is no longer what the dataset gives."""


@dataclass
class Tally:
    hits: int = 0
    misses: int = 0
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
        self._hits = self._misses = self._changes = 0
        self._state: State | None = None
        self._generators: list[Any] = []
        self._loaded: list[tuple[bytes, bytes]] = []
        if _loads_batches(dataset):
            self.tally.refusal = Uncacheable(
                "loads whole batches with `__getitems__`, where a sample may depend on the others"
            )

    def begin(self) -> None:
        """Before each batch."""
        self._loaded.clear()
        if not self.tally.refusal:
            self._changed()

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
                return decode(data)
        self.tally.misses += 1
        self._misses += 1
        return self._load(index, key)

    def end(self) -> None:
        """After each batch. Its samples are kept only if the dataset has held still."""
        if self._loaded and not self.tally.refusal:
            self._changes = self._changes + 1 if self._changed() else 0
            if self._changes >= _CHANGES_IN_A_ROW:
                self.tally.refusal = Uncacheable(_CHANGES)
            for key, value in () if self._changes else self._loaded:
                self._cache.store.put(key, value)
        self._loaded.clear()

    def _changed(self, surely: bool = False) -> bool:
        try:
            if self._state and not self._state.changed(surely):
                return False
            self._state = self._state or State(self._dataset)
        except Exception as error:  # It ran the script's own `__reduce__`, or went too deep.
            self.tally.refusal = Uncacheable(f"holds something that cannot be compared ({error!r})")
            return True
        # A library's `__getstate__` may hide its generator from the digest.
        self._generators = generators_in(self._dataset)
        self._cache.note(self._state.digest)
        return True

    def _key(self, index: Any) -> bytes | None:
        assert self._state is not None
        try:
            return hashlib.sha256(self._state.digest + encode(index)).digest()[:16]
        except Uncacheable:
            self.tally.refusal = Uncacheable("has indices that cannot be pickled")
            return None

    def _watched(self, index: Any, closely: bool, then: Callable[..., object]) -> Any:
        """Load a sample, and unless that shows a reason not to cache, pass its bytes on."""
        assert self._state is not None
        generators = {id(each): each for each in (*self._generators, *self._state.generators)}
        try:
            sample, files = watched(lambda: self._dataset[index], [*generators.values()], closely)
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
            self._loaded.append((key, encode((files, data))))
            if self._misses > 1:
                return
            # A second load shows the clock, and chance in C code. It must not change the dataset.
            if self._changed(surely=True):
                self._loaded.clear()
            elif encode(self._dataset[index]) != data:
                raise Uncacheable(_DIFFERS)

        closely = self._misses <= _CLOSE_MISSES or self._misses % _CLOSE_MISSES == 0
        return self._watched(index, closely, keep)

    def _check(self, index: Any, stored: bytes) -> Any:
        def compare(data: bytes, files: object) -> None:
            # Another process may name a class, or order a set, in another way.
            same = data == stored or encode(decode(data)) == encode(decode(stored))
            if not same and not self._changed(surely=True):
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
        """Look at all of the dataset again: after an edit to a few items of a large one."""
        self._readers.clear()

    def __len__(self) -> int:
        return len(self.dataset)

    def __getitem__(self, index: Any) -> Any:
        return self.__getitems__([index])[0]

    def __getitems__(self, indices: Sequence[Any]) -> list[Any]:
        reader = self._reader()
        reader.begin()
        samples = [reader[index] for index in indices]
        reader.end()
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
