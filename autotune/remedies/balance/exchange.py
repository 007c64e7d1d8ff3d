"""Lets ranks tell each other a little, step by step, without a collective."""

import json
import time
from functools import cached_property
from typing import Any

import torch.distributed as dist

from ...probes.runtime.attempts import fresh_keys
from ...probes.runtime.private import default_store

_FIRST_PAUSE_S, _LONGEST_PAUSE_S = 1e-4, 2e-3


class Exchange:
    """In each round every rank calls `post` and later `collect`. Only the first `post` waits."""

    def __init__(self, name: str) -> None:
        self.rank, self.ranks = dist.get_rank(), dist.get_world_size()
        self._patience_s = default_store().timeout.total_seconds()
        self._name = name
        self._round = 0

    @cached_property
    def _store(self) -> Any:
        return fresh_keys(self._name, range(self.ranks))

    def post(self, message: object) -> None:
        self._round += 1
        self._store.append(str(self._round), json.dumps([self.rank, message]) + "\n")

    def collect(self) -> list[Any]:
        """This round's messages, by rank."""
        pause, deadline = _FIRST_PAUSE_S, time.monotonic() + self._patience_s
        while len(lines := self._store.get(str(self._round)).splitlines()) < self.ranks:
            if time.monotonic() > deadline:
                raise TimeoutError(
                    f"only {len(lines)} of {self.ranks} ranks have reached this step"
                )
            time.sleep(pause)
            pause = min(2 * pause, _LONGEST_PAUSE_S)
        # Whoever has posted in this round is done with the one before.
        if self._round % self.ranks == self.rank:
            self._store.delete_key(str(self._round - 1))
        return [message for _, message in sorted(map(json.loads, lines))]
