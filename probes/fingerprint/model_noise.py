"""Replaces what a model draws itself, as for stochastic depth, with one pattern for all samples.

Real draws depend on a sample's place in its batch, on the tensor's layout and on the compiler. The
pattern depends only on the position within a sample, and takes nothing from any generator.
"""

import math
from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from ..runtime.events import Runtime
from ..runtime.patching import Function
from .in_model import after_first_optimizer, in_model

# Steps of the golden ratio spread evenly. The first is 0.55, which keeps a layer that is dropped
# less than half of the time, whether the script asks `rand() < p` or floors `1 - p + rand()`.
_PERIOD, _STEP, _FIRST = 65536, 40503, 36045


def fix(runtime: Runtime, on_draw: Callable[[], None]) -> None:
    """`on_draw` is not called for draws in compiled graphs."""
    after_first_optimizer(runtime, partial(_replace, runtime, on_draw))


def _replace(runtime: Runtime, on_draw: Callable[[], None]) -> None:
    def replace(owner: object, name: str, fixed: Function) -> None:
        def drawing(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            special = "out" in kwargs or kwargs.get("requires_grad")
            if special or not (torch.compiler.is_compiling() or in_model(runtime)):
                return original(*args, **kwargs)
            if not torch.compiler.is_compiling():
                on_draw()
            return fixed(*args, **{k: value for k, value in kwargs.items() if k != "generator"})

        runtime.patcher.wrap(owner, name, drawing)

    for name, normal in (("rand", False), ("randn", True)):
        replace(torch, name, partial(_filled, torch.empty, normal))
        replace(torch, f"{name}_like", partial(_filled, torch.empty_like, normal))
    replace(torch, "bernoulli", _bernoulli)
    replace(torch.Tensor, "bernoulli", _bernoulli)
    replace(torch.Tensor, "bernoulli_", lambda tensor, p=0.5: tensor.copy_(_bernoulli(tensor, p)))


def _uniform(like: torch.Tensor) -> torch.Tensor:
    places = torch.arange(math.prod(like.shape[1:]), device=like.device).view(like.shape[1:])
    return ((places * _STEP + _FIRST) % _PERIOD + 0.5) / _PERIOD


def _filled(empty: Function, normal: bool, /, *args: Any, **kwargs: Any) -> Any:
    tensor = empty(*args, **kwargs)
    return tensor.copy_(torch.special.ndtri(_uniform(tensor)) if normal else _uniform(tensor))


def _bernoulli(input: torch.Tensor, p: float | torch.Tensor | None = None) -> torch.Tensor:
    return torch.empty_like(input).copy_(1 - _uniform(input) < (input if p is None else p))
