"""Replaces ReLUs and max-pools with smooth functions, through which a rounding error stays small.

Rounding tips some of them the other way, and each that tips changes a gradient's terms outright.
In a freshly initialised deep net, the layers then amplify that until it hides everything else.
"""

import math
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ..runtime.events import Runtime
from ..runtime.patching import Function
from .compile_cache import isolate_compile_cache
from .in_model import after_first_optimizer, in_model

# CELU bends over this much of its input, which a normalisation layer leaves at about 1.
_ALPHA = 4.0
# With the defaults of what each takes between its input and `inplace`. `relu` calls torch's.
_ACTIVATIONS: dict[str, dict[str, float]] = {
    "silu": {},
    "hardswish": {},
    "mish": {},
    "leaky_relu": {"negative_slope": 0.01},
    "hardtanh": {"min_val": -1.0, "max_val": 1.0},
}


def smooth(runtime: Runtime) -> None:
    isolate_compile_cache(runtime.patcher, "smooth")
    after_first_optimizer(runtime, partial(_replace, runtime))


def _replace(runtime: Runtime) -> None:
    def replace(owner: object, name: str, smoothed: Function) -> None:
        def calling(original: Function, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
            # Outside the model, a ReLU is likely to be the very point of a loss, as in a hinge.
            if input.is_floating_point() and (torch.compiler.is_compiling() or in_model(runtime)):
                return smoothed(original, input, *args, **kwargs)
            return original(input, *args, **kwargs)

        runtime.patcher.wrap(owner, name, calling)

    for owner in (torch, torch.Tensor):
        # In place, CELU keeps only its output for the backward pass, as ReLU does.
        replace(owner, "relu", lambda original, input: torch.celu_(input.clone(), _ALPHA))
        replace(owner, "relu_", lambda original, input: torch.celu_(input, _ALPHA))
    for number, (name, defaults) in enumerate(_ACTIVATIONS.items(), 1):
        replace(functional, name, _activation(number, defaults))
    replace(functional, "relu6", _relu6)
    for dims in (1, 2, 3):
        replace(functional, f"max_pool{dims}d", _pool(getattr(functional, f"avg_pool{dims}d")))


def _relu6(original: Function, /, input: torch.Tensor, inplace: bool = False) -> Any:
    return functional.hardtanh(input, 0.0, 6.0, inplace)


def _activation(number: int, defaults: dict[str, float]) -> Function:
    """Each kind gets a curve of its own, so that a change to another one shows."""

    def activation(original: Function, /, input: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        given = defaults | dict(zip([*defaults, "inplace"], args, strict=False)) | kwargs
        kind = number + sum(100 * place * given[name] for place, name in enumerate(defaults, 1))
        alpha = _ALPHA + math.sin(kind)
        # Unlike ReLU's, its output is the script's to change in place.
        if given.get("inplace"):
            return input.copy_(torch.celu(input.clone(), alpha))
        return torch.celu(input, alpha)

    return activation


def _pool(average: Function) -> Function:
    def pool(
        original: Function,
        /,
        input: torch.Tensor,
        kernel_size: Any,
        stride: Any = None,
        padding: Any = 0,
        dilation: Any = 1,
        ceil_mode: bool = False,
        return_indices: bool = False,
    ) -> Any:
        if return_indices or dilation != 1:
            return original(
                input, kernel_size, stride, padding, dilation, ceil_mode, return_indices
            )
        # The curve tells it from an average that the script takes itself.
        return torch.celu(
            average(input, kernel_size, stride or kernel_size, padding, ceil_mode), _ALPHA
        )

    return pool
