"""Declares `balance`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..base import UNSHOWN, Config, Effect, Knob
from ..common.values import NO_LOADER, check_choice, ddp_setup_of, training_loaders
from .constants import BATCH_NORM, ITERABLE, KEY

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...remedies.balance.sampler import By
    from ...reports.summary import Summary

_STEPS_TO_SETTLE = 12


class Balance(Knob["By"]):
    key = KEY
    holds = ("loader", "reducer", "step")
    examples = ("speed", "tokens")
    relieves = ("comm_wait",)
    searched_by_default = False

    def check(self, value: object) -> None:
        check_choice(value, ("speed", "tokens"))

    def conflict(self, value: "By", config: Config) -> str | None:
        if config.get("sharding", "none") not in ("none", "zero1"):
            return f"under `sharding: {config['sharding']}` the ranks meet in every layer"
        return None

    def effect(self, value: "By", config: Config) -> Effect:
        # A sample that moves meets another rank's dropout and augmentation.
        return "resampled"

    def hand_edit(self, value: "By", config: Config) -> str:
        return (
            "from autotune.remedies.balance import BalancedBatchSampler; "
            "batches = BalancedBatchSampler(sampler, batch_size, "
            f'by="{value}")  # as the loader\'s batch_sampler; before each forward pass '
            "`backward = batches.begin(device)`, and `backward(loss)` for `loss.backward()`"
        )

    def warning(self, value: "By", config: Config) -> str | None:
        return (
            "The run stops if the loss later takes a form that cannot be weighted. Each rank "
            "logs the loss of the samples that it was dealt."
        )

    def candidates(self, baseline: "Summary") -> Sequence["By"]:
        if ddp_setup_of(baseline, self.key).batch_norm:
            self.decline(BATCH_NORM)
        loaders = training_loaders(baseline)
        if not loaders or any(each.iterable for each in loaders):
            self.decline(ITERABLE if loaders else NO_LOADER)
        # A finding that asks for `tokens` brings that value itself.
        return ["speed"]

    def held_back(self, value: "By", baseline: "Summary") -> str | None:
        # A slow rank may be fast again in the next job, where uneven lengths stay.
        return UNSHOWN if value == "speed" else None

    def least_warmup(self, value: "By", baseline: "Summary") -> int:
        return _STEPS_TO_SETTLE if value == "speed" else 0

    def updates_to_react(self, value: "By") -> int:
        return _STEPS_TO_SETTLE if value == "speed" else 0

    def install(self, value: "By", config: Config, runtime: "Runtime") -> None:
        from .patch import Balancing

        Balancing(value, runtime)
