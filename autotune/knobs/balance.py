"""Splits each global batch so that no rank waits for another."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .base import Config, Effect, Knob
from .values import check_choice, ddp_setup_of

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary

BATCH_NORM = "BatchNorm's statistics depend on which samples share a rank"
NO_LOADER = "the script trains on no DataLoader"
ITERABLE = "an IterableDataset decides for itself which samples each rank gets"


class Balance(Knob):
    key = "balance"
    relieves = ("comm_wait",)
    searched_by_default = False

    def check(self, value: Any) -> None:
        check_choice(value, ("speed", "tokens"))

    def conflict(self, value: Any, config: Config) -> str | None:
        if config.get("sharding", "none") not in ("none", "zero1"):
            return f"under `sharding: {config['sharding']}` the ranks meet in every layer"
        return None

    def effect(self, value: Any, config: Config) -> Effect:
        # A sample that moves meets another rank's dropout and augmentation.
        return "resampled"

    def hand_edit(self, value: Any, config: Config) -> str:
        return (
            "batches = autotune.remedies.balance.BalancedBatchSampler(sampler, batch_size, "
            f'by="{value}")  # as the loader\'s batch_sampler; before each forward pass '
            "`backward = batches.begin(device)`, and `backward(loss)` for `loss.backward()`"
        )

    def warning(self, value: Any, config: Config) -> str | None:
        return (
            "The run stops if the loss later takes a form that cannot be weighted. Each rank "
            "logs the loss of the samples that it was dealt."
        )

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        if ddp_setup_of(baseline, self.key).batch_norm:
            self.decline(BATCH_NORM)
        loaders = [each for each in baseline.ranks[0].loaders if each.trains]
        if not loaders or any(each.iterable for each in loaders):
            self.decline(ITERABLE if loaders else NO_LOADER)
        # A finding that asks for `tokens` brings that value itself.
        return ["speed"]

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .balancing import Balancing

        Balancing(value, runtime)
