"""The private parts of torch's DataLoader that `cache_dataset` uses.

`tests/knobs/test_cache_dataset.py` fails when torch moves one of them.
"""

from collections.abc import Callable
from typing import Any

from torch.utils.data import dataloader

from .private import WorkerIterator

# Gets each of the workers' batches as it is handed out.
RECEIVED = "_process_data"


def is_stock(iterator: object) -> bool:
    return type(iterator) in (dataloader._SingleProcessDataLoaderIter, WorkerIterator)


def set_collate(iterator: Any, collate: Callable[..., Any]) -> None:
    """After the base class's `__init__`, and before fetchers or workers are made."""
    iterator._collate_fn = collate
