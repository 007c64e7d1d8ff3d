"""Skips the all-reduce of each backward pass that the last updates show is not the final one.

The guess may be wrong, as at the end of an epoch. Gradients are then averaged late, but before
anything looks at them. Averaging is linear, so the result is the same.
"""

import sys
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from types import FrameType
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.frames import line_of
from ...probes.runtime.private import has_comm_hook
from ..common import late_sync, private
from ..common.agreement import Agreement
from ..common.call_stack import call_stack
from ..common.fallback import fall_back
from ..common.models import Replicas, require_by_first_update
from ..common.values import NO_DDP
from .constants import KEY, OWN_HOOK

_OURS = __name__.partition(".")[0]
# Up to this many ranks vote at every update. More vote less often, to spare the store.
_RANKS_PER_VOTE = 32
_NOT_CALLED = (
    "the script builds a DistributedDataParallel, but is not seen to call it. Write `model(...)` "
    "in place of `model.forward(...)` or `model.module(...)`"
)


@dataclass(eq=False)
class _Model:
    parameters: set[int]
    # The passes that the script syncs: so far in this update, and in the last two that followed
    # a step of the same optimizer.
    passes: int = 0
    history: dict[int, list[int]] = field(default_factory=dict)
    # What its latest forward pass has decided for the backward pass to come.
    deferring: bool | None = None
    unsynced: bool = False
    # Where the script looked at its gradients during the first update.
    read_at: str | None = None
    # The call stacks at which this rank has read gradients that the others did not come to average.
    lone_reads: set[tuple[object, ...]] = field(default_factory=set)
    agreement: Agreement | None = None
    deferred_in_update: bool = False
    deferred_updates: int = 0
    fallen_back: bool = False


