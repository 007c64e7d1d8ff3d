"""Declares its keys."""

import math
import shutil
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Config, Effect, Knob, share_of
from ..common.values import (
    NO_LOADER,
    check_count,
    check_switch,
    keeps_ahead,
    on_cuda,
    training_loaders,
)
from .constants import ITERABLE, KEYS, OWN_ITERATOR, STATEFUL

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Loader, Summary

_UNSEEN_CHANGE = (
    "If the script's own workers persist, the run stops when it changes its dataset between "
    "epochs: they would not have seen that."
)
_ON_DEVICE = (
    "the dataset or its collate function puts batches on the GPU: move that into the training "
    "loop first"
)

_MOST_WORKERS = 32
# A forked worker shares the rank's pages until reference counting has touched them.
_COPIED_SHARE = 0.25
# An image of the usual size, in float32.
_SAMPLE_BYTES = 600_000


class _LoaderKnob(Knob[int]):
    relieves: ClassVar[tuple[str, ...]] = ("data",)
    switches = "loader"

    def hand_edit(self, value: int, config: Config) -> str:
        return f"DataLoader(..., {self.key}={value})"

    def hand_code(self, value: int, config: Config) -> str | None:
        options = {key: config[key] for key in KEYS if key in config}
        if options.get("num_workers") == 0:
            options |= {"prefetch_factor": None, "persistent_workers": False}
        lines = ["# DataLoader(dataset, ..., **LOADER_OPTIONS)", f"LOADER_OPTIONS = {options}"]
        if options.get("persistent_workers"):
            lines.insert(1, "# Workers that persist do not see a later change to the dataset.")
        return "\n".join(lines)

    def in_framework(self, value: int, config: Config, framework: str) -> str | None:
        if framework == "transformers":
            return f"TrainingArguments(dataloader_{self.key}={value})"
        return None

    def gain(self, value: int, summary: "Summary") -> float:
        """Where workers keep up, most of what is left is the cost of handing batches over."""
        stalls = any(finding.cause == "data" for finding in summary.findings)
        kept_up = not stalls and all(each.num_workers for each in training_loaders(summary))
        return super().gain(value, summary) / (3 if kept_up and self.key != "pin_memory" else 1)

    def install(self, value: int, config: Config, runtime: "Runtime") -> None:
        from .patch import Loading

        wanted = {key: config[key] for key in KEYS if key in config}
        # The keys depend on each other, so one patch serves them all.
        if self.key == next(iter(wanted)):
            Loading(wanted, runtime)

    def training_loaders(self, baseline: "Summary") -> list["Loader"]:
        loaders = training_loaders(baseline)
        if not loaders:
            self.decline(NO_LOADER)
        on_device = [each for each in loaders if each.on_device]
        # A forked worker cannot use the GPU. Workers of the script's own must be started otherwise.
        if on_device and (self.key == "pin_memory" or not all(e.num_workers for e in on_device)):
            self.decline(_ON_DEVICE)
        if any(each.stateful for each in loaders):
            self.decline(STATEFUL)
        if any(each.own_iterator for each in loaders):
            self.decline(OWN_ITERATOR)
        return loaders


class _NeedsWorkers(_LoaderKnob):
    def conflict(self, value: int, config: Config) -> str | None:
        if value and config.get("num_workers") == 0:
            return "it needs workers, and `num_workers` is 0"
        return None

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        loaders = training_loaders(baseline)
        workers = [config.get("num_workers", loader.num_workers) for loader in loaders]
        if not all(workers) or all(self.own(each) == config.get(self.key) for each in loaders):
            config.pop(self.key, None)

    def own(self, loader: "Loader") -> Any:
        return getattr(loader, self.key)


class NumWorkers(_LoaderKnob):
    key = "num_workers"
    examples = (0, 2)

    def check(self, value: object) -> None:
        check_count(value, 0)

    def effect(self, value: int, config: Config) -> Effect:
        return "resampled"

    def effect_on(self, value: int, config: Config, baseline: "Summary") -> Effect:
        streams = (each for each in training_loaders(baseline) if each.iterable)
        reorders = any(max(each.num_workers, 1) != max(value, 1) for each in streams)
        return "reordered" if reorders else self.effect(value, config)

    def warning(self, value: int, config: Config) -> str | None:
        if not value:
            return _UNSEEN_CHANGE
        return (
            "Workers hold copies of the dataset. Where that comes to matter, the script's own "
            "setting takes over. Only a stream that the script changes in mid-epoch stops the run."
        )

    def candidates(self, baseline: "Summary") -> Sequence[int]:
        loaders = self.training_loaders(baseline)
        slowest = max(loaders, key=lambda loader: (loader.workers_needed or 0, loader.stall_ms))
        needed = max(slowest.workers_needed or 2 * slowest.num_workers or 2, 1)
        most = _most_workers(baseline, slowest)
        counts = [needed, math.ceil(1.5 * needed), 2 * needed + 1, math.ceil(needed / 2)]
        if any(loader.iterable and not loader.num_workers for loader in loaders):
            # One worker keeps a stream's order, and needs no split.
            counts.append(1)
        allowed = dict.fromkeys(min(count, most) for count in counts)
        return [count for count in allowed if count != slowest.num_workers]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if {loader.num_workers for loader in training_loaders(baseline)} == {config.get(self.key)}:
            del config[self.key]


