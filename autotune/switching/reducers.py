"""Builds the script's DDP wrappers anew, in place, through the knobs that are installed by then."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..knobs.common import private, reducers
from ..probes.runtime import seams
from ..probes.runtime.events import Runtime

# What the script, or a context that it is in, has set on the wrapper since it built it.
_KEPT = (*vars(torch.nn.Module()), "require_backward_grad_sync")


class Reducers:
    """Build it after the knobs, to see the arguments as the script passes them."""

    def __init__(self, runtime: Runtime) -> None:
        self._signature = inspect.signature(DistributedDataParallel.__init__)
        # For each wrapper: the script's arguments, and the parameters that it then trained.
        self._built: Any = WeakIdKeyDictionary()
        seams.DDP_INIT.wrap(runtime.patcher, self._building)

    def rebuild(self) -> None:
        for model, (arguments, trained) in list(self._built.items()):
            kept = {name: vars(model)[name] for name in _KEPT}
            private.drop_reducer(model)
            reducers.forget(model)
            for parameter in trained if model.gradient_as_bucket_view else ():
                # A gradient that is a view would keep its whole bucket alive.
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            with private.needing_gradients(trained):
                DistributedDataParallel.__init__(model, **arguments | {"init_sync": False})
            vars(model).update(kept)

    def _building(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        arguments = self._signature.bind(*args, **kwargs).arguments
        model = arguments.pop("self")
        self._built.setdefault(model, (arguments, private.reduced_parameters(model)))
