"""torch.compile for a model's training passes."""

import functools
from typing import Any

import torch
from torch import nn

from ..probes.runtime.patching import Function


def compile_training(model: nn.Module) -> nn.Module:
    """Compile the model's calls with gradients, and return it. Call it before the DDP wrap.

    Its checkpoints keep their keys. Calls under `no_grad` stay eager, so a rank that evaluates
    alone compiles nothing while the others wait.
    """
    vars(model)["forward"] = functools.partial(_forward, model.forward)
    return model


def _forward(forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return compiled_call()(forward, args, kwargs)


@functools.cache
def compiled_call() -> Function:
    """Takes a function, its arguments and its keywords. Made late, since it imports Dynamo."""

    def run(function: Function, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return torch.compile(run)
