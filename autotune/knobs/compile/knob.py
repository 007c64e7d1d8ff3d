"""Declares `compile`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, ClassVar

from ..base import Config, Effect
from ..common.compute import ComputeSwitch
from ..common.values import compiles, on_cuda, setup_of

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


class Compile(ComputeSwitch):
    key = "compile"
    switches = "step"
    relieves = ("forward", "backward")
    edit = "model.compile()  # before the DDP wrap"
    code = '''
        def compiled(model):
            """Call it before the DDP wrap. Unlike torch.compile, it keeps a checkpoint's keys."""
            model.compile()
            return model
    '''
    settings: ClassVar = {
        "transformers": "TrainingArguments(torch_compile=True)",
        "accelerate": 'Accelerator(dynamo_backend="inductor")',
    }
    may_stop = "Each start compiles again, and so may a new input shape."

    def effect(self, value: bool, config: Config) -> Effect:
        # Compiled code has a generator of its own.
        return "resampled"

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        if setup_of(baseline, self.key).compiled:
            self.decline("the script compiles its model itself")
        return [True]

    def held_back(self, value: bool, baseline: "Summary") -> str | None:
        return None if on_cuda(baseline) else "on a CPU, compiling takes long"

    def can_switch(self, value: bool, config: Config, baseline: "Summary") -> bool:
        return value

    def least_warmup(self, value: bool, baseline: "Summary") -> int:
        # DDP's new buckets, and a second shape, each compile again.
        return 4 if value else 0

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if config.get(self.key) == compiles(baseline):
            del config[self.key]

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        from .patch import compile_models, stay_eager

        (compile_models if value else stay_eager)(runtime)
