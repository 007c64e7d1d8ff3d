"""Changes how the script's DistributedDataParallel is built."""

import inspect
import sys
from collections.abc import Callable
from typing import Any

from torch.nn.parallel import DistributedDataParallel

from ..errors import Declined
from ..probes.runtime.events import Call, Runtime
from . import private
from .models import Replicas, require_by_first_update
from .values import NO_DDP

_GRAPH_CHANGED = "this step uses other parameters than the first did, or uses them more often"
# How the reducer words it.
_SYMPTOMS = ("training graph has changed", "Expected to have finished reduction", "ready only once")


def pass_argument(runtime: Runtime, name: str, value: Any) -> None:
    signature = inspect.signature(DistributedDataParallel.__init__)
    built = False

    def building(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        nonlocal built
        arguments = signature.bind(*args, **kwargs).arguments
        arguments[name] = value
        if name == "bucket_cap_mb":
            arguments.pop("bucket_cap_mb_list", None)  # It would take precedence.
        original(arguments.pop("self"), arguments.pop("module"), **arguments)
        built = True

    runtime.patcher.wrap(DistributedDataParallel, "__init__", building)
    require_by_first_update(runtime, name, lambda: built, NO_DDP)


class StaticGraphGuard:
    """Makes a static graph work with `no_sync`, and stops before a changed one is stepped."""

    def __init__(self, runtime: Runtime) -> None:
        self._replicas = Replicas()
        self._forced: list[DistributedDataParallel] = []
        self._reducing: dict[int, DistributedDataParallel] = {}
        runtime.subscribe(["forward"], self._forward, self._forward_ended)
        runtime.subscribe(["backward"], ended=self._backward_ended)
        runtime.subscribe(["optimizer"], self._optimizer)

    def _forward(self, call: Call) -> None:
        for model in self._replicas.within(call.subject):
            # The first backward pass must sync. Averaging a part of the sum early changes nothing.
            if private.awaits_first_backward(model) and not model.require_backward_grad_sync:
                model.require_backward_grad_sync = True
                self._forced.append(model)
            self._reducing[id(model)] = model

    def _forward_ended(self, call: Call) -> None:
        while self._forced:
            self._forced.pop().require_backward_grad_sync = False
        _name_the_key(call)

    def _backward_ended(self, call: Call) -> None:
        _name_the_key(call)

    def _optimizer(self, call: Call) -> None:
        # DDP itself notices only at the next forward pass, after a step on unsynced gradients.
        while call.label == "step" and self._reducing:
            try:
                private.check_reduction_finished(self._reducing.popitem()[1])
            except RuntimeError as error:
                raise Declined("static_graph", _GRAPH_CHANGED) from error


def _name_the_key(call: Call) -> None:
    error = None if call.returned else sys.exception()
    if isinstance(error, RuntimeError) and any(text in str(error) for text in _SYMPTOMS):
        raise Declined("static_graph", _GRAPH_CHANGED) from error
