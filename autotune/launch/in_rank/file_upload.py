"""Under a scheduler with no shared disk, brings the other nodes' files to autotune's folder.

Ranks that cannot see that folder post their files in the job's own c10d store, and one rank that
can see it collects them. Nothing new listens, and no collective is added.
"""

import contextlib
import os
import re
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec

from ...probes import status
from ...probes.runtime import private
from ...probes.runtime.ranks import distributed, own_keys
from .. import file_transfer
from ..plan import OWN_LAUNCH, SALVAGE, USERS_LAUNCH

# How long to wait for the others' files, when all stop together and when the script has ended.
_TOGETHER_S, _ALONE_S = 300.0, 10.0
_POLL_S = 0.05


class FileUploader:
    def __init__(self, folder: Path, store: Any, rank: int, away: bool) -> None:
        self._folder, self._store, self._away = folder, store, away
        own = re.compile(
            rf"/(rank|done|pulse|failure)-{rank}\b|{'progress' if rank == 0 else '$^'}"
        )
        self._outbox = file_transfer.Outbox(folder, own.search)
        self._collected = 0
        self._idle = False

    @classmethod
    def if_needed(cls, folder: Path, rank: int, world_size: int) -> "FileUploader | None":
        one_node = world_size in (1, int(os.environ.get("LOCAL_WORLD_SIZE", 0)))
        if one_node or not distributed() or status.marked(folder, OWN_LAUNCH):
            return None
        with contextlib.suppress(RuntimeError):
            # A connection of our own: the training thread blocks the shared one while it waits.
            store = own_keys("uploader", private.default_store().clone())
            away = not status.marked(folder, USERS_LAUNCH)
            if store.add("away" if away else "home", 1) == 1 or away:
                return cls(folder, store, rank, away)
        return None

    def exchange(self, training: bool, saved: bool) -> None:
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            if self._away:
                if self._store.check([SALVAGE]):
                    status.mark(self._folder, SALVAGE)
                self._post(file_transfer.EVERYTHING if saved else file_transfer.STATUS)
            elif not self._idle:
                if status.marked(self._folder, SALVAGE):
                    self._store.set(SALVAGE, "")
                self._collect()
                self._idle = training and not self._count("away")

    def finish(self, together: bool) -> None:
        # The store may have gone down with a rank that has ended.
        with contextlib.suppress(RuntimeError, OSError, ValueError):
            if self._away:
                self._post(file_transfer.EVERYTHING)
                self._store.add("finished", 1)
                return
            deadline = time.monotonic() + (_TOGETHER_S if together else _ALONE_S)
            while self._count("finished") < self._count("away") and time.monotonic() < deadline:
                self._collect()
                time.sleep(_POLL_S)
            self._collect()

    def _count(self, key: str) -> int:
        return int(self._store.add(key, 0))

    def _post(self, subfolders: Sequence[str]) -> None:
        if self._count("home"):
            for chunk in self._outbox.chunks(subfolders):
                number = self._store.add("posted", 1)
                self._store.set(f"chunk-{number}", msgspec.msgpack.encode(chunk))

    def _collect(self) -> None:
        while self._store.check([key := f"chunk-{self._collected + 1}"]):
            content = self._store.get(key)
            self._store.delete_key(key)
            self._collected += 1
            file_transfer.deliver(
                self._folder, msgspec.msgpack.decode(content, type=file_transfer.FileChunk)
            )
