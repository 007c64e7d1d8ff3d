"""Declares `async_checkpoint` and `compress_checkpoint`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Knob
from ..common.values import check_switch

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...probes.runtime.patching import Patcher
    from ...reports.summary import Summary

_MODULE = "autotune.remedies.checkpoints"


class _CheckpointKnob(Knob[bool]):
    relieves = ("checkpoint",)
    searched_by_default = False

    def check(self, value: object) -> None:
        check_switch(value)

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        # A save that follows an evaluation is in no rank's budget.
        stalls = any(finding.kind == "checkpoint_stall" for finding in baseline.findings)
        if not (stalls or any(rank.budget_ms["checkpoint"] for rank in baseline.ranks)):
            self.decline("the script saved no checkpoint during the measured steps")
        return [True]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if not config.get(self.key):
            config.pop(self.key, None)

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        background, compress = (
            bool(config.get(knob.key)) for knob in (AsyncCheckpoint, CompressCheckpoint)
        )
        # One patch serves both keys.
        if value and (self.key == AsyncCheckpoint.key or not background):
            from .patch import Saving

            Saving(runtime, background, compress)


class AsyncCheckpoint(_CheckpointKnob):
    key = "async_checkpoint"

    def hand_edit(self, value: bool, config: Config) -> str:
        if not value:
            return "torch.save(state, path)"
        options = "compress=True" if config.get(CompressCheckpoint.key) else ""
        return (
            f"from {_MODULE} import AsyncSaver; saver = AsyncSaver({options})  # then "
            "`saver.save(state, path)`, and `saver.wait()` before a checkpoint is read, moved or "
            "deleted"
        )

    def in_framework(self, value: bool, config: Config, framework: str) -> str | None:
        if value and framework == "lightning":
            return "Trainer(plugins=[AsyncCheckpointIO()])"
        return None

    def warning(self, value: bool, config: Config) -> str | None:
        if not value:
            return None
        return (
            "Each save holds a copy of the checkpoint in host memory until it is written. A write "
            "that fails, or a kill, loses that save and leaves the earlier file."
        )

    def prepare(self, value: bool, config: Config, patcher: "Patcher") -> None:
        if value:
            from .file_guard import FileGuard

            FileGuard(patcher)

    def prepare_child(self, value: bool, patcher: "Patcher") -> None:
        """An evaluation may be told of a checkpoint that is still being written."""
        self.prepare(value, {}, patcher)


class CompressCheckpoint(_CheckpointKnob):
    key = "compress_checkpoint"

    def hand_edit(self, value: bool, config: Config) -> str:
        if not value:
            return "torch.save(state, path)"
        if config.get(AsyncCheckpoint.key):
            return AsyncCheckpoint().hand_edit(True, config)
        return f"from {_MODULE} import save_compressed; save_compressed(state, path)"

    def warning(self, value: bool, config: Config) -> str | None:
        if value:
            return "Other programs must not open these checkpoints with torch.load(mmap=True)."
        return None
