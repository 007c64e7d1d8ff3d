"""Keeps the result of a slow, deterministic `__getitem__` across epochs."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..errors import UsageError
from .base import Config, Knob
from .loader import NO_LOADER
from .values import check_choice

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary

PLACES = ("memory", "disk")
LIMIT_VARIABLE, FOLDER_VARIABLE = "AUTOTUNE_CACHE_LIMIT", "AUTOTUNE_CACHE_DIR"
ITERABLE = "it trains on an IterableDataset, which has no indices to keep its samples by"


class CacheDataset(Knob):
    key = "cache_dataset"
    relieves = ("data",)
    searched_by_default = False

    def check(self, value: Any) -> None:
        check_choice(value, PLACES)

    def hand_edit(self, value: Any, config: Config) -> str:
        return f"DataLoader(CachedDataset(dataset, {value!r}), ...)  # from autotune.remedies.cache"

    def warning(self, value: Any, config: Config) -> str | None:
        return (
            "Only epochs after the first are faster. The run stops if a cached sample turns out "
            "to have changed for a reason that cannot be seen, such as a file that C code reads."
        )

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        loaders = [each for rank in baseline.ranks for each in rank.loaders if each.trains]
        if not loaders:
            self.decline(NO_LOADER)
        if any(loader.iterable for loader in loaders):
            self.decline(ITERABLE)
        return PLACES

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from ..remedies.cache import Cache
        from .caching import Caching

        limit, folder = self._limit(), os.environ.get(FOLDER_VARIABLE) or None
        Caching(lambda: Cache(value, limit, folder), runtime)

    def _limit(self) -> int | None:
        if not (text := os.environ.get(LIMIT_VARIABLE)):
            return None
        from ..search.options import parse_size

        try:
            return parse_size(text)
        except UsageError:
            self.decline(f"{LIMIT_VARIABLE} must be a size with a unit, such as 8GiB, not {text!r}")
