"""Turns on Adam's fused kernel before each step, since a loaded state may have turned it off."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch.optim import Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..errors import Declined
from ..probes.runtime.events import Runtime
from ..probes.runtime.private import never_compiled
from .fused_optimizer import NO_ADAM, FusedOptimizer
from .models import require_by_first_update


def fuse_adam(runtime: Runtime) -> None:
    built = False

    def building(original: Callable[..., None], /, optimizer: Adam, *args: Any, **kw: Any) -> None:
        nonlocal built
        original(optimizer, *args, **kw)
        built |= _steps_as_adam(optimizer)

    def fuse(optimizer: Optimizer) -> None:
        if _steps_as_adam(optimizer):
            for group in optimizer.param_groups:
                if not group.get("fused"):
                    _fuse_group(optimizer, group)
            match_layouts(optimizer)

    runtime.patcher.wrap(Adam, "__init__", building)
    before_each_step(runtime, fuse)
    require_by_first_update(runtime, FusedOptimizer.key, lambda: built, NO_ADAM)


def forbid_fusing(runtime: Runtime) -> None:
    def check(optimizer: Optimizer) -> None:
        if any(group.get("fused") for group in optimizer.param_groups):
            _decline("the script fuses its optimizer itself")

    before_each_step(runtime, check)


def before_each_step(runtime: Runtime, callback: Callable[[Optimizer], None]) -> None:
    """Unlike the runtime's event, this also sees an optimizer that steps inside another."""
    hook = never_compiled(lambda optimizer, args, kwargs: callback(optimizer))
    runtime.patcher.on_undo(register_optimizer_step_pre_hook(hook).remove)


def match_layouts(optimizer: Optimizer) -> None:
    """A fused kernel walks through raw memory, and on a CPU does not check that strides agree."""
    for group in optimizer.param_groups:
        for parameter in group["params"] if group.get("fused") else ():
            if parameter.dim() < 2:
                continue
            strides, state = parameter.stride(), optimizer.state.get(parameter, {})
            for key, value in state.items():
                if torch.is_tensor(value) and value.dim() and value.stride() != strides:
                    state[key] = torch.empty_like(parameter).copy_(value)
            gradient = parameter.grad
            if gradient is not None and not gradient.is_sparse and gradient.stride() != strides:
                parameter.grad = torch.empty_like(parameter).copy_(gradient)


def _steps_as_adam(optimizer: Optimizer) -> bool:
    """A subclass with a step of its own may never look at `fused`."""
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(Adam.step)


def _fuse_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    if group["differentiable"]:
        _decline("a differentiable optimizer has no fused kernel")
    for parameter in group["params"]:
        if not parameter.is_floating_point() or parameter.device.type not in ("cpu", "cuda"):
            _decline(f"there is no fused kernel for {parameter.dtype} on {parameter.device.type}")
        if torch.empty_like(parameter).stride() != parameter.stride():
            _decline("a parameter is a view with gaps, which the fused kernel would write over")
        if "step" in (state := optimizer.state.get(parameter, {})):
            state["step"] = state["step"].to(parameter.device, torch.float32)
    group.update(fused=True, foreach=None)


def _decline(reason: str) -> NoReturn:
    raise Declined(FusedOptimizer.key, reason)