class Deferring:
    def __init__(self, runtime: Runtime, hook_is_ours: bool) -> None:
        self._runtime, self._hook_is_ours = runtime, hook_is_ours
        self._replicas = Replicas()
        self._models: Any = WeakIdKeyDictionary()
        self._last_optimizer = 0
        self._steps = 0
        self._watching = False
        self._grad = property(self._read_grad, private.GRAD.__set__, private.GRAD.__delete__)
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], ended=self._backward_ended)
        runtime.subscribe(["optimizer"], self._optimizer, self._optimizer_ended)
        runtime.patcher.on_undo(lambda: self._watch(False))
        self._built = False
        seams.DDP_INIT.wrap(runtime.patcher, self._building)
        require_by_first_update(runtime, KEY, lambda: self._built or self._models, NO_DDP)
        require_by_first_update(runtime, KEY, lambda: self._models, _NOT_CALLED)

    def _building(self, original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        self._built = True
        original(*args, **kwargs)

    def _forward(self, call: Call) -> None:
        for model in self._replicas.within(call.subject):
            state = self._models.get(model) or self._adopt(model)
            state.deferring = None
            if state.unsynced and all(p.grad is None for p in model.parameters()):
                # The script has thrown these passes away, as after a loss that was not finite.
                private.forget_used_parameters(model)
            if not model.require_backward_grad_sync or state.fallen_back:
                continue
            if reason := _obstacle(model, state):
                fall_back(KEY, reason)
                state.fallen_back = True
                continue
            expected = max(state.history.get(self._last_optimizer, [0]))
            # An optimizer uses the gradients as soon as its closure returns.
            in_closure = any(outer.label == "step" for outer in self._runtime.stack)
            state.deferring = state.passes + 1 < expected and not in_closure
            if state.deferring:
                model.require_backward_grad_sync = False
                call.undo += (partial(_end_deferral, model),)

    def _adopt(self, model: DistributedDataParallel) -> _Model:
        state = self._models[model] = _Model({id(each) for each in model.parameters()})
        if not self._hook_is_ours and has_comm_hook(model):
            fall_back(KEY, OWN_HOOK, "for one model")
            state.fallen_back = True
        return state

    def _backward_ended(self, call: Call) -> None:
        for model, state in self._models.items():
            if state.deferring is not None:
                if state.deferring:
                    state.agreement = state.agreement or Agreement(model)
                    state.deferred_in_update = True
                state.passes += 1
                state.unsynced, state.deferring = state.deferring, None
            elif state.fallen_back and model.require_forward_param_sync:
                state.unsynced = False
        self._watch_if_needed()

    def _optimizer(self, call: Call) -> None:
        if call.label == "zero_grad":
            return
        for model, state in list(self._models.items()):
            if call.label == "step":
                self._sync(model, state, None)
                _vote(state)
            else:
                self._used(model, state, f"its call to {call.label} them")

    def _optimizer_ended(self, call: Call) -> None:
        if call.label != "step":
            return
        for state in self._models.values():
            if state.passes:
                before = state.history.get(self._last_optimizer, [])
                state.history[self._last_optimizer] = [*before[-1:], state.passes]
            state.passes, state.deferring, state.read_at = 0, None, None
        self._last_optimizer = id(call.subject) if self._steps else self._first_step(call)
        self._steps += 1
        self._watch(False)

    def _first_step(self, call: Call) -> int:
        # With one optimizer, what came before its first step also comes before its second.
        for state in self._models.values():
            if 0 in state.history:
                state.history[id(call.subject)] = state.history.pop(0)
        return id(call.subject)

    def _used(self, model: DistributedDataParallel, state: _Model, where: str) -> None:
        if state.passes and not self._steps:
            state.read_at = where
        self._sync(model, state, where)

    def _sync(self, model: DistributedDataParallel, state: _Model, where: str | None) -> None:
        if not state.unsynced:
            return
        assert state.agreement is not None
        reader = call_stack()
        if reader in state.lone_reads:
            return
        # A collective that only some ranks enter would hang, or pair with another of the script's.
        if not state.agreement.meet(f"{self._steps}/{state.passes}", wait=where is not None):
            # A use on only some ranks cannot be meant to change the weights, which stay right.
            fall_back(
                KEY,
                f"only some ranks use their gradients between micro-batches, at {where}, "
                "and have got their own there in place of the average",
            )
            state.lone_reads.add(reader)
            return
        state.unsynced = False
        self._watch_if_needed()
        late_sync.average_gradients(model)

    def _watch_if_needed(self) -> None:
        self._watch(not self._steps or any(state.unsynced for state in self._models.values()))

    def _watch(self, watching: bool) -> None:
        """`.grad` is a property of ours only while a read of it could be wrong."""
        if watching and not self._watching:
            torch.nn.Parameter.grad = self._grad  # type: ignore[assignment]
        elif self._watching and not watching:
            del torch.nn.Parameter.grad
        self._watching = watching

    def _read_grad(self, parameter: torch.Tensor) -> Any:
        reader = sys._getframe(1)
        if not self._runtime.stack and _uses_values(reader):
            for model, state in list(self._models.items()):
                if id(parameter) in state.parameters:
                    self._used(model, state, f"{reader.f_code.co_filename}:{line_of(reader)}")
        return private.GRAD.__get__(parameter)


def _end_deferral(model: DistributedDataParallel) -> None:
    model.require_backward_grad_sync = True
    # `no_sync` would also skip the next broadcast of buffers, which a model may read.
    model.require_forward_param_sync = True


def _obstacle(model: DistributedDataParallel, state: _Model) -> str | None:
    if state.read_at:
        return f"the script uses its gradients between micro-batches, at {state.read_at}"
    if private.is_joining(model):
        return "under `join`, ranks take different numbers of passes"
    return None


def _vote(state: _Model) -> None:
    """All ranks must stop deferring at the same update, or their all-reduces would not pair."""
    if state.agreement and state.deferred_in_update:
        state.deferred_in_update = False
        state.deferred_updates += 1
        if state.deferred_updates % (1 + (state.agreement.size - 1) // _RANKS_PER_VOTE) == 0:
            state.fallen_back |= state.agreement.any_rank(bool(state.lone_reads))


def _uses_values(reader: FrameType) -> bool:
    package = reader.f_globals.get("__name__", "").partition(".")[0]
    return package != _OURS and reader.f_code.co_name != "zero_grad"
