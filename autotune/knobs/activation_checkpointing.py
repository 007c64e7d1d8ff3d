"""Keeps only each block's input, and recomputes the rest in the backward pass."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from .base import Config
from .compute import ComputeSwitch

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary


class ActivationCheckpointing(ComputeSwitch):
    key = "activation_checkpointing"
    relieves = ("memory",)
    edit = "hidden = torch.utils.checkpoint.checkpoint(block, hidden, use_reentrant=False)"
    code = '''
        from torch.utils.checkpoint import checkpoint


        def recomputed(block, *inputs):
            """In place of `block(*inputs)`. BatchNorm then updates its running statistics twice."""
            return checkpoint(block, *inputs, use_reentrant=False)
    '''
    settings: ClassVar = {"transformers": "TrainingArguments(gradient_checkpointing=True)"}
    may_stop = (
        "A block runs twice, and so does anything that it logs, or counts outside its own "
        "attributes. The run stops if it computes other shapes the second time."
    )

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        return [True]

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .recomputing import Recomputing, forbid_recomputing

        (Recomputing if value else forbid_recomputing)(runtime)
