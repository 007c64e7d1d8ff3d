"""Declares `channels_last`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ..base import Config, Effect
from ..common.compute import ComputeSwitch
from ..common.values import FSDP, setup_of
from .constants import KEY, NO_CONVOLUTION, SHARDED

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


class ChannelsLast(ComputeSwitch):
    key = KEY
    rounds_forward = True
    relieves = ("forward", "backward")
    switches = "reducer"
    edit = "model.to(memory_format=torch.channels_last)  # before the DDP wrap"
    code = '''
        import torch


        def channels_last(model):
            """Call it before the DDP wrap. A convolution's output follows its weight's layout."""
            return model.to(memory_format=torch.channels_last)
    '''

    def conflict(self, value: bool, config: Config) -> str | None:
        return SHARDED if value and config.get("sharding") in FSDP else None

    def effect(self, value: bool, config: Config) -> Effect:
        # A dropout mask is drawn in the order of memory.
        return "resampled" if value else "exact"

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        setup = setup_of(baseline, self.key)
        if not setup.convolutions:
            self.decline(NO_CONVOLUTION)
        if setup.parallelism == "fsdp":
            self.decline(SHARDED)
        return [True]

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        from .patch import Layouts

        Layouts(runtime, value)
