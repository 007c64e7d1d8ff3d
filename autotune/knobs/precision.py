"""The number format of the forward and backward passes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .base import Config, Effect, Knob
from .values import check_choice, on_cuda, setup_of

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary

DTYPES = {"bf16": "bfloat16", "fp16": "float16"}


class Precision(Knob):
    key = "precision"
    relieves = ("forward", "backward", "memory")

    def check(self, value: Any) -> None:
        check_choice(value, ("fp32", "tf32", *DTYPES))

    def effect(self, value: Any, config: Config) -> Effect:
        return "exact" if value == "fp32" else "lossy"

    def hand_edit(self, value: Any, config: Config) -> str:
        if value not in DTYPES:
            level = "high" if value == "tf32" else "highest"
            return f'torch.set_float32_matmul_precision("{level}")'
        edit = f"with torch.autocast(device.type, torch.{DTYPES[value]}): ...  # forward and loss"
        return f"{edit}, with a torch.amp.GradScaler" if value == "fp16" else edit

    def warning(self, value: Any, config: Config) -> str | None:
        if value == "fp16":
            return (
                "An update whose gradients overflow is skipped. The run stops if they overflow "
                "without any loss scaling."
            )
        return None

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        setup = setup_of(baseline, self.key)
        if setup.autocast_dtype:
            self.decline(f"the script has its own autocast, to {setup.autocast_dtype}")
        if setup.parameter_dtype not in (None, "float32"):
            self.decline(f"the script keeps its parameters in {setup.parameter_dtype}")
        # On a CPU, fp16 is nowhere faster than bf16, and has less range.
        return ["bf16", "tf32", "fp16"] if on_cuda(baseline) else ["bf16"]

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if self.key in config and baseline.setup:
            named = {dtype: name for name, dtype in DTYPES.items()}
            if config[self.key] == named.get(baseline.setup.autocast_dtype or "", "fp32"):
                del config[self.key]

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .autocasting import Autocasting

        Autocasting(value, runtime, synced_late=bool(config.get("defer_gradient_sync")))
