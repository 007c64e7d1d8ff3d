"""Who this rank is, and how ranks agree on something without a collective."""

import contextlib
import os
import sys
from collections.abc import Callable
from datetime import timedelta
from pathlib import Path
from typing import Any, NoReturn

import torch.distributed as dist

from .. import status
from . import private

_PATIENCE = timedelta(minutes=5)


def distributed() -> bool:
    return dist.is_available() and dist.is_initialized()


def own_keys(namespace: str, store: Any) -> Any:
    """A view of the script's store in which our keys cannot meet its own."""
    return dist.PrefixStore(f"autotune/{namespace}", store)  # type: ignore[attr-defined]


class Peers:
    """This rank and the others, as they are when training has begun."""

    def __init__(self, namespace: str) -> None:
        self._store = None
        self.backend: str | None = None
        self.before_stop: Callable[[], object] = lambda: None
        if distributed():
            self.rank, self.world_size = dist.get_rank(), dist.get_world_size()
            named = str(dist.get_backend())
            self.backend = dist.get_backend_config() if named == dist.Backend.UNDEFINED else named
            self._store = own_keys(namespace, private.default_store())
        else:
            self.rank = int(os.environ.get("RANK", 0))
            self.world_size = int(os.environ.get("WORLD_SIZE", 1))

    @property
    def leads(self) -> bool:
        """Without a process group nothing ties the ranks together, so each decides for itself."""
        return self._store is None or self.rank == 0

    def publish(self, key: str, value: str) -> None:
        if self._store is not None:
            self._store.set(key, value)

    def receive(self, key: str) -> str:
        assert self._store is not None
        self._store.wait([key], _PATIENCE)
        return str(self._store.get(key), "utf-8")

    def stop_together(self, folder: Path) -> NoReturn:
        """End this process once every rank has come here.

        Nothing is unwound: the script's `finally` blocks and exit handlers would take a cut-short
        run for a finished one, and might publish it.
        """
        flush_output()
        status.mark_done(folder, self.rank, self.world_size)
        self.before_stop()
        # The store goes down with the rank that hosts it, by which time all have arrived.
        with contextlib.suppress(RuntimeError):
            if self._store is not None:
                if self._store.add("stopping", 1) == self.world_size:
                    self._store.set("stopped", "")
                self._store.wait(["stopped"], _PATIENCE)
        os._exit(0)


def flush_output() -> None:
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()
