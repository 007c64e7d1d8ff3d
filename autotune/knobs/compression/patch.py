"""The DDP communication hooks that compress gradients, on NCCL and on gloo."""

from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ...probes.runtime import seams
from ...probes.runtime.events import Runtime
from ...probes.runtime.private import has_comm_hook
from ..common import private, reducers
from ..common.fallback import fall_back
from ..common.models import require_by_first_update
from ..common.values import NO_DDP
from .constants import KEY, OWN_HOOK, POWER_SGD_RANK, POWER_SGD_START

Function = Callable[..., None]

_SCOPE = "for one model"


def compress_gradients(value: str, runtime: Runtime) -> None:
    register = DistributedDataParallel.register_comm_hook
    built = False

    def register_ours(model: DistributedDataParallel) -> None:
        register(model, *_state_and_hook(value, model))
        private.listed_comm_hooks(model).clear()

    def building(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        nonlocal built
        original(model, *args, **kwargs)
        if has_comm_hook(model):
            fall_back(KEY, OWN_HOOK, _SCOPE)
        elif value == "powersgd" and reducers.has_sparse_gradients(model):
            fall_back(KEY, "PowerSGD cannot compress sparse gradients", _SCOPE)
        else:
            register_ours(model)
            reducers.set_own_hook(model, register_ours)
            built = True

    def registering(original: Function, model: Any, /, *args: Any, **kwargs: Any) -> None:
        if reducers.has_own_hook(model):
            fall_back(KEY, OWN_HOOK, _SCOPE)
            reducers.set_own_hook(model, None)
            reducers.replace(model)
        original(model, *args, **kwargs)

    reducers.watch(runtime)
    seams.DDP_INIT.wrap(runtime.patcher, building)
    for seam in seams.DDP_REGISTER_HOOKS:
        seam.wrap(runtime.patcher, registering)
    require_by_first_update(runtime, KEY, lambda: built, NO_DDP)


def _state_and_hook(value: str, model: DistributedDataParallel) -> tuple[object, Any]:
    # Only now: these import much of torch, which a launcher has no use for.
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    from ...remedies.compression import bf16_hook, fp16_hook, power_sgd_hook

    group = model.process_group
    if value == "powersgd":
        state = PowerSGDState(group, POWER_SGD_RANK, start_powerSGD_iter=POWER_SGD_START)
        return state, power_sgd_hook
    return group, fp16_hook if value == "fp16" else bf16_hook
