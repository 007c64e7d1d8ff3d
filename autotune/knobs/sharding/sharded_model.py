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

from . import private
from .block_hooks import BlockHooks
from .blocks import find_blocks
from .kept import aliases_of, forward_to
from .knob import decline


class ShardedModel:
    def __init__(
        self,
        model: DistributedDataParallel,
        mesh: DeviceMesh,
        reshard_after_forward: bool,
        passing: Callable[[], bool],
    ) -> None:
        self.module, self.group = model.module, model.process_group
        # Set once the script has moved or cast the model, and so has a whole one of its own.
        self.dissolved = False
        self.units: list[private.Unit] = []
        self.last_forward: list[str] = []
        self.hook_keys: set[int] = set()
        managed = private.managed_parameters(model)
        before = dict(self.module.named_parameters())
        shardable = _shardable(managed)
        # These stay whole on every rank, and their gradients are averaged as DDP would.
        self.replicated = [p for p in managed if p.requires_grad and p not in shardable]
        aliases = aliases_of(shardable)
        for alias, _ in aliases:
            alias.data = alias.new_empty(0)
        for parameter in shardable:
            parameter.data = parameter.data.contiguous()
        attributes = {name for module in self.module.modules() for name in vars(module)}
        for part in (*find_blocks(self.module), self.module):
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
            self._free(before, part)
        self.added = {name for m in self.module.modules() for name in vars(m)} - attributes
        after = dict(self.module.named_parameters())
        successors = {id(old): after[name] for name, old in before.items() if old in shardable}
        self.parameters = list(successors.values())
        for alias, old in aliases:
            forward_to(alias, successors[id(old)].detach())
        for position, old in enumerate(managed):
            if (new := successors.get(id(old))) is not None:
                # Scripts tag their parameters, as for exemption from weight decay.
                vars(new).update({**vars(old), **vars(new)})
                forward_to(old, new)
                managed[position] = new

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

    def _free(self, before: dict[str, nn.Parameter], part: nn.Module) -> None:
        """Block by block, so that the model and all its shards are never there at once."""
        done = set(map(id, part.parameters()))
        for name, new in self.module.named_parameters():
            if id(new) in done and (old := before[name]) is not new:
                old.grad = None
                old.data = old.new_empty(0)


def check_shardable(model: DistributedDataParallel) -> None:
    if model.is_multi_device_module:
        decline("the model is spread over several devices")
    if model.mixed_precision is not None:
        decline("DDP's `mixed_precision` is part of its all-reduce")
    for name, module in model.module.named_modules():
        if isinstance(module, nn.Embedding | nn.EmbeddingBag) and (
            module.sparse or module.max_norm
        ):
            decline(f"FSDP can do neither `sparse` nor `max_norm`, which `{name}` has. zero1 can")
    for name, parameter in model.module.named_parameters():
        if private.has_hooks(parameter):
            decline(f"`{name}` has a gradient hook, which FSDP would not call. zero1 would")
        if parameter.grad is not None and parameter.grad.any():
            decline(f"`{name}` has a gradient from before the DDP wrap")


def _shardable(parameters: list[nn.Parameter]) -> set[nn.Parameter]:
    """FSDP takes no scalars, and trains parameters of one type only."""
    plain = [p for p in parameters if type(p) is nn.Parameter and p.dim() and p.is_floating_point()]
    sizes: Counter[torch.dtype] = Counter()
    for parameter in plain:
        sizes[parameter.dtype] += parameter.nbytes * parameter.requires_grad
    trained = max(sizes, key=sizes.__getitem__, default=None)
    return {p for p in plain if p.numel() and (p.dtype == trained or not p.requires_grad)}
