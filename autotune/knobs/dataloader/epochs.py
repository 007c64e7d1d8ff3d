"""Follows each pass whose workers are not the script's own, and ends it if that comes to matter."""

import functools
import operator
import threading
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any, Protocol
from weakref import WeakKeyDictionary

from ...probes.runtime import seams
from ...probes.runtime.patching import Function, Patcher
from ...probes.runtime.private import NEXT_INDEX
from ...probes.state.watch import Watch
from ..common import private
from .seed_watch import SeedWatch
from .worker_watch import COMPARE, Report, WorkerWatch

CHANGES_ITSELF = "changes itself as it loads, and each worker has a copy of its own"
SEEDS = (
    "seeds a global random generator in some batches and draws from it in others, whose samples "
    "then depend on the number of workers"
)
_REST_MAY_DIFFER = ", so the rest of this epoch may differ"
CHANGED_BY_SCRIPT = "was changed by the script in the middle of an epoch"
CHANGED_IN_RANK = (
    "changed before its iterator had ended, which the script's own workers would not have seen or "
    "kept, so later batches may differ"
)


class GiveUp(Protocol):
    def __call__(self, reason: str, late: int, for_good: bool) -> None:
        """`late` batches may have differed from the script's own."""


@dataclass
class Pass:
    # The rank's own copy of the dataset, and the workers' copies.
    watch: Watch | None
    workers: WorkerWatch | None
    give_up: GiveUp
    own_workers: int
    # The batches that workers have been sent, and that the script has not yet been given.
    ordered: deque[Any] = field(default_factory=deque)
    handed_out: int = 0
    # What the workers had loaded in earlier passes.
    loaded_before: list[int] = field(default_factory=list)
    ended: bool = False
    # Loads a batch in this process, once the workers are gone.
    fetch: Callable[[Any], Any] | None = None
    # Whether the dataset is new or was changed since the last pass. Its first batch may then open
    # a file, or fill a cache.
    fresh: bool = False
    # Of the batches that the rank loads in place of the script's own workers.
    seeds: SeedWatch = field(default_factory=SeedWatch)

    def compare_in_rank(self, surely: bool) -> None:
        """In a pass that does without the script's own workers."""
        if not self.ended and self.seeds.seeded & self.seeds.drawn:
            self.ended = True
            self.give_up(SEEDS + _REST_MAY_DIFFER, 0, True)
        if self.ended or not (self.watch and self.watch.changed(surely, handles=False)):
            return
        if not (self.fresh and self.handed_out == 1):
            self.ended = True
            self.give_up(CHANGED_IN_RANK, self.watch.late, True)


