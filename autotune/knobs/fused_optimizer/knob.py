"""Declares `fused_optimizer`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, ClassVar

from ..base import Config
from ..common.compute import ComputeSwitch
from ..common.values import setup_of
from .constants import KEY, NO_ADAM

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


class FusedOptimizer(ComputeSwitch):
    key = KEY
    switches = "step"
    leaves_draws = True
    relieves = ("optimizer",)
    # The constructor's `fused=True` also takes over unscaling, and Lightning then refuses to clip.
    edit = "for group in optimizer.param_groups: group.update(fused=True)  # once it is built"
    code = '''
        import torch


        def fused_adamw(parameters, **options):
            """In place of torch.optim.AdamW, and the same for Adam. Unlike their `fused=True`, it
            lets Lightning clip gradients under mixed precision."""
            optimizer = torch.optim.AdamW(parameters, **options)
            for group in optimizer.param_groups:
                group.update(fused=True)
            return optimizer
    '''
    settings: ClassVar = {"transformers": 'TrainingArguments(optim="adamw_torch_fused")'}

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        if not {"Adam", "AdamW"} & set(setup_of(baseline, self.key).optimizers):
            self.decline(NO_ADAM)
        return [True]

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        from .patch import forbid_fusing, fuse_adam

        (fuse_adam if value else forbid_fusing)(runtime)
