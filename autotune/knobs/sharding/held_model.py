"""A model whose parameters we replace with shards, unseen by the script that built it."""

import contextlib
from collections import Counter
from collections.abc import Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from ..common.private import tensors_on_storage
from . import private
from .errors import decline
from .kept import aliases_of, forward_to


class HeldModel:
    def __init__(self, model: DistributedDataParallel) -> None:
        self.module, self.group = model.module, model.process_group
        # Set once the script has moved or cast the model, and so has a whole one of its own.
        self.dissolved = False
        self.last_forward: list[str] = []
        self.parameters: list[nn.Parameter] = []
        # Of which the script keeps a view: the successor, its old memory and that memory's owners.
        self.viewed: list[tuple[nn.Parameter, torch.Tensor, int]] = []
        # The hooks and attributes that sharding has left on its modules, which no copy must get.
        self.hook_keys: set[int] = set()
        self.added: set[str] = set()

    def show(self, gathered: bool) -> None:
        """A training pass begins or ends."""

    def reshard(self) -> None:
        """The weights are about to change."""

    @contextlib.contextmanager
    def replacing(self, replaced: set[nn.Parameter], managed: list[nn.Parameter]) -> Iterator[None]:
        """Whatever the script has kept of these stands afterwards for what took their place."""
        before = dict(self.module.named_parameters())
        aliases = aliases_of(replaced)
        for alias, _ in aliases:
            alias.data = alias.new_empty(0)
        # Several parameters may lie in one buffer, as an RNN's do under cuDNN.
        owners = Counter(map(private.storage_id, replaced))
        viewed = [
            (parameter, count)
            for parameter in replaced
            if tensors_on_storage(parameter) > (count := owners[private.storage_id(parameter)])
        ]
        memories = [(parameter, parameter.data, count) for parameter, count in viewed]
        for parameter in replaced:
            parameter.data = parameter.data.contiguous()
        yield
        after = dict(self.module.named_parameters())
        successors = {id(old): after[name] for name, old in before.items() if old in replaced}
        self.parameters = list(successors.values())
        self.viewed = [(successors[id(old)], memory, count) for old, memory, count in memories]
        for alias, old in aliases:
            forward_to(alias, successors[id(old)].detach())
        for position, old in enumerate(managed):
            if (new := successors.get(id(old))) is not None:
                # Scripts tag their parameters, as for exemption from weight decay.
                vars(new).update({**vars(old), **vars(new)})
                forward_to(old, new)
                managed[position] = new

    def free(self, before: dict[str, nn.Parameter], part: nn.Module) -> None:
        """Part by part, so that the model and all its shards are never there at once."""
        done = set(map(id, part.parameters()))
        for name, new in self.module.named_parameters():
            if id(new) in done and (old := before[name]) is not new:
                old.grad = None
                old.data = old.new_empty(0)


def check_plain_wrapper(model: DistributedDataParallel) -> None:
    if model.is_multi_device_module:
        decline("the model is spread over several devices")
    if model.mixed_precision is not None:
        decline("DDP's `mixed_precision` is part of its all-reduce")
    for name, parameter in model.module.named_parameters():
        if parameter.grad is not None and parameter.grad.any():
            decline(f"`{name}` has a gradient from before the DDP wrap")
