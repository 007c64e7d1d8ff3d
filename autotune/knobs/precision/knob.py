"""Declares `precision`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from ..base import Config, Effect, Footprint, Knob
from ..common.values import DTYPES, check_choice, on_cuda, setup_of
from .constants import KEY

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


_AUTOCAST = '''
import torch


def mixed_precision(device):
    """`with mixed_precision(device):` around the forward pass and the loss, but not `backward`."""
    return torch.autocast(device.type, torch.{dtype})
'''
_RECURRENT = """

# On a GPU, autocast runs nn.LSTM, nn.GRU and nn.RNN in fp16, where small gradients become zero.
# Call them on float32 inputs, inside `torch.autocast("cuda", enabled=False)`.
"""
_SCALER = '''

def loss_scaler(device):
    """Make one, before the loop. Call `scaler.scale(loss).backward()` for each micro-batch,
    `scaler.unscale_(optimizer)` before any clipping, and in place of `optimizer.step()`,
    `scaler.step(optimizer)` and `scaler.update()`."""
    return torch.amp.GradScaler(device.type, init_scale=2.0**12)
'''
_IN_FRAMEWORKS = {
    "transformers": {name: f"TrainingArguments({name}=True)" for name in ("tf32", *DTYPES)},
    "lightning": {
        "fp32": 'Trainer(precision="32-true")',
        "bf16": 'Trainer(precision="bf16-mixed")',
        "fp16": 'Trainer(precision="16-mixed")',
    },
    "accelerate": {name: f'Accelerator(mixed_precision="{name}")' for name in DTYPES},
}


class Precision(Knob[str]):
    key = KEY
    rounds_forward = True
    switches = "step"
    examples = ("fp32", "tf32", "bf16", "fp16")
    relieves = ("forward", "backward", "memory")

    def check(self, value: object) -> None:
        check_choice(value, ("fp32", "tf32", *DTYPES))

    def effect(self, value: str, config: Config) -> Effect:
        return "exact" if value == "fp32" else "lossy"

    def hand_edit(self, value: str, config: Config) -> str:
        if value not in DTYPES:
            level = "high" if value == "tf32" else "highest"
            return f'torch.set_float32_matmul_precision("{level}")'
        edit = f"with torch.autocast(device.type, torch.{DTYPES[value]}): ...  # forward and loss"
        return f"{edit}, with a torch.amp.GradScaler" if value == "fp16" else edit

    def hand_code(self, value: str, config: Config) -> str | None:
        if value not in DTYPES:
            return f"import torch\n{self.hand_edit(value, config)}"
        code = _AUTOCAST.format(dtype=DTYPES[value])
        return code + (_SCALER if value == "fp16" else _RECURRENT)

    def in_framework(self, value: str, config: Config, framework: str) -> str | None:
        return _IN_FRAMEWORKS.get(framework, {}).get(value)

    def warning(self, value: str, config: Config) -> str | None:
        if value == "fp16":
            return "An update whose gradients overflow is skipped."
        return None

    def candidates(self, baseline: "Summary") -> Sequence[str]:
        setup = setup_of(baseline, self.key)
        if setup.autocast_dtype:
            self.decline(f"the script has its own autocast, to {setup.autocast_dtype}")
        if setup.parameter_dtype not in (None, "float32"):
            self.decline(f"the script keeps its parameters in {setup.parameter_dtype}")
        # On a CPU, fp16 is nowhere faster than bf16, and has less range.
        return ["bf16", "tf32", "fp16"] if on_cuda(baseline) else ["bf16"]

    def shrink(self, value: str, footprint: Footprint, baseline: "Summary") -> None:
        footprint.activations /= 2

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if self.key in config and baseline.setup:
            named = {dtype: name for name, dtype in DTYPES.items()}
            if config[self.key] == named.get(baseline.setup.autocast_dtype or "", "fp32"):
                del config[self.key]

    def install(self, value: str, config: Config, runtime: "Runtime") -> None:
        from .patch import Autocasting

        Autocasting(value, runtime)
