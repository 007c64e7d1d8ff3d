"""What is kept about one DataLoader from epoch to epoch, and how its settings are changed."""

import contextlib
import multiprocessing
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import DataLoader

from ...errors import Declined
from ...probes.data import loader_label
from ...probes.state.watch import Watch
from ..common import private
from .constants import KEYS
from .worker_watch import WorkerWatch

Settings = dict[str, Any]


@dataclass
class TunedLoader:
    """It does not hold the loader, whose workers must end when the script drops it."""

    own: Settings
    new: Settings
    label: str
    dataset_name: str
    # Such a loader is left alone, which is an error only if the script first trains on it.
    refusal: Declined | None = None
    passes: int = 0
    # The rank's copy of the dataset in the latest pass, and the latest workers' copies.
    watch: Watch | None = None
    workers: WorkerWatch | None = None

    @classmethod
    def of(cls, loader: DataLoader[Any], wanted: Settings) -> "TunedLoader":
        own = {key: getattr(loader, key) for key in (*KEYS, "timeout")}
        new = own | wanted
        if new["num_workers"]:
            new["prefetch_factor"] = new["prefetch_factor"] or 2
        else:
            new.update(prefetch_factor=None, persistent_workers=False, timeout=0)
        return cls(own, new, loader_label(loader), type(loader.dataset).__name__)

    @property
    def adds_workers(self) -> bool:
        return bool(self.new["num_workers"] and not self.own["num_workers"])

    @property
    def changes_count(self) -> bool:
        return bool(self.new["num_workers"] != self.own["num_workers"])

    @property
    def changes_lifetime(self) -> bool:
        return bool(self.new["persistent_workers"]) != bool(self.own["persistent_workers"])

    def declined(self, reason: str) -> Declined:
        """`reason` completes a sentence about the dataset."""
        key = "num_workers" if self.changes_count else "persistent_workers"
        return Declined(key, f"{self.dataset_name} {reason}")


def apply(loader: DataLoader[Any], settings: Settings) -> None:
    if any(getattr(loader, key) != settings[key] for key in ("num_workers", "persistent_workers")):
        private.forget_iterator(loader)
    # The loader refuses to have `persistent_workers` assigned.
    vars(loader).update(settings)


@contextlib.contextmanager
def borrowing(loader: DataLoader[Any], tuned: TunedLoader, **values: object) -> Iterator[None]:
    """Give the loader these attributes while a pass begins."""
    if tuned.adds_workers:
        values["in_order"] = True  # As it is without workers, whatever the script passed.
        # A script without workers need be neither picklable nor safe to import a second time.
        if sys.platform == "linux" and multiprocessing.get_start_method(allow_none=True) is None:
            values["multiprocessing_context"] = "fork"
    own = {name: getattr(loader, name) for name in values}
    try:
        for name, value in values.items():
            setattr(loader, name, value)
        yield
    finally:
        for name, value in own.items():
            setattr(loader, name, value)


def draw_as_a_new_iterator(loader: DataLoader[Any]) -> None:
    """Workers that persist skip what a new iterator does before its workers start."""
    private.restart_sampler(private.kept_iterator(loader))
    torch.empty((), dtype=torch.int64).random_(generator=loader.generator)