class PrefetchFactor(_NeedsWorkers):
    key = "prefetch_factor"
    examples = (4,)

    def check(self, value: object) -> None:
        check_count(value, 1)

    def own(self, loader: "Loader") -> int:
        return loader.prefetch_factor or 2

    def gain(self, value: int, summary: "Summary") -> float:
        """A longer queue only evens out workers that fall behind."""
        waits = not all(map(keeps_ahead, training_loaders(summary)))
        return waits * super().gain(value, summary)

    def candidates(self, baseline: "Summary") -> Sequence[int]:
        return [2 * max(map(self.own, self.training_loaders(baseline)))]


class PersistentWorkers(_NeedsWorkers):
    key = "persistent_workers"

    def check(self, value: object) -> None:
        check_switch(value)

    def effect(self, value: int, config: Config) -> Effect:
        return "resampled"

    def warning(self, value: int, config: Config) -> str | None:
        return None if value else _UNSEEN_CHANGE

    def gain(self, value: int, summary: "Summary") -> float:
        """No trial can show what it saves unless an epoch begins in it."""
        restarts = (each for each in summary.interruptions if each.kind == "epoch_restart")
        spent_ms = sum(each.count * each.mean_ms for each in restarts)
        return max(spent_ms / (spent_ms + summary.steps * summary.step_ms), self._in_each(summary))

    def _in_each(self, summary: "Summary") -> float:
        """Where an epoch is as short as a step, its restart is part of the step."""
        passes = summary.setup.micro_batches if summary.setup else 1
        epochs = (each.batches_per_epoch for each in training_loaders(summary))
        return share_of(summary, "data") * any(each and each < 2 * passes for each in epochs)

    def candidates(self, baseline: "Summary") -> Sequence[int]:
        loaders = self.training_loaders(baseline)
        if any(loader.iterable for loader in loaders):
            self.decline(ITERABLE)
        return [] if all(loader.persistent_workers for loader in loaders) else [True]


class PinMemory(_LoaderKnob):
    key = "pin_memory"
    examples = (True, False)
    # The copy to the device is in the script's own code, between the loader and the model.
    relieves = ("data", "other")
    leaves_draws = True

    def check(self, value: object) -> None:
        check_switch(value)

    def candidates(self, baseline: "Summary") -> Sequence[int]:
        loaders = self.training_loaders(baseline)
        if not on_cuda(baseline):
            self.decline("pinned memory only speeds up copies to a GPU")
        return [] if all(loader.pin_memory for loader in loaders) else [True]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if {loader.pin_memory for loader in training_loaders(baseline)} == {config.get(self.key)}:
            del config[self.key]


def _most_workers(baseline: "Summary", loader: "Loader") -> int:
    """How many workers one rank can have before its node runs out of cores or memory."""
    from ...probes import machine

    hosts = [rank.host for rank in baseline.ranks]
    ranks = max(map(hosts.count, hosts))
    cores = (baseline.environment.cpus or machine.cpus()) / ranks
    # A worker that waits for storage leaves its core to the others.
    busy = 1.0 if loader.cpu_share is None else max(loader.cpu_share, 1 / _MOST_WORKERS)
    limits = [_MOST_WORKERS, math.ceil(cores / busy)]
    held = max((r.memory.host_peak_bytes or 0 for r in baseline.ranks if r.memory), default=0)
    if held:
        each = _COPIED_SHARE * held / (1 + _COPIED_SHARE * loader.num_workers)
        limits.append(loader.num_workers + int((machine.memory_bytes() / ranks - held) / each))
    if shared := _free_shared_bytes():
        queued = (loader.prefetch_factor or 2) * _batch_bytes(baseline, loader)
        limits.append(shared // (ranks * queued))
    return max(min(limits), loader.num_workers, 1)


def _batch_bytes(baseline: "Summary", loader: "Loader") -> int:
    """A cautious guess. Whatever a batch holds, it was part of the rank's peak memory."""
    guess = (loader.batch_size or 1) * _SAMPLE_BYTES
    memories = [rank.memory for rank in baseline.ranks if rank.memory]
    room = max(((m.activation_bytes or 0) + (m.other_bytes or 0) for m in memories), default=0)
    return min(guess, room or guess)


def _free_shared_bytes() -> int | None:
    try:
        return shutil.disk_usage("/dev/shm").free
    except OSError:
        return None
