"""Declares `non_blocking`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Knob
from ..common.values import NO_GPU, NO_LOADER, on_cuda, training_loaders

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

_IN_FRAMEWORKS = {
    "transformers": 'TrainingArguments(accelerator_config={"non_blocking": True})',
    "accelerate": "Accelerator(dataloader_config=DataLoaderConfiguration(non_blocking=True))",
}


class NonBlocking(Knob[bool]):
    key = "non_blocking"
    switches = "step"
    leaves_draws = True
    # The copy is in the script's own code, between the loader and the model.
    relieves = ("data", "other")

    def check(self, value: object) -> None:
        if value is not True:
            raise ValueError("must be true, or left out")

    def conflict(self, value: bool, config: Config) -> str | None:
        if config.get("pin_memory") is False:
            return "it needs pinned batches, and `pin_memory` is false"
        return None

    def hand_edit(self, value: bool, config: Config) -> str:
        return "batch = batch.to(device, non_blocking=True)  # each tensor, with pin_memory=True"

    def in_framework(self, value: bool, config: Config, framework: str) -> str | None:
        return _IN_FRAMEWORKS.get(framework)

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        if not on_cuda(baseline):
            self.decline(NO_GPU)
        if not training_loaders(baseline):
            self.decline(NO_LOADER)
        return [True]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if self.key in config and not all(each.pin_memory for each in training_loaders(baseline)):
            config.setdefault("pin_memory", True)

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        from .patch import Uploads

        Uploads(self.key, runtime)
