"""Gives a DDP model a new reducer, which is the only way to change what was fixed at its start."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.runtime import seams, tensors
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.private import has_comm_hook
from . import private

Register = Callable[[DistributedDataParallel], None]


@dataclass
class _Built:
    parameters: list[torch.Tensor]
    sparse: list[bool]
    names: dict[int, str]
    own_hook: Register | None = None


_built: Any = WeakIdKeyDictionary()


def watch(runtime: Runtime) -> None:
    """Note what each model's first reducer is made of, and have new ones settle their buckets."""

    def building(original: Callable[..., None], model: DistributedDataParallel, *args: Any) -> None:
        _built.setdefault(model, _Built(*args[:3]))
        original(model, *args)

    seams.DDP_BUILD_REDUCER.wrap(runtime.patcher, building)
    runtime.subscribe(["optimizer"], ended=_settle_buckets)


def _settle_buckets(call: Call) -> None:
    """DDP would broadcast them in its next forward pass, before it does the buffers.

    A rank that evaluates alone until then is already in the buffers' broadcast.
    """
    for model in list(_built) if call.label == "step" and call.returned else ():
        # Only of the model's own optimizer is it known that all ranks step it at the same point.
        if private.will_rebuild_buckets(model) and is_trained_by(model, call.subject):
            private.rebuild_buckets(model)


def is_trained_by(model: DistributedDataParallel, optimizer: object) -> bool:
    trained = set(map(id, tensors.parameters_of(optimizer)))
    return any(id(each) in trained for each in model.parameters())


def forget(model: DistributedDataParallel) -> None:
    """Before it is built anew."""
    _built.pop(model, None)


def parameters_of(model: DistributedDataParallel) -> list[torch.Tensor]:
    """Those that needed a gradient when the script built the model. Only they are synced."""
    return list(_built[model].parameters)


def has_sparse_gradients(model: DistributedDataParallel) -> bool:
    return any(_built[model].sparse)


def has_own_hook(model: DistributedDataParallel) -> bool:
    return model in _built and _built[model].own_hook is not None


def set_own_hook(model: DistributedDataParallel, register: Register | None) -> None:
    """Have each new reducer get a communication hook of ours, with fresh state."""
    _built[model].own_hook = register


def can_replace(model: DistributedDataParallel) -> bool:
    """A hook's state, such as PowerSGD's, may belong to the buckets that it has seen."""
    hooks = private.listed_comm_hooks(model)
    if hooks:
        return all(state is None or isinstance(state, dist.ProcessGroup) for _, state in hooks)
    return has_own_hook(model) or not has_comm_hook(model)


def replace(model: DistributedDataParallel, without: Sequence[torch.Tensor] = ()) -> None:
    """All ranks must do the same, between a backward pass and the next forward pass."""
    built, left_out = _built[model], {id(parameter) for parameter in without}
    kept = [index for index, each in enumerate(built.parameters) if id(each) not in left_out]
    private.build_reducer(
        model,
        [built.parameters[index] for index in kept],
        [built.sparse[index] for index in kept],
        {new: built.names[old] for new, old in enumerate(kept) if old in built.names},
    )
    listed = private.listed_comm_hooks(model)
    hooks, listed[:] = list(listed), []
    for hook, state in hooks:
        model.register_comm_hook(state, hook)
    if built.own_hook:
        built.own_hook(model)