class Passes:
    def __init__(self, patcher: Patcher) -> None:
        self._passes: WeakKeyDictionary[object, Pass] = WeakKeyDictionary()
        # The pass whose batch the rank is about to load, by thread.
        self._in_rank: dict[threading.Thread, Pass] = {}
        seams.MAP_FETCH.wrap(patcher, self._loading)
        seams.ITERATOR_NEXT_INDEX.wrap(patcher, self._ordering)
        seams.WORKERS_NEXT_DATA.wrap(patcher, self._from_workers)
        seams.RANK_NEXT_DATA.wrap(patcher, self._from_the_rank)

    def starting(self, iterator: object, current: Pass) -> None:
        """Before its workers are sent anything."""
        self._passes[iterator] = current
        current.loaded_before = current.workers.read(Report.LOADED) if current.workers else []

    def _ordering(self, original: Function, iterator: object) -> Any:
        indices = original(iterator)
        if (current := self._passes.get(iterator)) and current.workers:
            current.ordered.append(indices)
        return indices

    def _from_the_rank(self, original: Function, iterator: object) -> Any:
        """The script's own workers would have changed only their copies, and seen no change."""
        current = self._passes.get(iterator)
        if current is None:
            return original(iterator)
        self._in_rank[threading.current_thread()] = current
        try:
            batch = original(iterator)
        except StopIteration:
            current.compare_in_rank(surely=True)
            raise
        finally:
            self._in_rank.pop(threading.current_thread(), None)
        current.handed_out += 1
        current.compare_in_rank(surely=current.handed_out <= 2)
        return batch

    def _loading(self, original: Function, fetcher: object, indices: object) -> Any:
        """Without the sampler, which runs in the rank in any case and may seed as it likes."""
        thread = threading.current_thread()
        current = self._in_rank.pop(thread, None)
        # Another thread would count the loop's draws, and two could not undo their patches in turn.
        if current is None or thread is not threading.main_thread():
            return original(fetcher, indices)
        with current.seeds.loading():
            return original(fetcher, indices)

    def _from_workers(self, original: Function, iterator: object) -> Any:
        current = self._passes.get(iterator)
        if current is None:
            return original(iterator)
        if current.fetch:
            if not current.ordered:
                getattr(iterator, NEXT_INDEX)()
            return current.fetch(current.ordered.popleft())
        if not current.ordered:
            return original(iterator)  # The epoch is over.
        indices = current.ordered.popleft()
        batch = original(iterator)
        if not current.ended and self._must_end(iterator, current):
            current.ended = True
            if not current.own_workers:
                # Nothing that the workers did has reached the rank's copy, which is the true one.
                current.fetch = private.replace_workers(iterator)
                batch = current.fetch(indices)
        current.handed_out += 1
        return batch

    def _must_end(self, iterator: object, current: Pass) -> bool:
        first, last = not current.handed_out, not current.ordered
        rest = _REST_MAY_DIFFER if current.own_workers else ""
        if self._workers_changed(iterator, current):
            current.give_up(CHANGES_ITSELF + rest, _unchecked_batches(current), True)
            return True
        if _of_any_worker(current, Report.SEEDED) & _of_any_worker(current, Report.DRAWN):
            current.give_up(SEEDS + rest, 0, True)
            return True
        # A sampler may change the dataset as it starts. Later, only added workers miss a change.
        watch = current.watch if first or not current.own_workers else None
        if watch and watch.changed(surely=first or last):
            late = watch.late
            current.give_up(CHANGED_BY_SCRIPT, late, bool(late or current.own_workers))
            return True
        return False

    def _workers_changed(self, iterator: object, current: Pass) -> bool:
        workers = current.workers
        assert workers is not None
        if not current.handed_out and not any(current.loaded_before):
            if workers.read(Report.OPENED)[0] or workers.read(Report.SEEDED)[0]:
                # Only what every worker does once, whatever its batch, is no part of the data.
                sent = len(current.ordered) + 1
                private.wait_for_workers(iterator, lambda: sum(workers.read(Report.LOADED)) >= sent)
        elif not current.ordered and workers.read(Report.CLEAN) != workers.read(Report.LOADED):
            private.ask_workers(iterator, COMPARE)
        reports = zip(workers.read(Report.LOADED), workers.read(Report.OPENED), strict=True)
        disagree = len({opened for loaded, opened in reports if loaded}) > 1
        return disagree or any(workers.read(Report.CHANGED))


def has_changed(iterator: object, workers: WorkerWatch) -> bool:
    """Whether idle workers differ from new ones. A file that they hold may have been replaced."""
    if any(workers.read(Report.OPENED)):
        private.ask_workers(iterator, COMPARE)
    reports = zip(workers.read(Report.LOADED), workers.read(Report.COPY), strict=True)
    copies = [copy for loaded, copy in reports if loaded]
    # What differs between workers may come from their seeds, which new ones would draw anew.
    seeded = len(set(copies)) > 1 or (len(copies) == 1 and copies[0])
    return bool(seeded or any(workers.read(Report.CHANGED) + workers.read(Report.ASKED)))


def _of_any_worker(current: Pass, report: Report) -> int:
    assert current.workers is not None
    return functools.reduce(operator.or_, current.workers.read(report))


def _unchecked_batches(current: Pass) -> int:
    """Those that were handed out since the first that may have changed a copy."""
    assert current.workers is not None
    changed, clean = (current.workers.read(each) for each in (Report.CHANGED, Report.CLEAN))
    firsts = [
        max(clean[worker] - current.loaded_before[worker], 0) * len(clean) + worker
        for worker in range(len(clean))
        if changed[worker]
    ]
    return max(current.handed_out - min(firsts, default=current.handed_out), 0)
