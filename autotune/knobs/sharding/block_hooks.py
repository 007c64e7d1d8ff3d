"""FSDP's hooks around one block's forward, with checks for what FSDP would silently get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ...probes.runtime.private import never_compiled
from ..private import flatten, unflatten, version_of
from . import private
from .knob import decline

# A write through `.data` shows only in the values, and comparing those waits for the device.
_FIRST_CALLS, _EVERY = 3, 100


class BlockHooks:
    def __init__(self, unit: private.Unit, passing: Callable[[], bool]) -> None:
        self._unit, self._passing = unit, passing
        self._calls = 0
        self._stamps: list[tuple[int, int]] = []
        self.keys = list(unit.wrap_hooks(self._wrap))

    def _wrap(self, hook: Callable[..., Any], after: bool) -> Callable[..., Any]:
        @never_compiled
        def in_passes(module: nn.Module, args: Any, last: Any) -> Any:
            if not self._passing():
                return None
            if after:
                self._check_unchanged(module)
                return hook(module, args, _without_views(last))
            inputs = hook(module, args, last)
            self._stamps = self._stamp()
            return inputs

        return in_passes

    def _stamp(self) -> list[tuple[int, int]]:
        return [(version_of(whole), whole.data_ptr()) for whole, _ in self._unit.gathered()]

    def _check_unchanged(self, module: nn.Module) -> None:
        """What has been gathered is a copy, and is about to be thrown away."""
        self._calls += 1
        thorough = self._calls <= _FIRST_CALLS or not self._calls % _EVERY
        if self._stamps != self._stamp() or (thorough and not self._matches_shards()):
            name = type(module).__name__
            decline(f"{name} changes a parameter in its forward pass. zero1 allows that")

    @torch.no_grad()
    def _matches_shards(self) -> bool:
        for whole, sharded in self._unit.gathered():
            mesh, shard = sharded.device_mesh, private.shard_of(sharded)
            height = -(-len(whole) // mesh.size(mesh.ndim - 1))
            rows = whole[mesh.get_local_rank(mesh.ndim - 1) * height :][: len(shard)]
            if shard.numel() and not torch.allclose(rows, shard, 0, 0, equal_nan=True):
                return False
        return True


def _without_views(output: Any) -> Any:
    """FSDP hooks an output, and a change in place to a view would drop that hook."""
    leaves, shape = flatten(output)
    views = [torch.is_tensor(x) and x.requires_grad and private.is_view(x) for x in leaves]
    if not any(views):
        return output
    copies = [x.clone() if view else x for x, view in zip(leaves, views, strict=True)]
    return unflatten(copies, shape)
