"""Begins a pass over a map-style dataset with other workers, and the same samples."""

from collections.abc import Callable
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...probes.runtime import seams
from ...probes.runtime.patching import Patcher
from ...probes.state.watch import Watch
from ..common import private
from .epochs import CHANGED_IN_RANK, GiveUp, Pass, Passes, has_changed
from .reseeding import ByWorker
from .tuned_loader import TunedLoader, borrowing, draw_as_a_new_iterator
from .worker_watch import WorkerWatch


class MapLoading:
    def __init__(self, patcher: Patcher) -> None:
        self._passes = Passes(patcher)
        self._beginning: Pass | None = None
        seams.ITERATOR_RESET.wrap(patcher, self._resetting)

    def begin(
        self,
        start: Callable[[], Any],
        loader: DataLoader[Any],
        tuned: TunedLoader,
        watch: Watch | None,
        give_up: GiveUp,
    ) -> Any:
        left = None if loader.num_workers else tuned.watch
        # The script broke off the last pass, before its last batches had been compared.
        if left and left.unchecked and left.changed(surely=True, handles=False):
            give_up(CHANGED_IN_RANK, left.late, True)
            return None
        borrowed = _same_epoch(loader, tuned, watch) if watch and tuned.passes else {}
        if loader.num_workers and private.kept_iterator(loader) is None:
            shortened = tuned.changes_lifetime and not loader.persistent_workers
            reseeding = ByWorker(tuned.adds_workers) if tuned.adds_workers or shortened else None
            borrowed["worker_init_fn"] = tuned.workers = WorkerWatch(loader, reseeding)
        fresh = not (left and watch and left.snapshot.content == watch.snapshot.content)
        current = Pass(watch, tuned.workers, give_up, tuned.own["num_workers"], fresh=fresh)
        self._beginning = current
        try:
            with borrowing(loader, tuned, **borrowed):
                iterator = start()
        finally:
            self._beginning = None
        if not loader.num_workers:
            private.restart_sampler(iterator)  # As an iterator with workers does.
            self._passes.starting(iterator, current)
        return iterator

    def _resetting(
        self, original: Callable[..., None], iterator: object, /, *args: Any, **kwargs: Any
    ) -> None:
        current, self._beginning = self._beginning, None
        if current:
            self._passes.starting(iterator, current)
        if current and not current.own_workers:
            # With workers a sampler is started twice, and some count their epochs that way.
            private.reset_keeping_indices(lambda: original(iterator, *args, **kwargs), iterator)
        else:
            original(iterator, *args, **kwargs)


def _same_epoch(loader: DataLoader[Any], tuned: TunedLoader, watch: Watch) -> dict[str, object]:
    """See to the dataset and the random stream that the script's own workers would have had."""
    if not tuned.changes_lifetime:
        return {}
    assert tuned.watch is not None
    stale = not watch.snapshot.is_as_copied(tuned.watch.snapshot)
    if not loader.persistent_workers:
        if stale:
            raise tuned.declined("was changed, which the script's own workers would not have seen")
        # The script's own workers would go on, and draw no new seed.
        seed = (torch.initial_seed() + tuned.passes * 1_000_003) % 2**63
        return {"generator": torch.Generator().manual_seed(seed)}
    kept = private.kept_iterator(loader)
    assert tuned.workers is not None
    # The script may still be using an unfinished pass, which a reset would rewind.
    if kept is None or stale or not private.is_idle(kept) or has_changed(kept, tuned.workers):
        private.forget_iterator(loader)
    else:
        draw_as_a_new_iterator(loader)
    return {}
