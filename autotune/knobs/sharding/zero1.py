"""ZeRO-1: each parameter has one rank that keeps its optimizer state, updates it and sends it on.

The script keeps its own optimizer, with all its groups, and so does its scheduler.
"""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.private import skip_frames
from ...probes.runtime.tensors import parameters_of
from ..common.private import reduced_parameters
from . import private
from .constants import ELEMENTWISE, PER_PARAMETER
from .errors import decline
from .optimizer_state import Checkpoints
from .sharder import Sharder
from .wire import Answer


class _Elsewhere(dict[str, Any]):
    """The state of a parameter that another rank updates."""

    def __missing__(self, key: str) -> NoReturn:
        decline(f"the script reads `optimizer.state[...][{key!r}]`, which only one rank has")


class Zero1(Sharder):
    optimizer_names = (*ELEMENTWISE, *PER_PARAMETER)

    def __init__(self, runtime: Runtime, syncs_late: bool) -> None:
        super().__init__(runtime, syncs_late)
        Checkpoints(self)
        self._owners: Any = WeakIdKeyDictionary()
        self._group: Any = None
        self._will_reduce = self._reducing = False
        runtime.subscribe(["backward"], self._backward, self._backward_ended)

    def build(self, construct: Callable[[], None], model: DistributedDataParallel) -> None:
        construct()
        self._group = model.process_group
        parameters = reduced_parameters(model)
        self.connect(dist.get_process_group_ranks(self._group), parameters[0].device)
        loads = [0] * self._group.size()
        for parameter in sorted(parameters, key=lambda each: -each.nbytes):
            owner = self._owners.setdefault(parameter, loads.index(min(loads)))
            loads[owner] += parameter.nbytes

    def forward(self, model: DistributedDataParallel, run: Callable[[], Any]) -> Any:
        self._will_reduce |= model.require_backward_grad_sync
        if not (model.training and model.require_backward_grad_sync):
            return run()
        self.lockstep.entered_collective()
        self.lockstep.left_collective(returned=False)
        output = run()
        self.lockstep.left_collective(returned=True)
        return output

    def is_split(self, parameter: torch.Tensor) -> bool:
        return parameter in self._owners

    def own_part(self, parameter: torch.Tensor, state: Answer) -> Answer | None:
        if self._owners[parameter] != self.lockstep.wire.index:
            return _Elsewhere()
        return state or None

    def whole_state(self, optimizer: Optimizer, position: int, parameter: torch.Tensor) -> Answer:
        owner = self._owners[parameter]
        if owner != self.lockstep.wire.index:
            return self.read(owner, "state", self.numbers[optimizer], position)
        state = optimizer.state.get(parameter, {})
        return {k: v.to("cpu", copy=True) if torch.is_tensor(v) else v for k, v in state.items()}

    @contextlib.contextmanager
    def stepping(self, optimizer: Optimizer) -> Iterator[None]:
        index = self.lockstep.wire.index
        listed = [group["params"] for group in optimizer.param_groups]
        for group in optimizer.param_groups:
            group["params"] = [p for p in group["params"] if self._owners.get(p, index) == index]
        try:
            yield
        finally:
            for group, parameters in zip(optimizer.param_groups, listed, strict=True):
                group["params"] = parameters
        self.runtime.run(Call("comm", "broadcast", self._group, (optimizer,)), self._share)

    def _share(self, optimizer: Optimizer) -> None:
        owned: list[list[torch.Tensor]] = [[] for _ in range(self._group.size())]
        for parameter in filter(self.is_split, parameters_of(optimizer)):
            owned[self._owners[parameter]].append(parameter.detach())
        for owner, parameters in enumerate(owned):
            if parameters:
                private.broadcast(parameters, owner, self._group)

    def _backward(self, call: Call) -> None:
        self._reducing, self._will_reduce = self._will_reduce, False
        if self._reducing:
            self.lockstep.entered_collective()

    def _backward_ended(self, call: Call) -> None:
        if self._reducing:
            self.lockstep.left_collective(call.returned)


skip_frames(Zero1.forward.__code__)
