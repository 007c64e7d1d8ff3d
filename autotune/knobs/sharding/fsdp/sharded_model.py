"""One model under `fully_shard`, which to the script still looks like the model that it built."""

from collections import Counter
from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel

from ....remedies.blocks import blocks_to_shard
from .. import private
from ..errors import decline
from ..held_model import HeldModel, check_plain_wrapper
from .block_hooks import BlockHooks


class ShardedModel(HeldModel):
    def __init__(
        self,
        model: DistributedDataParallel,
        mesh: DeviceMesh,
        reshard_after_forward: bool,
        passing: Callable[[], bool],
    ) -> None:
        super().__init__(model)
        self.units: list[private.Unit] = []
        managed = private.managed_parameters(model)
        before = dict(self.module.named_parameters())
        shardable = _shardable(managed)
        # These stay whole on every rank, and their gradients are averaged as DDP would.
        self.replicated = [p for p in managed if p.requires_grad and p not in shardable]
        attributes = {name for module in self.module.modules() for name in vars(module)}
        with self.replacing(shardable, managed):
            for part in (*blocks_to_shard(self.module), self.module):
                kind = type(part)
                sharded: Any = fully_shard(
                    part,
                    mesh=mesh,
                    # The root's parameters are the first that the backward pass needs.
                    reshard_after_forward=reshard_after_forward and part is not self.module,
                    ignored_params=set(before.values()) - shardable,
                )
                if "nccl" not in dist.get_backend(self.group):
                    sharded.set_force_sum_reduction_for_comms(True)  # Older gloo cannot average.
                self.units.append(private.Unit(sharded))
                self.hook_keys.update(BlockHooks(self.units[-1], passing).keys)
                # FSDP's class cannot be pickled or copied, and scripts save the name of theirs.
                part.__class__ = kind
                self.free(before, part)
        self.added = {name for m in self.module.modules() for name in vars(m)} - attributes

    def show(self, gathered: bool) -> None:
        """Between passes the script must find the tensors that its optimizer has, not FSDP's."""
        for unit in self.units:
            unit.show(gathered)

    def reshard(self) -> None:
        for unit in self.units:
            unit.reshard()

    def has_unreduced_gradients(self) -> bool:
        return any(unit.has_unreduced_gradients() for unit in self.units)

    @torch.no_grad()
    def average_replicated(self) -> None:
        for parameter in self.replicated:
            if parameter.grad is not None:
                dist.all_reduce(parameter.grad.div_(self.group.size()), group=self.group)


def check_shardable(model: DistributedDataParallel) -> None:
    check_plain_wrapper(model)
    for name, module in model.module.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm
        ):
            decline(f"FSDP can do neither `sparse` nor `max_norm`, which `{name}` has. zero1 can")
    for name, parameter in model.module.named_parameters():
        if private.has_hooks(parameter):
            decline(f"`{name}` has a gradient hook, which FSDP would not call. zero1 would")


def _shardable(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, and trains parameters of one type only."""
    plain = [p for p in parameters if type(p) is nn.Parameter and p.dim() and p.is_floating_point()]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in plain:
        sizes[parameter.dtype] += parameter.nbytes * parameter.requires_grad
    trained = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in plain if p.numel() and (p.dtype == trained or not p.requires_grad)}
