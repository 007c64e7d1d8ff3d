"""FSDP's hooks around one block's forward, with checks for what FSDP would silently get wrong."""

from collections.abc import Callable
from typing import Any

import torch
from torch import nn

from ....probes.runtime.patching import Function
from ....probes.runtime.private import never_compiled
from ...common.private import flatten, unflatten, version_of
from .. import private
from ..errors import decline

# A write through `.data` shows only in the values. They are compared in every call, but reading the
# result waits for a GPU.
_FIRST_CALLS, _EVERY = 3, 100


class BlockHooks:
    def __init__(self, unit: private.Unit, passing: Callable[[], bool]) -> None:
        self._unit, self._passing = unit, passing
        self._calls = 0
        self._differs: torch.Tensor | None = None
        self._stamps: list[tuple[int, int]] = []
        self.keys = list(unit.wrap_hooks(self._wrap))

    def _wrap(self, hook: Function, after: bool) -> Function:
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
        self._compare_with_shards()
        due = self._calls <= _FIRST_CALLS or not self._calls % _EVERY
        differs = self._differs is not None and (due or self._differs.is_cpu) and self._differs
        if differs or self._stamps != self._stamp():
            name = type(module).__name__
            decline(f"{name} changes a parameter in its forward pass. zero1 allows that")

    @torch.no_grad()
    def _compare_with_shards(self) -> None:
        for whole, sharded in self._unit.gathered():
            mesh, shard = sharded.device_mesh, private.shard_of(sharded)
            height = -(-len(whole) // mesh.size(mesh.ndim - 1))
            rows = whole[mesh.get_local_rank(mesh.ndim - 1) * height :][: len(shard)]
            if shard.numel():
                differs = ((rows != shard) & ~shard.isnan()).any()
                self._differs = differs if self._differs is None else self._differs | differs


def _without_views(output: Any) -> Any:
    """FSDP hooks an output, and a change in place to a view would drop that hook."""
    leaves, shape = flatten(output)
    views = [torch.is_tensor(x) and x.requires_grad and private.is_view(x) for x in leaves]
    if not any(views):
        return output
    copies = [x.clone() if view else x for x, view in zip(leaves, views, strict=True)]
    return unflatten(copies, shape)
