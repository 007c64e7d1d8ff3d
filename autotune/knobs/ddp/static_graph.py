"""A static graph for DDP, with a way back for a script whose graph may change.

Without `find_unused_parameters`, a changed graph fails in the plain script too, and torch's own
`static_graph` serves. With it, torch's would raise in the middle of a backward pass. So there the
first pass runs as the script has it, and later ones with a reducer that holds only the parameters
which that pass used. It searches no graph, and can always be brought to its end.
"""

import sys
from dataclasses import dataclass, field
from typing import Any
from weakref import WeakSet

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled
from ...probes.runtime.tensors import tensors_in
from ..common import late_sync, private, reducers
from ..common.agreement import Agreement
from ..common.fallback import decline, fall_back
from ..common.models import Replicas, may_check, require_by_first_update
from ..common.values import NO_DDP

_KEY = "static_graph"
_CHANGED = "this step uses other parameters than the first did"
_BYPASSED = (
    "the loss does not come from what the model returns, and so a static graph would never sync "
    "its gradients"
)
# How the reducer words it.
_SYMPTOMS = ("training graph has changed", "Expected to have finished reduction", "ready only once")


def use_static_graph(runtime: Runtime) -> None:
    fixed = _FixedParameters(runtime)
    _TorchStaticGraph(runtime)
    built = False

    def building(original: Function, /, *args: Any, **kwargs: Any) -> None:
        nonlocal built
        arguments = seams.DDP_SIGNATURE.bind(*args, **kwargs).arguments
        model = arguments.pop("self")
        may_change = arguments.get("find_unused_parameters") and not arguments.get(_KEY)
        original(model, arguments.pop("module"), **arguments | {_KEY: not may_change})
        if may_change:
            fixed.adopt(model)
        built = True

    seams.DDP_INIT.wrap(runtime.patcher, building)
    require_by_first_update(runtime, _KEY, lambda: built, NO_DDP)


@dataclass
class _Graph:
    # None until the first synced pass has shown which parameters are used.
    agreement: Agreement | None = None
    unused: list[torch.Tensor] = field(default_factory=list)
    # Whether the running backward pass has come through the output of a synced forward pass.
    reached: bool = False


class _FixedParameters:
    def __init__(self, runtime: Runtime) -> None:
        self._graphs: Any = WeakIdKeyDictionary()
        reducers.watch(runtime)
        seams.DDP_FORWARD.wrap(runtime.patcher, self._forward)
        seams.DDP_JOIN_HOOK.wrap(runtime.patcher, self._joining)
        runtime.subscribe(["backward"], self._backward, self._backward_ended)

    def adopt(self, model: DistributedDataParallel) -> None:
        self._graphs[model] = _Graph()

    def _forward(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        output = original(model, *args, **kwargs)
        self._watch(model, output)
        return output

    @never_compiled
    def _watch(self, model: DistributedDataParallel, output: object) -> None:
        graph = self._graphs.get(model)
        if graph and model.require_backward_grad_sync and torch.is_grad_enabled():
            for tensor in tensors_in(output):
                if tensor.grad_fn:
                    tensor.grad_fn.register_prehook(lambda _: setattr(graph, "reached", True))

    def _joining(self, original: Function, model: Any, /, *args: Any, **kwargs: Any) -> Any:
        if model in self._graphs:
            self._release(model, "under `join`, ranks take different numbers of passes")
        return original(model, *args, **kwargs)

    def _backward(self, call: Call) -> None:
        for graph in self._graphs.values():
            graph.reached = False

    def _backward_ended(self, call: Call) -> None:
        for model, graph in list(self._graphs.items()):
            if call.returned and graph.reached:
                (self._check if graph.agreement else self._fix)(model, graph)

    def _fix(self, model: DistributedDataParallel, graph: _Graph) -> None:
        if not reducers.can_replace(model):
            self._release(model, "the script's communication hook keeps state for each bucket")
            return
        parameters = reducers.parameters_of(model)
        # DDP has just left a gradient on all ranks, or on none.
        graph.unused = [each for each in parameters if private.GRAD.__get__(each) is None]
        if len(graph.unused) < len(parameters):
            graph.agreement = Agreement(model)
            model.find_unused_parameters = False
            reducers.replace(model, without=graph.unused)

    def _check(self, model: DistributedDataParallel, graph: _Graph) -> None:
        assert graph.agreement is not None
        changed = any(private.GRAD.__get__(each) is not None for each in graph.unused)
        missed: list[torch.Tensor] = []
        if not private.has_finished_reduction(model):
            # The other ranks may be waiting for these buckets.
            changed, parameters = True, reducers.parameters_of(model)
            missed = [each for each in parameters if private.GRAD.__get__(each) is None]
            private.finish_reduction(parameters)
        if graph.agreement.any_rank(changed):
            late_sync.drop_unused_gradients(model, reducers.parameters_of(model), missed)
            if graph.unused:
                late_sync.average(graph.unused, model.process_group)
            self._release(model, _CHANGED)

    def _release(self, model: DistributedDataParallel, reason: str) -> None:
        fall_back(_KEY, reason)
        if self._graphs.pop(model).agreement:
            model.find_unused_parameters = True
            reducers.replace(model)


class _TorchStaticGraph:
    """Makes torch's static graph work with `no_sync`, and stops before a changed one is stepped."""

    def __init__(self, runtime: Runtime) -> None:
        self._replicas = Replicas()
        self._forced: list[DistributedDataParallel] = []
        self._reducing: dict[int, DistributedDataParallel] = {}
        # Those that have been called, and have yet to show that they sync.
        self._unproven: WeakSet[DistributedDataParallel] = WeakSet()
        runtime.subscribe(["forward"], self._forward, self._forward_ended)
        runtime.subscribe(["backward"], ended=self._name_the_key)
        runtime.subscribe(["optimizer"], self._optimizer)
        runtime.subscribe(["optimizer"], self._require_sync, self._require_sync)

    def _forward(self, call: Call) -> None:
        for model in self._replicas.within(call.subject):
            if private.awaits_first_backward(model):
                self._unproven.add(model)
                # That pass must sync. Averaging a part of the sum early changes nothing.
                if not model.require_backward_grad_sync:
                    model.require_backward_grad_sync = True
                    self._forced.append(model)
            if model.static_graph:
                self._reducing[id(model)] = model

    def _forward_ended(self, call: Call) -> None:
        while self._forced:
            self._forced.pop().require_backward_grad_sync = False
        self._name_the_key(call)

    def _optimizer(self, call: Call) -> None:
        # DDP itself notices only at the next forward pass, after a step on unsynced gradients.
        while call.label == "step" and self._reducing:
            if not private.has_finished_reduction(self._reducing.popitem()[1]):
                raise Declined(_KEY, _CHANGED)

    def _require_sync(self, call: Call) -> None:
        """DDP never notices this, since its first all-reduce hangs on the model's output."""
        for model in list(self._unproven) if may_check(call) else ():
            if reducers.is_trained_by(model, call.subject):
                self._unproven.remove(model)
                gradients = map(private.GRAD.__get__, private.reduced_parameters(model))
                if private.awaits_first_backward(model) and any(g is not None for g in gradients):
                    decline(_KEY, _BYPASSED)

    def _name_the_key(self, call: Call) -> None:
        error = None if call.returned or not self._reducing else sys.exception()
        if isinstance(error, RuntimeError) and any(text in str(error) for text in _SYMPTOMS):
            raise Declined(_KEY, f"{_CHANGED}, or uses them more often") from error
