"""Runs optimizers, clipping and loss scaling on each rank's own shards, as plain tensors.

So they keep their fused kernels, and can have sharded and whole parameters side by side.
"""

import contextlib
from collections import defaultdict
from collections.abc import Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch.distributed.tensor.experimental import implicit_replication
from torch.optim import Optimizer

from ...probes.runtime import seams
from ...probes.runtime.patching import Function
from ..common.call_stack import CallStack, call_stack
from . import private
from .full_state.shard_owner import ShardOwner
from .kept import successor_of


@contextlib.contextmanager
def on_shards(optimizer: Optimizer) -> Iterator[None]:
    listed, states = [group["params"] for group in optimizer.param_groups], optimizer.state
    shards = {id(p): _stand_in(p) for parameters in listed for p in parameters}
    optimizer.state = defaultdict(dict)
    for group, parameters in zip(optimizer.param_groups, listed, strict=True):
        group["params"] = [shards[id(p)] for p in parameters]
        for parameter in filter(states.__contains__, parameters):
            state = {key: private.shard_of(value) for key, value in states[parameter].items()}
            optimizer.state[shards[id(parameter)]] = state
    try:
        yield
    finally:
        updated, optimizer.state = optimizer.state, states
        for group, parameters in zip(optimizer.param_groups, listed, strict=True):
            group["params"] = parameters
            for parameter in parameters:
                for key, value in updated.get(shards[id(parameter)], {}).items():
                    if private.shard_of(states[parameter].get(key)) is not value:
                        states[parameter][key] = _as_state(value, parameter)


def _as_state(value: Any, parameter: torch.Tensor) -> Any:
    if private.is_sharded(parameter) and torch.is_tensor(value) and value.dim():
        return private.sharded_like(value, parameter)
    return value


def _stand_in(parameter: torch.Tensor) -> torch.Tensor:
    if not private.is_sharded(parameter):
        return parameter
    shard: torch.Tensor = private.shard_of(parameter).detach()
    shard.grad = private.shard_of(parameter.grad)
    return shard


def _listed(tensors: Any) -> list[Any]:
    return list(map(successor_of, [tensors] if torch.is_tensor(tensors) else tensors))


class Gradients:
    def __init__(self, sharder: ShardOwner[Any]) -> None:
        self._sharder = sharder
        # The call stack of the latest `get_total_norm`, and of those that clipping has followed.
        self._measured_at: CallStack = ()
        self._before_clipping: set[CallStack] = set()
        utils = torch.nn.utils
        for name in ("clip_grad_norm_", "clip_grad_value_"):
            sharder.wrap(utils.clip_grad, name, self._clipping, utils)
        sharder.wrap(utils.clip_grad, private.TOTAL_NORM, self._measuring)
        sharder.wrap(utils.clip_grad, private.CLIP_WITH_NORM, self._scaling)
        sharder.wrap(utils, "get_total_norm", self._measuring_apart)
        sharder.wrap(utils, "clip_grads_with_norm_", self._scaling_apart)
        sharder.wrap(torch.amp.GradScaler, private.UNSCALE, self._unscaling)
        seams.OPTIMIZER_ZERO_GRAD.wrap(sharder.runtime.patcher, self._zeroing)
        sharder.wrap(torch.nn.Module, "zero_grad", self._zeroing)

    def _clipping(self, original: Function, /, parameters: Any, *args: Any, **kwargs: Any) -> Any:
        listed = _listed(parameters)
        if not any(map(private.is_sharded, listed)):
            return original(listed, *args, **kwargs)
        with self._sharder.update("clips its gradients"), implicit_replication():
            return original(listed, *args, **kwargs)

    def _measuring_apart(
        self,
        original: Function,
        /,
        tensors: Any,
        norm_type: float = 2.0,
        error_if_nonfinite: bool = False,
        foreach: bool | None = None,
    ) -> Any:
        """Accelerate clips in two calls. A norm without clipping may be one rank's alone."""
        listed = _listed(tensors)
        self._measured_at = call_stack()
        on_all = self._measured_at in self._before_clipping and any(map(private.is_sharded, listed))
        with self._sharder.update("clips its gradients") if on_all else contextlib.nullcontext():
            return self._measuring(original, listed, norm_type, error_if_nonfinite, foreach)

    def _scaling_apart(self, original: Function, /, parameters: Any, *args: Any, **kw: Any) -> None:
        self._before_clipping.add(self._measured_at)
        self._scaling(partial(original, **kw), _listed(parameters), *args)

    def _measuring(
        self, original: Function, tensors: Any, order: float, strict: bool, foreach: bool | None
    ) -> Any:
        if not any(map(private.is_sharded, tensors)):
            return original(tensors, order, strict, foreach)
        if not self._sharder.updating:
            return original(tensors, order, strict, foreach=False)
        shards = [private.shard_of(each) for each in tensors if private.is_sharded(each)]
        whole = [each for each in tensors if not private.is_sharded(each)]
        own = original([each for each in shards if each.numel()], order, False, foreach)
        group = self._sharder.shard_group
        norms = torch.zeros(group.size(), dtype=torch.float64, device=shards[0].device)
        norms[group.rank()] = own
        dist.all_reduce(norms, group=group)
        dtype = torch.promote_types(shards[0].dtype, shards[-1].dtype)
        return original([norms, *whole], order, strict, foreach).to(dtype)

    def _scaling(self, original: Function, parameters: Any, *args: Any) -> None:
        if not any(map(private.is_sharded, parameters)):
            original(parameters, *args)
            return
        with self._sharder.update("clips its gradients"):
            original(list(map(_stand_in, parameters)), *args)

    def _unscaling(self, original: Function, scaler: Any, optimizer: Optimizer, *args: Any) -> Any:
        if not self._sharder.trains_split(optimizer):
            return original(scaler, optimizer, *args)
        with self._sharder.update("unscales its gradients"), on_shards(optimizer):
            found = original(scaler, optimizer, *args)
            # All ranks must skip the update, also if only one rank's shard has overflowed.
            for flag in found.values():
                dist.all_reduce(flag, dist.ReduceOp.MAX, self._sharder.shard_group)
        return found

    def _zeroing(self, original: Function, owner: Any, set_to_none: bool = True) -> None:
        if not set_to_none and isinstance(owner, Optimizer) and self._sharder.trains_split(owner):
            with self._sharder.update("zeroes its gradients"), on_shards(owner):
                original(owner, set_to_none)
        elif (
            not set_to_none
            and isinstance(owner, torch.nn.Module)
            and (any(map(private.is_sharded, owner.parameters())))
        ):
            with self._sharder.update("zeroes its gradients"):
                original(owner, set_to_none)
        else:
            original(owner, set_to_none)
