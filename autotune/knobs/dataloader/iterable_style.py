"""Begins a pass over an IterableDataset with other workers, if it shares itself out among them."""

from collections import Counter
from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.runtime import seams
from ...probes.runtime.patching import Function, Patcher
from ...probes.state.watch import Watch
from ..common import private
from .reseeding import ForStream
from .tuned_loader import TunedLoader, borrowing, draw_as_a_new_iterator
from .worker_watch import FAILED, Report, WorkerWatch

_ONE_WORKER = "`num_workers: 1` loads ahead without a split"


class Unfit(Exception):
    """The pass has not begun. The message completes a sentence about the dataset."""


class StreamLoading:
    def __init__(self, patcher: Patcher) -> None:
        # Not by loader, which may be built again for each epoch, as may the dataset.
        self._starts: Counter[type] = Counter()
        self._latest: Any = WeakIdKeyDictionary()
        self._added: WeakKeyDictionary[object, TunedLoader] = WeakKeyDictionary()
        seams.WORKERS_NEXT_DATA.wrap(patcher, self._next)

    def begin(
        self,
        start: Callable[[], Any],
        loader: DataLoader[Any],
        tuned: TunedLoader,
        watch: Watch | None,
    ) -> Any:
        other_shares = max(tuned.own["num_workers"], 1) != loader.num_workers
        if other_shares and _has_length_per_worker(loader.dataset):
            raise Unfit("counts its epoch in each worker, so other workers change its length")
        if watch:
            self._keep_or_replace_workers(loader, tuned, watch)
        if private.kept_iterator(loader) is not None:
            return start()
        starts = self._starts[type(loader.dataset)]
        workers = WorkerWatch(loader, ForStream(starts, not loader.generator) if watch else None)
        generator = loader.generator or torch.default_generator
        state = generator.get_state()
        with borrowing(loader, tuned, worker_init_fn=workers):
            iterator = start()
        unchecked = other_shares and loader.dataset not in self._latest
        if unchecked and (reason := _unsplit(iterator, workers)):
            private.end_workers(iterator)
            generator.set_state(state)
            raise Unfit(reason)
        self._starts[type(loader.dataset)] += 1
        self._latest[loader.dataset] = workers
        if watch:
            self._added[iterator] = tuned
        return iterator

    def _keep_or_replace_workers(
        self, loader: DataLoader[Any], tuned: TunedLoader, watch: Watch
    ) -> None:
        """Added workers persist, so that what a stream notes in itself lasts, as in the rank."""
        workers, kept = self._latest.get(loader.dataset), private.kept_iterator(loader)
        keeps_state = workers and any(workers.read(Report.CHANGED))
        same = tuned.watch and watch.snapshot.is_as_copied(tuned.watch.snapshot)
        # The script may still be using an unfinished pass, which a reset would rewind.
        if kept is not None and same and (keeps_state or private.is_idle(kept)):
            draw_as_a_new_iterator(loader)
        elif keeps_state:
            raise Unfit("needs new workers, and what it noted in the last ones is lost")
        else:
            private.forget_iterator(loader)

    def _next(self, original: Function, iterator: object) -> Any:
        tuned = self._added.get(iterator)
        if tuned and tuned.watch and tuned.watch.changed():
            raise tuned.declined(
                "was changed by the script in the middle of an epoch. Its workers hold older "
                "copies, and a stream cannot be taken over from them"
            )
        return original(iterator)


def _unsplit(iterator: object, workers: WorkerWatch) -> str | None:
    private.wait_for_workers(iterator, lambda: all(workers.read(Report.LOADED)))
    if not all(0 < count < FAILED for count in workers.read(Report.LOADED)):
        return None  # The script gets the worker's own error with its first batch.
    if not all(workers.read(Report.ASKED)):
        return f"does not split itself between workers, so each would load all of it. {_ONE_WORKER}"
    firsts = list(filter(None, workers.read(Report.FIRST_BATCH)))
    if len(set(firsts)) < len(firsts):
        return f"gives the same samples in several workers. {_ONE_WORKER}"
    return None


def _has_length_per_worker(dataset: object) -> bool:
    """webdataset's `with_epoch`, also inside a framework's wrapper."""
    attributes = getattr(dataset, "__dict__", {})
    if isinstance(count := attributes.get("nsamples"), int) and count > 0:
        return True
    return "dataset" in attributes and _has_length_per_worker(attributes["dataset"])
