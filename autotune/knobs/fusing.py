"""Turns on Adam's fused kernel before each step, since a loaded state may have turned it off."""

from collections.abc import Callable
from typing import Any

from torch.optim import Adam, Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook

from ..probes.runtime.events import Runtime
from ..probes.runtime.private import never_compiled
from ..remedies.fused import CannotFuse, fuse_next_step, steps_as_adam
from ..remedies.fused import match_layouts as match_layouts
from .fallback import fall_back
from .fused_optimizer import NO_ADAM, FusedOptimizer
from .models import require_by_first_update


def fuse_adam(runtime: Runtime) -> None:
    built = False

    def building(original: Callable[..., None], /, optimizer: Adam, *args: Any, **kw: Any) -> None:
        nonlocal built
        original(optimizer, *args, **kw)
        built |= steps_as_adam(optimizer)

    def fuse(optimizer: Optimizer) -> None:
        try:
            if steps_as_adam(optimizer):
                fuse_next_step(optimizer)
        except CannotFuse as error:
            fall_back(FusedOptimizer.key, str(error), "for one group of parameters")

    runtime.patcher.wrap(Adam, "__init__", building)
    before_each_step(runtime, fuse)
    require_by_first_update(runtime, FusedOptimizer.key, lambda: built, NO_ADAM)


def forbid_fusing(runtime: Runtime) -> None:
    def check(optimizer: Optimizer) -> None:
        if any(group.get("fused") for group in optimizer.param_groups):
            fall_back(FusedOptimizer.key, "the script fuses its optimizer itself")

    before_each_step(runtime, check)


def before_each_step(runtime: Runtime, callback: Callable[[Optimizer], None]) -> None:
    """Unlike the runtime's event, this also sees an optimizer that steps inside another."""
    hook = never_compiled(lambda optimizer, args, kwargs: callback(optimizer))
    runtime.patcher.on_undo(register_optimizer_step_pre_hook(hook).remove)
