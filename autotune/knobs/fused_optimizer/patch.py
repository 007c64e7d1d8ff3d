"""Turns on Adam's fused kernel before each step, since a loaded state may have turned it off."""

from collections.abc import Callable
from typing import Any
from weakref import WeakKeyDictionary

from torch.optim import Adam, Optimizer

from ...probes.runtime import seams
from ...probes.runtime.events import Runtime
from ...remedies.fused import CannotFuse, fuse_next_step, steps_as_adam
from ..common.fallback import fall_back
from ..common.models import before_each_step, require_by_first_update
from .constants import KEY, NO_ADAM


def fuse_adam(runtime: Runtime) -> None:
    # In mid-run, the search has seen which optimizers there are.
    built = runtime.has_updated
    # For each optimizer: how its groups were before.
    before: WeakKeyDictionary[Optimizer, list[dict[str, Any]]] = WeakKeyDictionary()

    def building(original: Callable[..., None], /, optimizer: Adam, *args: Any, **kw: Any) -> None:
        nonlocal built
        original(optimizer, *args, **kw)
        built |= steps_as_adam(optimizer)

    def fuse(optimizer: Optimizer) -> None:
        try:
            if steps_as_adam(optimizer):
                if optimizer not in before:
                    before[optimizer] = [
                        {key: group.get(key) for key in ("fused", "foreach")}
                        for group in optimizer.param_groups
                    ]
                fuse_next_step(optimizer)
        except CannotFuse as error:
            fall_back(KEY, str(error), "for one group of parameters")

    def switch_off() -> None:
        for optimizer, groups in before.items():
            _unfuse(optimizer, groups)

    seams.ADAM_INIT.wrap(runtime.patcher, building)
    before_each_step(runtime, fuse)
    runtime.on_switch_off(switch_off)
    require_by_first_update(runtime, KEY, lambda: built, NO_ADAM)


def _unfuse(optimizer: Optimizer, before: list[dict[str, Any]]) -> None:
    for group, own in zip(optimizer.param_groups, before, strict=False):
        group.update(own)
        for parameter in () if group["fused"] or group["capturable"] else group["params"]:
            if "step" in (state := optimizer.state.get(parameter, {})):
                state["step"] = state["step"].cpu()


def forbid_fusing(runtime: Runtime) -> None:
    def check(optimizer: Optimizer) -> None:
        if any(group.get("fused") for group in optimizer.param_groups):
            fall_back(KEY, "the script fuses its optimizer itself")

    before_each_step(runtime, check)
