"""Send gradients between ranks in fewer bytes."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, Any

from .base import Config, Effect, Knob
from .ddp import ddp_argument
from .precision import DTYPES
from .values import check_choice, ddp_setup_of, share_of

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime
    from ..reports.summary import Summary

OWN_HOOK = "the script has its own communication hook, and DDP takes only one"
POWER_SGD_RANK = 4
# PowerSGD keeps state for each bucket, so it starts after DDP has rebuilt them.
POWER_SGD_START = 3

_POWER_SGD_OPTIONS = (
    f"matrix_approximation_rank={POWER_SGD_RANK}, start_powerSGD_iter={POWER_SGD_START}"
)
_CAST = '''
import torch
import torch.distributed as dist


def compress_gradients(model):
    """Call it once, on the DistributedDataParallel model, before training."""

    def hook(group, bucket):
        gradients = bucket.buffer()
        sent = gradients.div_(group.size()).to(torch.{dtype})
        reduced = dist.all_reduce(sent, group=group, async_op=True).get_future()
        return reduced.then(lambda done: gradients.copy_(done.value()[0]))

    model.register_comm_hook(model.process_group, hook)
'''
_POWER_SGD = f'''
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook


def compress_gradients(model):
    """Call it once, on the DistributedDataParallel model, before training."""

    def hook(state, bucket):
        reduced = powerSGD_hook.powerSGD_hook(state, bucket)
        if model.process_group.name() != "nccl":
            reduced.wait()  # On gloo, the all-reduces of several buckets would interleave and hang.
        return reduced

    options = dict({_POWER_SGD_OPTIONS})
    model.register_comm_hook(powerSGD_hook.PowerSGDState(model.process_group, **options), hook)
'''


class GradientCompression(Knob):
    key = "gradient_compression"
    relieves = ("comm_transfer",)

    def check(self, value: Any) -> None:
        check_choice(value, ("fp16", "bf16", "powersgd"))

    def conflict(self, value: Any, config: Config) -> str | None:
        if value == "powersgd" and config.get("precision") == "fp16":
            return "PowerSGD carries errors into the next update, and would carry an fp16 overflow"
        return None

    def effect(self, value: Any, config: Config) -> Effect:
        return "lossy"

    def hand_edit(self, value: Any, config: Config) -> str:
        if value == "powersgd":
            state = f"PowerSGDState(None, {POWER_SGD_RANK}, start_powerSGD_iter={POWER_SGD_START})"
            return f"model.register_comm_hook(powerSGD_hook.{state}, powerSGD_hook.powerSGD_hook)"
        return f"model.register_comm_hook(None, default_hooks.{value}_compress_hook)"

    def hand_code(self, value: Any, config: Config) -> str | None:
        return _POWER_SGD if value == "powersgd" else _CAST.format(dtype=DTYPES[value])

    def in_framework(self, value: Any, config: Config, framework: str) -> str | None:
        if framework == "accelerate":
            argument = f"comm_hook=DDPCommunicationHookType.{value.upper()}"
            if value == "powersgd":
                argument = (
                    "comm_hook=DDPCommunicationHookType.POWER_SGD, "
                    f"comm_state_option=dict({_POWER_SGD_OPTIONS})"
                )
        elif value == "powersgd":
            argument = (
                "ddp_comm_hook=powerSGD_hook.powerSGD_hook, "
                f"ddp_comm_state=powerSGD_hook.PowerSGDState(None, {_POWER_SGD_OPTIONS})"
            )
        else:
            argument = f"ddp_comm_hook=default_hooks.{value}_compress_hook"
        setting = ddp_argument(framework, argument)
        return f"{setting}  # on CUDA only" if framework == "lightning" else setting

    def warning(self, value: Any, config: Config) -> str | None:
        if value == "fp16":
            return "A gradient above 65504 becomes infinite in fp16. bf16 has no such limit."
        if value == "powersgd":
            return (
                "PowerSGD's error feedback is not in checkpoints: a resumed run starts without it."
            )
        return None

    def candidates(self, baseline: "Summary") -> Sequence[Any]:
        setup = ddp_setup_of(baseline, self.key)
        if setup.comm_hook:
            self.decline(OWN_HOOK)
        if setup.parameter_dtype in ("float16", "bfloat16"):
            self.decline(f"the gradients are in {setup.parameter_dtype} already")
        return ["bf16", "fp16"]

    def gain(self, value: Any, summary: "Summary") -> float:
        in_use = summary.environment.config.get(self.key)
        if value in DTYPES and in_use in DTYPES:
            return 0.0
        return share_of(summary, "comm_transfer") / (2 if value in DTYPES else 1)

    def install(self, value: Any, config: Config, runtime: "Runtime") -> None:
        from .comm_hooks import compress_gradients

        compress_gradients(value, runtime)
