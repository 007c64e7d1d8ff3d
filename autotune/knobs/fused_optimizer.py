"""Adam's update in one kernel for all parameters."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .base import Config
from .compute import ComputeSwitch
from .values import setup_of

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary

NO_ADAM = "the script trains with neither torch's Adam nor its AdamW"


class FusedOptimizer(ComputeSwitch):
    key = "fused_optimizer"
    relieves = ("optimizer",)
    edit = "torch.optim.AdamW(..., fused=True)"
    code = '''
        import torch


        def fused_adamw(parameters, **options):
            """In place of torch.optim.AdamW. Adam takes the same argument."""
            return torch.optim.AdamW(parameters, **options, fused=True)
    '''
    settings: ClassVar = {"transformers": 'TrainingArguments(optim="adamw_torch_fused")'}

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        if not {"Adam", "AdamW"} & set(setup_of(baseline, self.key).optimizers):
            self.decline(NO_ADAM)
        return [True]

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .fusing import forbid_fusing, fuse_adam

        (fuse_adam if value else forbid_fusing)(runtime)
