"""Applies the loader keys as each pass over a DataLoader begins, to the loaders that allow them."""

import functools
import io
import multiprocessing
import sys
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any
from weakref import WeakKeyDictionary, ref

import torch
from torch.utils.data import DataLoader, IterableDataset

from ...errors import Declined
from ...probes.runtime import private, seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.state.snapshot import Uncomparable
from ...probes.state.watch import Watch
from ..common.fallback import decline, fall_back
from ..common.models import require_by_first_update
from ..common.values import NO_LOADER
from .constants import ITERABLE, OWN_ITERATOR, STATEFUL
from .iterable_style import StreamLoading, Unfit
from .map_style import MapLoading
from .tuned_loader import Settings, TunedLoader, apply

_CONNECTIONS = {("sqlite3", "Connection"), ("socket", "socket")}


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
    def __init__(self, wanted: Settings, runtime: Runtime) -> None:
        self._wanted = wanted
        self._maps, self._streams = MapLoading(runtime.patcher), StreamLoading(runtime.patcher)
        self._loaders: WeakKeyDictionary[DataLoader[Any], TunedLoader] = WeakKeyDictionary()
        # By label, since a loader may be built again for each epoch.
        self._given_up: dict[str, Declined] = {}
        self._trained_on: set[str] = set()
        # An iterator may outlive its loader, as in `for batch in DataLoader(...)`.
        self._tuned_of: WeakKeyDictionary[object, TunedLoader] = WeakKeyDictionary()
        # That of the latest batch, which is a training batch if a backward pass comes next.
        self._latest: TunedLoader | None = None
        self._model: ref[torch.nn.Module] | None = None
        self._applied = self._training = self._told = False
        self._early: list[_Pass] = []
        self._pass_of: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        self._latest_pass: _Pass | None = None
        seams.LOADER_ITER.wrap(runtime.patcher, self._starting)
        seams.ITERATOR_NEXT.wrap(runtime.patcher, self._fetching)
        runtime.subscribe(["data"], self._using)
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], self._backward)
        runtime.subscribe(["inference"], self._inference)
        runtime.on_update(self._updated)
        runtime.on_switch_off(self._restore)
        require_by_first_update(runtime, next(iter(wanted)), self._trains_on_one, NO_LOADER)

    def _restore(self) -> None:
        for loader, tuned in list(self._loaders.items()):
            apply(loader, tuned.own)

    def _starting(self, original: Function, loader: DataLoader[Any]) -> Any:
        # A loader inside a worker belongs to the dataset, and could not have workers.
        if multiprocessing.current_process().daemon:
            return original(loader)
        if loader not in self._loaders:
            tuned = self._loaders[loader] = TunedLoader.of(loader, self._wanted)
            tuned.refusal = self._given_up.get(tuned.label) or self._refusal(loader, tuned)
        tuned, iterator = self._loaders[loader], None
        if not tuned.refusal:
            try:
                iterator = self._begin(lambda: original(loader), loader, tuned)
            except (Uncomparable, Unfit) as reason:
                self._give_up(tuned, str(reason), 0, for_good=True)
        if iterator is None:
            apply(loader, tuned.own)
            iterator = original(loader)
        elif not self._training:
            self._early.append(self._pass_of.setdefault(iterator, _Pass()))
        self._tuned_of[iterator] = tuned
        return iterator

    def _using(self, call: Call) -> None:
        """A subclass may begin its passes without `DataLoader.__iter__`."""
        loader, iterator = call.subject, call.args[0]
        if call.label != "next" or iterator in self._tuned_of or not isinstance(loader, DataLoader):
            return
        if refusal := self._unfit_subclass(loader, iterator):
            self._tuned_of[iterator] = replace(TunedLoader.of(loader, {}), refusal=refusal)

    def _unfit_subclass(self, loader: DataLoader[Any], iterator: object = None) -> Declined | None:
        key = next(iter(self._wanted))
        if hasattr(type(loader), "state_dict"):
            return Declined(key, STATEFUL)
        return Declined(key, OWN_ITERATOR) if private.has_own_iterator(loader, iterator) else None

    def _refusal(self, loader: DataLoader[Any], tuned: TunedLoader) -> Declined | None:
        if refusal := self._unfit_subclass(loader):
            return refusal
        workers = tuned.new["num_workers"]
        for key in ("prefetch_factor", "persistent_workers"):
            if self._wanted.get(key) and not workers:
                return Declined(key, "the script's loader has no workers: set `num_workers` too")
        if isinstance(loader.dataset, IterableDataset):
            if tuned.changes_count and not workers:
                return Declined("num_workers", ITERABLE)
            if tuned.adds_workers and self._wanted.get("persistent_workers", True):
                tuned.new["persistent_workers"] = True
            elif tuned.adds_workers or tuned.changes_lifetime:
                return Declined("persistent_workers", ITERABLE)
        if self._wanted.get("pin_memory") and not torch.accelerator.is_available():
            return Declined("pin_memory", "there is no GPU to pin memory for")
        if tuned.new["pin_memory"] and not tuned.own["pin_memory"] and _is_on_device(loader):
            return Declined("pin_memory", "the dataset is on the device already")
        return None

    def _begin(self, start: Callable[[], Any], loader: DataLoader[Any], tuned: TunedLoader) -> Any:
        """The iterator, or None to leave this pass as the script has it."""
        is_stream = isinstance(loader.dataset, IterableDataset)
        if is_stream and tuned.changes_count and self._evaluates(tuned):
            return None  # Only a stream that is trained on has had its epoch verified.
        apply(loader, tuned.new)
        if not (tuned.changes_count or tuned.changes_lifetime):
            return start()
        watch = None
        # With as many lives as the script's own, workers see the same of the rank's copy.
        if tuned.changes_lifetime or not (tuned.own["num_workers"] and loader.num_workers):
            watch = Watch((loader.dataset, loader.collate_fn, loader.worker_init_fn))
        if watch and tuned.adds_workers:
            _check_handles(watch.snapshot.handles)
        if is_stream:
            iterator = self._streams.begin(start, loader, tuned, watch)
        else:
            give_up = functools.partial(self._give_up, tuned)
            iterator = self._maps.begin(start, loader, tuned, watch, give_up)
        tuned.watch, tuned.passes = watch, tuned.passes + 1
        return iterator

    def _evaluates(self, tuned: TunedLoader) -> bool:
        model = self._model() if self._model is not None else None
        trains = torch.is_grad_enabled() and (model is None or model.training)
        return not trains and tuned.label not in self._trained_on

    def _give_up(self, tuned: TunedLoader, reason: str, late: int, for_good: bool) -> None:
        if not for_good:
            if not self._told:
                self._told = True
                rest = "The rest of any such epoch is loaded without workers."
                notice = f"autotune: `num_workers`: {tuned.dataset_name} {reason}. {rest}"
                print(notice, file=sys.stderr)
            return
        if late:
            reason += f". That was found late: up to {late} of the batches so far may have differed"
        refusal = tuned.refusal = self._given_up[tuned.label] = tuned.declined(reason)
        if late or (self._training and tuned.label in self._trained_on):
            fall_back(refusal.key, refusal.reason, "for this loader")

    def _fetching(self, original: Function, iterator: object) -> Any:
        early = self._pass_of.get(iterator)
        try:
            batch = original(iterator)
        except StopIteration:
            if early:
                early.ended = True
            raise
        if early:
            early.without_gradients, early.ended = not torch.is_grad_enabled(), False
        self._latest, self._latest_pass = self._tuned_of.get(iterator), early
        return batch

    def _forward(self, call: Call) -> None:
        if self._model is None and isinstance(call.subject, torch.nn.Module):
            self._model = ref(call.subject)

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
            self._trained_on.add(self._latest.label)
            if self._latest.refusal:
                decline(self._latest.refusal.key, self._latest.refusal.reason)

    def _updated(self, optimizer: object) -> None:
        self._training = True


def _check_handles(handles: list[Any]) -> None:
    for each in handles:
        kind = type(each)
        if issubclass(kind, torch.Tensor):
            raise Unfit(f"holds tensors on {each.device}, which a worker process cannot use")
        if _is_open_file(each) or (kind.__module__, kind.__name__) in _CONNECTIONS:
            raise Unfit(
                f"holds an open {kind.__name__}, in which workers would move each other's place"
            )


def _is_open_file(value: Any) -> bool:
    if not issubclass(type(value), io.IOBase):
        return False
    try:
        return bool(value.fileno() > 2 and value.readable() and value.seekable())
    except (OSError, ValueError):
        return False


def _is_on_device(loader: DataLoader[Any]) -> bool:
    try:
        return any(map(torch.is_tensor, Watch(loader.dataset).snapshot.handles))
    except Uncomparable:
        return False  # Pinning itself then says so, at the first batch.
