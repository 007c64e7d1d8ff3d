"""Builds the script's DDP wrappers anew, in place, through the knobs that are installed by then."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ..knobs.common import private, reducers
from ..probes.runtime import seams
from ..probes.runtime.events import Runtime

# What the script, or a context that it is in, has set on the wrapper since it built it.
_KEPT = (*vars(torch.nn.Module()), "require_backward_grad_sync", "broadcast_buffers")


@dataclass
class _Built:
    # The script's, and the parameters that it then trained.
    arguments: dict[str, Any]
    trained: list[torch.nn.Parameter]
    # As the wrapper was last built, under the knobs of that time.
    static_graph: bool


class Reducers:
    """Build it after the knobs, to see the arguments as the script passes them."""

    def __init__(self, runtime: Runtime) -> None:
        self._built: Any = WeakIdKeyDictionary()
        seams.DDP_INIT.wrap(runtime.patcher, self._building)
        reducers.watch(runtime)

    def rebuild(self) -> None:
        for model, built in list(self._built.items()):
            kept = {name: getattr(model, name) for name in _KEPT}
            if model.static_graph and not built.static_graph:
                built.arguments["static_graph"] = True  # The script has called `_set_static_graph`.
            private.drop_reducer(model)
            reducers.forget(model)
            for parameter in built.trained if model.gradient_as_bucket_view else ():
                # A gradient that is a view would keep its whole bucket alive.
                parameter.grad = None if parameter.grad is None else parameter.grad.clone()
            arguments = built.arguments | {"init_sync": False}
            with private.needing_gradients(built.trained):
                DistributedDataParallel.__init__(model, arguments.pop("module"), **arguments)
            built.static_graph = model.static_graph
            for name, value in kept.items():
                object.__setattr__(model, name, value)

    def _building(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        original(*args, **kwargs)
        arguments = seams.DDP_SIGNATURE.bind(*args, **kwargs).arguments
        model = arguments.pop("self")
        trained = private.reduced_parameters(model)
        self._built.setdefault(model, _Built(arguments, trained, model.static_graph))
