"""Runs in loader workers, and tells the rank what loading does to their copies of the dataset."""

import multiprocessing
from collections.abc import Callable
from enum import IntEnum
from typing import Any

import torch
from torch.utils.data import IterableDataset, get_worker_info

from ...probes.fingerprint.digests import digests_of
from ...probes.runtime import seams
from ...probes.runtime.patching import Function, Patcher
from ...probes.state.snapshot import Uncomparable
from ...probes.state.watch import Watch
from ..common import private
from .reseeding import Reseeding
from .seed_watch import SeedWatch

# Sent in place of a batch's indices, it has a worker compare now.
COMPARE = "autotune: compare"
# As the count of batches, of a worker that only has an error to send.
FAILED = 1 << 40


class Report(IntEnum):
    """What each worker keeps up to date."""

    LOADED = 0
    # Of those batches, how many it has found to have changed nothing.
    CLEAN = 1
    CHANGED = 2
    # Its first batch changed the dataset and a second load did not, as when a file is opened.
    OPENED = 3
    # A stream asked for the number of workers, or another dataset goes on asking for its seed.
    ASKED = 4
    # The digest of a stream's first batch.
    FIRST_BATCH = 5
    # The digest of the dataset after its first batch, or 0 if it is as the worker got it.
    COPY = 6
    # As in `SeedWatch`.
    SEEDED = 7
    DRAWN = 8


class WorkerWatch:
    """A `worker_init_fn`. Its reports, in shared memory, are written before a batch is sent."""

    def __init__(self, loader: Any, reseeding: Reseeding | None) -> None:
        self._collate, self._own_init = loader.collate_fn, loader.worker_init_fn
        self._reseeding = reseeding
        self._reports = multiprocessing.RawArray("q", loader.num_workers * len(Report))

    def read(self, report: Report) -> list[int]:
        """By worker."""
        return list(self._reports[report :: len(Report)])

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        self._dataset, self._row = info.dataset, worker * len(Report)
        try:
            self._start(worker, is_stream=isinstance(info.dataset, IterableDataset))
        except BaseException:
            self._write(Report.LOADED, FAILED)
            raise

    def _start(self, worker: int, is_stream: bool) -> None:
        self._watch = self._new_watch()
        self._received, self._seeds = self._content(), SeedWatch()
        if self._reseeding:
            self._reseeding(self._watch.snapshot.generators if self._watch else [])
        if is_stream:
            private.on_reading_worker_info("num_workers", self._asked)
        if self._own_init:
            self._own_init(worker)
            self._watch = self._new_watch()
        patcher = Patcher()
        seams.MAP_FETCH.wrap(patcher, self._loading)
        seams.STREAM_FETCHER_INIT.wrap(patcher, self._opening)
        seams.STREAM_FETCH.wrap(patcher, self._streaming)

    def _new_watch(self) -> Watch | None:
        try:
            return Watch((self._dataset, self._collate))
        except Uncomparable:
            return None

    def _content(self) -> int:
        return int.from_bytes(self._watch.snapshot.content[:7]) if self._watch else 0

    def _asked(self) -> None:
        self._write(Report.ASKED, 1)

    def _initial_seed(self, original: Callable[[], int]) -> int:
        self._asked()
        return original()

    def _changed(self, surely: bool) -> bool:
        # A worker may open and close its files as it likes.
        return self._watch is None or self._watch.changed(surely, handles=False)

    def _loading(self, original: Function, fetcher: Any, indices: Any) -> Any:
        if fetcher.dataset is not self._dataset:
            return original(fetcher, indices)
        loaded = self._get(Report.LOADED)
        if isinstance(indices, str) and indices == COMPARE:
            return self._compare(loaded, surely=True)
        try:
            with self._seeds.loading():
                batch = original(fetcher, indices)
            if not loaded:
                self._after_first_batch(lambda: original(fetcher, indices))
            self._write(Report.SEEDED, self._seeds.seeded)
            self._write(Report.DRAWN, self._seeds.drawn)
            self._compare(loaded + 1, surely=loaded < 2 and bool(self._get(Report.OPENED)))
            return batch
        finally:
            self._write(Report.LOADED, loaded + 1)

    def _after_first_batch(self, load_again: Callable[[], object]) -> None:
        if self._changed(surely=True):
            self._write(Report.OPENED, 1)
            if not self._reseeding:
                self._seeds = SeedWatch()  # The script's own workers may each seed themselves once.
            with self._seeds.loading():
                load_again()
        self._write(Report.COPY, self._content() * (self._content() != self._received))
        private.on_reading_worker_info("seed", self._asked)
        Patcher().wrap(torch, "initial_seed", self._initial_seed)

    def _compare(self, loaded: int, surely: bool) -> None:
        if self._get(Report.CHANGED):
            return
        if loaded == 1 and not surely:
            self._write(Report.CLEAN, 1)
        elif self._changed(surely):
            late = self._watch.late if self._watch else loaded
            self._write(Report.CLEAN, max(loaded - 1 - late, 0))
            self._write(Report.CHANGED, 1)
        elif self._watch and not self._watch.unchecked:
            self._write(Report.CLEAN, loaded)

    def _opening(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        try:
            original(*args, **kwargs)
        except BaseException:
            self._write(Report.LOADED, FAILED)
            raise

    def _streaming(self, original: Function, fetcher: Any, indices: Any) -> Any:
        if fetcher.dataset is not self._dataset:
            return original(fetcher, indices)
        loaded, ended = self._get(Report.LOADED), True
        try:
            batch, ended = original(fetcher, indices), False
            if not loaded:
                self._write(Report.FIRST_BATCH, hash(tuple(map(tuple, digests_of(batch, False)))))
            return batch
        finally:
            if not self._get(Report.CHANGED) and self._changed(surely=ended or not loaded):
                self._write(Report.CHANGED, 1)
            self._write(Report.LOADED, loaded + 1)

    def _get(self, report: Report) -> int:
        return int(self._reports[self._row + report])

    def _write(self, report: Report, value: int) -> None:
        self._reports[self._row + report] = value
