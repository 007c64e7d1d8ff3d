"""Declares `gradient_compression`."""

from collections.abc import Sequence
from typing import TYPE_CHECKING

from ...remedies.buckets import time_left
from ..base import Config, Effect, Knob, share_of
from ..common.sources import source_of
from ..common.values import DTYPES, check_choice, ddp_argument, ddp_setup_of
from .constants import KEY, OWN_HOOK, POWER_SGD_RANK, POWER_SGD_START

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary


_POWER_SGD_STATE = (
    f"powerSGD_hook.PowerSGDState({{group}}, {POWER_SGD_RANK}, "
    f"start_powerSGD_iter={POWER_SGD_START})"
)
_POWER_SGD_IMPORT = "from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook"
_REGISTER = '''
def compress_gradients(model):
    """Call it once, on the DistributedDataParallel model, before training."""
    state = {state}
    model.register_comm_hook(state, {hook})
'''
_HOOKS = {"bf16": "bf16_hook", "fp16": "fp16_hook", "powersgd": "power_sgd_hook"}


class GradientCompression(Knob[str]):
    key = KEY
    examples = ("fp16", "bf16", "powersgd")
    relieves = ("comm_transfer",)
    switches = "reducer"

    def check(self, value: object) -> None:
        check_choice(value, ("fp16", "bf16", "powersgd"))

    def conflict(self, value: str, config: Config) -> str | None:
        if value == "powersgd" and config.get("precision") == "fp16":
            return "PowerSGD carries errors into the next update, and would carry an fp16 overflow"
        return None

    def effect(self, value: str, config: Config) -> Effect:
        return "lossy"

    def hand_edit(self, value: str, config: Config) -> str:
        line = (
            f"from autotune.remedies.compression import {_HOOKS[value]}; "
            f"model.register_comm_hook({_state(value, 'model.process_group')}, {_HOOKS[value]})"
        )
        return f"{_POWER_SGD_IMPORT}; {line}" if value == "powersgd" else line

    def hand_code(self, value: str, config: Config) -> str | None:
        call = _REGISTER.format(state=_state(value, "model.process_group"), hook=_HOOKS[value])
        return f"{source_of('compression', _HOOKS[value])}\n\n{call}"

    def in_framework(self, value: str, config: Config, framework: str) -> str | None:
        # Accelerate's arguments take only torch's own hooks, which overflow or refuse gloo.
        if framework == "accelerate":
            return f"{self.hand_edit(value, config)}  # after accelerator.prepare"
        argument = f"ddp_comm_hook={_HOOKS[value]}, ddp_comm_state={_state(value, 'None')}"
        setting = ddp_argument(framework, argument)
        return setting and f"{setting}  # on CUDA only"

    def warning(self, value: str, config: Config) -> str | None:
        if value == "powersgd":
            return (
                "PowerSGD's error feedback is not in checkpoints: a resumed run starts without it."
            )
        return None

    def candidates(self, baseline: "Summary") -> Sequence[str]:
        setup = ddp_setup_of(baseline, self.key)
        if setup.comm_hook:
            self.decline(OWN_HOOK)
        if setup.parameter_dtype in ("float16", "bfloat16"):
            self.decline(f"the gradients are in {setup.parameter_dtype} already")
        # fp16 saves no more bytes, and needs a second all-reduce to stay in range.
        return ["bf16"]

    def gain(self, value: str, summary: "Summary") -> float:
        in_use = summary.environment.config.get(self.key)
        setup = summary.setup
        if setup is None or (value in DTYPES and in_use in DTYPES):
            return 0.0
        buckets = setup.bucket_sizes_bytes or [sum(setup.gradient_sizes_bytes)]
        left = time_left(buckets, 0.5 if value in DTYPES else 0.0)
        return share_of(summary, "comm_transfer") * (1 - left)

    def install(self, value: str, config: Config, runtime: "Runtime") -> None:
        from .patch import compress_gradients

        compress_gradients(value, runtime)


def _state(value: str, group: str) -> str:
    return _POWER_SGD_STATE.format(group=group) if value == "powersgd" else group
