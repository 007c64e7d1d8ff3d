"""Applies the loader keys as each pass over a DataLoader begins, and keeps its samples the same."""

import contextlib
import multiprocessing
import sys
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any
from weakref import WeakKeyDictionary

import torch
from torch.utils.data import DataLoader, IterableDataset

from ..errors import Declined
from ..probes.runtime.events import Call, Runtime
from ..probes.runtime.private import LoaderIterator
from ..remedies import dataset_state
from ..remedies.dataset_state import THOROUGH, fingerprint
from . import private
from .added_workers import AddedWorkers
from .loader import ITERABLE, KEYS
from .models import require_by_first_update
from .reseeding import Reseeding
from .values import NO_LOADER


@dataclass
class _Tuned:
    # The script's own values of the keys.
    own: dict[str, Any]
    # Such a loader is left alone, which is an error only if the script trains on it.
    refusal: Declined | None
    passes: int = 0
    # The dataset as the last workers to start saw it.
    copied: int | None = None

    @property
    def persisted(self) -> bool:
        return bool(self.own["persistent_workers"] and self.own["num_workers"])


@dataclass
class _Pass:
    """A pass over a tuned loader that began before the first update."""

    inferred: bool = False
    without_gradients: bool = False
    ended: bool = False

    @property
    def evaluates(self) -> bool:
        # A training batch may go through a frozen model too, but a backward pass then follows.
        return self.inferred and (self.without_gradients or self.ended)


