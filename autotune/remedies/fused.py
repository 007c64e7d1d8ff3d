"""Adam's update in one kernel for all parameters."""

import inspect
from typing import Any

import torch
from torch.optim import Adam, Optimizer

from ..probes.runtime.private import never_compiled


class CannotFuse(ValueError):
    """The optimizer, or one of its parameters, has no fused kernel."""


def fuse_optimizer(optimizer: Optimizer) -> Optimizer:
    """Have an Adam or AdamW use its fused kernel from now on, and return it.

    Unlike `fused=True`, this outlasts loading a checkpoint that was saved without it, and is safe
    with state that was saved in another memory layout.
    """
    if not steps_as_adam(optimizer):
        raise CannotFuse(f"{type(optimizer).__name__} steps as neither torch's Adam nor its AdamW")
    fuse_next_step(optimizer)
    optimizer.register_step_pre_hook(never_compiled(lambda own, args, kwargs: fuse_next_step(own)))
    return optimizer


def fuse_next_step(optimizer: Optimizer) -> None:
    """A group that cannot be fused raises, once all others are."""
    unfused = [group for group in optimizer.param_groups if not group.get("fused")]
    obstacles = [_obstacle(group) for group in unfused]
    for group, obstacle in zip(unfused, obstacles, strict=True):
        if not obstacle:
            _fuse_group(optimizer, group)
    match_layouts(optimizer)
    if reason := next(filter(None, obstacles), None):
        raise CannotFuse(reason)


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


def steps_as_adam(optimizer: Optimizer) -> bool:
    """A subclass with a step of its own may never look at `fused`."""
    return inspect.unwrap(type(optimizer).step) is inspect.unwrap(Adam.step)


def _obstacle(group: dict[str, Any]) -> str | None:
    if group["differentiable"]:
        return "a differentiable optimizer has no fused kernel"
    for parameter in group["params"]:
        if not parameter.is_floating_point() or parameter.device.type not in ("cpu", "cuda"):
            return f"there is no fused kernel for {parameter.dtype} on {parameter.device.type}"
        if torch.empty_like(parameter).stride() != parameter.stride():
            return "a parameter is a view with gaps, which the fused kernel would write over"
    return None


def _fuse_group(optimizer: Optimizer, group: dict[str, Any]) -> None:
    for parameter in group["params"]:
        if "step" in (state := optimizer.state.get(parameter, {})):
            state["step"] = state["step"].to(parameter.device, torch.float32)
    group.update(fused=True, foreach=None)
