"""torch.compile for a model's training passes."""

import functools
from typing import Any

import torch
from torch import nn

from ..probes.runtime.patching import Function
from ..probes.runtime.private import collectives_outside_graphs


def compile_training(model: nn.Module) -> nn.Module:
    """Compile the model's calls with gradients, and return it. Call it before the DDP wrap.

    Its checkpoints keep their keys. Calls under `no_grad` stay eager, so a rank that evaluates
    alone compiles nothing while the others wait. The model's own collectives stay outside the
    graph, where they would pass gradients on.
    """
    vars(model)["forward"] = functools.partial(_forward, model.forward)
    return model


def _forward(forward: Function, /, *args: Any, **kwargs: Any) -> Any:
    if not torch.is_grad_enabled():
        return forward(*args, **kwargs)
    return compiled_call(None)(forward, args, kwargs)


@functools.cache
def compiled_call(mode: str | None) -> Function:
    """Takes a function, its arguments and its keywords. Made late, since it imports Dynamo."""

    def run(function: Function, args: Any, kwargs: Any) -> Any:
        return function(*args, **kwargs)

    return collectives_outside_graphs()(torch.compile(run, mode=mode))