class Loading:
    def __init__(self, wanted: dict[str, Any], runtime: Runtime) -> None:
        self._wanted = wanted
        self._loaders: WeakKeyDictionary[object, _Tuned] = WeakKeyDictionary()
        self._added = AddedWorkers(runtime.patcher)
        # An iterator may outlive its loader, as in `for batch in DataLoader(...)`.
        self._refused: WeakKeyDictionary[object, Declined] = WeakKeyDictionary()
        # Why the loader of the latest batch was left alone, if it was.
        self._latest: Declined | None = None
        self._applied = self._training = False
        self._early: list[_Pass] = []
        self._pass_of: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        self._latest_pass: _Pass | None = None
        self._adding_workers = False
        runtime.patcher.wrap(DataLoader, "__iter__", self._starting)
        runtime.patcher.wrap(LoaderIterator, "__next__", self._fetching)
        runtime.patcher.wrap(LoaderIterator, private.RESET_ITERATOR, self._resetting)
        runtime.subscribe(["backward"], self._backward)
        runtime.subscribe(["inference"], self._inference)
        runtime.on_update(self._updated)
        require_by_first_update(runtime, next(iter(wanted)), self._trains_on_one, NO_LOADER)

    def _starting(self, original: Callable[..., Any], loader: DataLoader[Any]) -> Any:
        # A loader inside a worker belongs to the dataset, and could not have workers.
        if multiprocessing.current_process().daemon:
            return original(loader)
        if loader not in self._loaders:
            own = {key: getattr(loader, key) for key in KEYS}
            self._loaders[loader] = _Tuned(own, self._refusal(loader, own))
        tuned = self._loaders[loader]
        if tuned.refusal:
            iterator = original(loader)
            self._refused[iterator] = tuned.refusal
            return iterator
        self._set_attributes(loader, tuned)
        had_workers = bool(tuned.own["num_workers"])
        self._adding_workers = bool(loader.num_workers) and not had_workers
        try:
            with self._same_epochs(loader, tuned):
                iterator = original(loader)
        finally:
            self._adding_workers = False
        if had_workers and not loader.num_workers:
            private.restart_sampler(iterator)  # As an iterator with workers does.
        elif loader.num_workers and not had_workers:
            self._added.started(iterator, _copied(loader))
        tuned.passes += 1
        if not self._training:
            self._early.append(self._pass_of.setdefault(iterator, _Pass()))
        return iterator

    def _refusal(self, loader: DataLoader[Any], own: dict[str, Any]) -> Declined | None:
        new = own | self._wanted
        changed = [key for key in KEYS if new[key] != own[key]]
        for key in ("num_workers", "persistent_workers"):
            if key in changed and isinstance(loader.dataset, IterableDataset):
                return Declined(key, ITERABLE)
        for key in ("prefetch_factor", "persistent_workers"):
            if self._wanted.get(key) and not new["num_workers"]:
                return Declined(key, "the script's loader has no workers: set `num_workers` too")
        adds_workers = new["num_workers"] and not own["num_workers"]
        if adds_workers and (reason := dataset_state.unfit_for_workers(_copied(loader))):
            return Declined("num_workers", f"{type(loader.dataset).__name__} {reason}")
        if self._wanted.get("pin_memory") and not torch.accelerator.is_available():
            return Declined("pin_memory", "there is no GPU to pin memory for")
        pins = "pin_memory" in changed and new["pin_memory"]
        if pins and dataset_state.holds_device_tensors(loader.dataset):
            return Declined("pin_memory", "the dataset is on the device already")
        return None

    def _set_attributes(self, loader: DataLoader[Any], tuned: _Tuned) -> None:
        new = tuned.own | self._wanted
        if new["num_workers"]:
            new["prefetch_factor"] = new["prefetch_factor"] or 2
        else:
            new.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        # The loader refuses to have `persistent_workers` assigned.
        vars(loader).update(new)

    @contextlib.contextmanager
    def _same_epochs(self, loader: DataLoader[Any], tuned: _Tuned) -> Iterator[None]:
        """Start a pass with the dataset and the random stream that the script's own would have."""
        borrowed: dict[str, Any] = {}
        lifetime_changed = loader.persistent_workers != tuned.persisted
        if lifetime_changed and tuned.passes:
            stale = fingerprint(_copied(loader), THOROUGH) != tuned.copied
            if loader.persistent_workers:
                _continue_or_restart(loader, stale)
            elif stale:
                key = "persistent_workers" if loader.num_workers else "num_workers"
                reason = "the script has changed its dataset, which its own workers would not see"
                raise Declined(key, reason)
            else:
                # The script's own workers would go on, and draw no new seed.
                seed = (torch.initial_seed() + tuned.passes * 1_000_003) % 2**63
                borrowed["generator"] = torch.Generator().manual_seed(seed)
        if self._adding_workers or (lifetime_changed and tuned.persisted):
            borrowed["worker_init_fn"] = Reseeding(
                loader.collate_fn, loader.worker_init_fn, self._adding_workers
            )
        if self._adding_workers:
            borrowed["in_order"] = True  # As it is without workers, whatever the script passed.
        if self._adding_workers and _may_fork():
            borrowed["multiprocessing_context"] = "fork"
        own = {name: getattr(loader, name) for name in borrowed}
        try:
            for name, value in borrowed.items():
                setattr(loader, name, value)
            yield
        finally:
            for name, value in own.items():
                setattr(loader, name, value)
        if lifetime_changed:
            tuned.copied = fingerprint(_copied(loader), THOROUGH)

    def _resetting(
        self, original: Callable[..., None], iterator: object, /, *args: Any, **kwargs: Any
    ) -> None:
        # With workers a sampler is started twice, and some count their epochs that way.
        if self._adding_workers:
            self._added.starting(iterator)
            private.reset_keeping_indices(lambda: original(iterator, *args, **kwargs), iterator)
        else:
            original(iterator, *args, **kwargs)

    def _fetching(self, original: Callable[..., Any], iterator: object) -> Any:
        early = self._pass_of.get(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            if early:
                early.ended = True
            raise
        if early:
            early.without_gradients, early.ended = not torch.is_grad_enabled(), False
        self._latest, self._latest_pass = self._refused.get(iterator), early
        return batch

    def _inference(self, call: Call) -> None:
        if self._latest_pass and not self._latest_pass.ended:
            self._latest_pass.inferred = True

    def _trains_on_one(self) -> bool:
        return self._applied or not all(each.evaluates for each in self._early)

    def _backward(self, call: Call) -> None:
        self._applied = self._trains_on_one()
        # The batch that was fetched last before a backward pass is a training batch. Later it may
        # be an evaluation's, and a loader that is left alone is no reason to end a long run.
        if self._latest and not self._training:
            raise self._latest

    def _updated(self, optimizer: object) -> None:
        self._training = True


def _continue_or_restart(loader: DataLoader[Any], stale: bool) -> None:
    kept = private.kept_iterator(loader)
    # The script may still be using an unfinished pass, which a reset would rewind.
    if kept is None or stale or not private.is_idle(kept):
        private.forget_iterator(loader)
        return
    # What a new iterator does before its workers start.
    private.restart_sampler(kept)
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)


def _copied(loader: DataLoader[Any]) -> tuple[object, object]:
    return loader.dataset, loader.collate_fn


def _may_fork() -> bool:
    """A script without workers need be neither picklable nor safe to import a second time."""
    return sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None
