"""Declares `activation_checkpointing`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Config
from ..common.compute import ComputeSwitch
from ..common.sources import source_of
from ..common.values import runs_compiled

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


class ActivationCheckpointing(ComputeSwitch):
    key = "activation_checkpointing"
    switches = "step"
    relieves = ("memory",)
    edit = "from autotune.remedies.recompute import checkpoint_blocks; checkpoint_blocks(model)"
    code = '''
import contextlib
import torch
from torch.utils.checkpoint import checkpoint


def recomputed(block, *inputs):
    """In place of `block(*inputs)`. BatchNorm counts each batch once."""
    if torch.compiler.is_compiling():
        return checkpoint(block, *inputs, use_reentrant=False)
    contexts = contextlib.nullcontext(), SpareStatistics(block)
    return checkpoint(block, *inputs, use_reentrant=False, context_fn=lambda: contexts)
'''
    settings: ClassVar = {"transformers": "TrainingArguments(gradient_checkpointing=True)"}
    may_stop = (
        "A block runs twice, and so does anything that it logs, or counts outside its own "
        "attributes. The run stops if it computes other shapes the second time."
    )

    def hand_code(self, value: Any, config: Config) -> str | None:
        helpers = source_of("recompute", "SpareStatistics", "_counts")
        return f"{helpers}\n{self.code}" if value else None

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        return [True]

    def can_switch(self, value: Any, config: Config, baseline: "Summary") -> bool:
        return not runs_compiled(config, baseline)

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .patch import Recomputing, forbid_recomputing

        (Recomputing if value else forbid_recomputing)(runtime)
