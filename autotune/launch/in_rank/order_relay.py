"""Between two blocks of a live job: sends the ranks' records out, and brings the next order in.

One rank that sees autotune's folder does both for all, through the job's own store.
"""

import dataclasses
import json
import time
import zlib
from datetime import timedelta
from pathlib import Path
from typing import Any

from ...probes import status
from ...probes.records import RankRecord, record_path, write_json
from ...probes.runtime.private import default_store
from ...probes.runtime.ranks import distributed, own_keys
from .. import orders
from ..orders import Order

_POLL_S = 0.005
# The supervisor ends a job that hangs, and may itself be suspended for long.
_PATIENCE = timedelta(days=1)


class OrderRelay:
    def __init__(self, folder: Path) -> None:
        self._folder, self._block = folder, 0
        self._sees_folder = orders.orders_path(folder).exists()
        self._store = own_keys("orders", default_store()) if distributed() else None
        self._relays = self._sees_folder
        if self._store and self._sees_folder:
            self._relays = self._store.add("relays", 1) == 1

    def exchange(self, record: RankRecord) -> Order:
        """Waits for all ranks, and then for the search."""
        block, self._block = self._block, self._block + 1
        if self._store is None:
            write_json(record_path(self._folder, record.rank), record)
            return self._next_order(block, record.rank, record.world_size)
        store = own_keys(str(block), self._store)
        if not self._sees_folder:
            record.trace = None
        store.set(str(record.rank), zlib.compress(json.dumps(dataclasses.asdict(record)).encode()))
        if store.add("arrived", 1) == record.world_size and not self._store.add("relays", 0):
            store.set("order", Order().encode())
        if self._relays:
            self._collect(store, record.world_size)
            store.set("order", self._next_order(block, 0, 1).encode())
        store.wait(["order"], _PATIENCE)
        return Order.decode(store.get("order").decode())

    def _collect(self, store: Any, world_size: int) -> None:
        for rank in range(world_size):
            store.wait([str(rank)], _PATIENCE)
            record = json.loads(zlib.decompress(store.get(str(rank))))
            write_json(record_path(self._folder, rank), record)
            store.delete_key(str(rank))

    def _next_order(self, block: int, part: int, parts: int) -> Order:
        if not self._sees_folder:
            return Order()
        status.mark_done(self._folder, part, parts, orders.block_name(block))
        while (order := orders.read(self._folder, block + 1)) is None:
            time.sleep(_POLL_S)
        return order
