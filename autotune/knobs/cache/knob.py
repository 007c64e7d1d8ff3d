"""Declares `cache_dataset`."""

import os
from collections.abc import Sequence
from typing import TYPE_CHECKING, Literal, get_args

from ...sizes import bytes_in
from ..base import Config, Knob
from ..common.values import NO_LOADER, check_choice, training_loaders
from .constants import ITERABLE, KEY

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

Place = Literal["memory", "disk"]
PLACES: tuple[Place, ...] = get_args(Place)
LIMIT_VARIABLE, FOLDER_VARIABLE = "AUTOTUNE_CACHE_LIMIT", "AUTOTUNE_CACHE_DIR"


class CacheDataset(Knob[Place]):
    key = KEY
    holds = ("loader",)
    examples = ("memory",)
    relieves = ("data",)
    searched_by_default = False

    def check(self, value: object) -> None:
        check_choice(value, PLACES)

    def hand_edit(self, value: Place, config: Config) -> str:
        return (
            "from autotune.remedies.cache import CachedDataset; "
            f"dataset = CachedDataset(dataset, {value!r})"
        )

    def warning(self, value: Place, config: Config) -> str | None:
        return (
            "Only epochs after the first are faster. The run stops if a cached sample turns out "
            "to have changed for a reason that cannot be seen, such as a file that C code reads."
        )

    def candidates(self, baseline: "Summary") -> Sequence[Place]:
        if not (loaders := training_loaders(baseline)):
            self.decline(NO_LOADER)
        if any(loader.iterable for loader in loaders):
            self.decline(ITERABLE)
        if any(loader.own_iterator for loader in loaders):
            self.decline("its loader has an iterator of its own")
        return PLACES

    def least_warmup(self, value: Place, baseline: "Summary") -> int:
        """The first epoch only fills the cache."""
        batches = max(
            (each.batches_per_epoch or 0 for each in training_loaders(baseline)), default=0
        )
        return batches // (baseline.setup.micro_batches if baseline.setup else 1) + 1

    def install(self, value: Place, config: Config, runtime: "Runtime") -> None:
        from ...remedies.cache.dataset import Cache
        from .patch import Caching

        limit, folder = self._limit(), os.environ.get(FOLDER_VARIABLE) or None
        Caching(lambda: Cache(value, limit, folder), runtime)

    def _limit(self) -> int | None:
        if not (text := os.environ.get(LIMIT_VARIABLE)):
            return None
        if not (limit := bytes_in(text)):
            self.decline(f"{LIMIT_VARIABLE} must be a size with a unit, such as 8GiB, not {text!r}")
        return limit
