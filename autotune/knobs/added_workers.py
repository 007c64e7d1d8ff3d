"""Keeps workers that the script did not ask for from serving a dataset that has since changed."""

import sys
from collections import deque
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakKeyDictionary

from ..probes.runtime.patching import Patcher
from ..probes.runtime.private import NEXT_INDEX, LoaderIterator
from ..remedies.dataset_state import GLANCE, fingerprint
from . import private

_NOTICE = (
    "autotune: `num_workers`: the script changed its dataset in the middle of an epoch. Workers "
    "hold older copies, so the rest of any such epoch is loaded without them."
)


@dataclass
class _Pass:
    # The batches that workers have been sent, and that the script has not yet been given.
    ordered: deque[Any] = field(default_factory=deque)
    # What the workers copied, and how it was then.
    copied: object = None
    state: int | None = None
    fetch: Callable[[Any], Any] | None = None


class AddedWorkers:
    def __init__(self, patcher: Patcher) -> None:
        self._passes: WeakKeyDictionary[object, _Pass] = WeakKeyDictionary()
        self._told = False
        patcher.wrap(LoaderIterator, NEXT_INDEX, self._ordering)
        patcher.wrap(private.WorkerIterator, private.NEXT_DATA, self._fetching)

    def starting(self, iterator: object) -> None:
        """Before its workers are sent anything."""
        self._passes[iterator] = _Pass()

    def started(self, iterator: object, copied: object) -> None:
        if current := self._passes.get(iterator):
            current.copied, current.state = copied, fingerprint(copied, GLANCE)

    def _ordering(self, original: Callable[..., Any], iterator: object) -> Any:
        indices = original(iterator)
        if current := self._passes.get(iterator):
            current.ordered.append(indices)
        return indices

    def _fetching(self, original: Callable[..., Any], iterator: object) -> Any:
        current = self._passes.get(iterator)
        if current is None:
            return original(iterator)
        if not current.ordered and not current.fetch:
            return original(iterator)  # The epoch is over.
        if not current.fetch and fingerprint(current.copied, GLANCE) != current.state:
            current.fetch = private.replace_workers(iterator)
            if not self._told:
                print(_NOTICE, file=sys.stderr)
                self._told = True
        if not current.ordered:
            getattr(iterator, NEXT_INDEX)()
        indices = current.ordered.popleft()
        return current.fetch(indices) if current.fetch else original(iterator)
