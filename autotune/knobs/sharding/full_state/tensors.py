"""Whole tensors for the script, gathered by this rank alone when the script wants them.

What the script changes in one goes back into the shards when the ranks next meet, provided that
all have made the same change. One of which the script keeps a view is gathered again after each
change, since under DDP that view would follow training.
"""

import contextlib
import itertools
import zlib
from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NoReturn
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ....probes.runtime.tensors import parameters_of
from ...common.private import tensors_on_storage, version_of
from .. import private
from ..constants import OWN_SHARDING
from ..errors import decline
from ..kept import may_back_an_array
from ..sharder import Sharder
from ..wire import Answer, Refused

# A kind, two numbers and a key: ("gradient", 7, 0, "") or ("state", 0, 7, "exp_avg").
Name = tuple[str, int, int, str]


@dataclass
class Whole:
    name: Name
    sharded: Any
    tensor: nn.Parameter
    version: int
    # Whether NumPy or the like has its memory, whose writes count no version.
    exposed: bool = False
    # How many tensors on its memory are no view of the script's.
    owners: int = 1

    @property
    def touched(self) -> bool:
        unseen = self.exposed or may_back_an_array(self.tensor)
        return unseen or version_of(self.tensor) != self.version

    @property
    def viewed(self) -> bool:
        return tensors_on_storage(self.tensor) > self.owners


class FullTensors:
    def __init__(self, sharder: Sharder) -> None:
        self._sharder = sharder
        # For each shard of this rank's replica, in order: the index of the rank that holds it.
        self.holders: list[int] = []
        self._counter = itertools.count()
        self._parameters: WeakValueDictionary[int, Any] = WeakValueDictionary()
        self._numbers: Any = WeakIdKeyDictionary()
        # As the last change left them: this rank may drop a gradient that another is yet to read.
        self._gradients: dict[int, torch.Tensor] = {}
        self._names: dict[object, Name] = {}
        self._held: dict[Name, Whole] = {}

    def __contains__(self, parameter: object) -> bool:
        return private.is_sharded(parameter) and parameter in self._numbers

    def add(self, parameter: torch.Tensor) -> None:
        self._numbers[parameter] = number = next(self._counter)
        self._parameters[number] = parameter

    def lookup(self, kind: str, number: int) -> Answer:
        found = (self._gradients if kind == "gradient" else self._parameters).get(number)
        if found is None:
            raise Refused(f"does not have its shard of this {kind} any more")
        return {"": private.shard_of(found)}

    def name_of(self, sharded: Any) -> Name:
        if not self._names or _place(sharded) not in self._names:
            self._names = {_place(tensor): name for name, tensor in self._everything()}
        if (name := self._names.get(_place(sharded))) is None:
            if all(each.device_mesh != sharded.device_mesh for each in self._parameters.values()):
                decline(OWN_SHARDING)
            decline("the script uses a gradient or an optimizer's state that has been replaced")
        return name

    def get(self, sharded: Any) -> Whole:
        """Call `hold` to keep it."""
        name = self.name_of(sharded)
        if (whole := self._held.get(name)) is None:
            with torch.inference_mode(False):
                tensor = nn.Parameter(self._gather(name, sharded, sharded.device))
                tensor.register_hook(_refuse_gradient)
            whole = Whole(name, sharded, tensor, version_of(tensor))
        return whole

    def hold(self, whole: Whole) -> None:
        """Keep it until the ranks next meet."""
        self._held[whole.name] = whole

    def hold_viewed(self, sharded: Any, memory: torch.Tensor, owners: int) -> None:
        """`memory` is where the parameter lay before the wrap."""
        tensor = nn.Parameter(memory, requires_grad=sharded.requires_grad)
        if tensor.requires_grad:
            tensor.register_hook(_refuse_gradient)
        name = "parameter", self._numbers[sharded], 0, ""
        self.hold(Whole(name, sharded, tensor, version_of(tensor), exposed=True, owners=owners))

    def forget(self, sharded: Any) -> None:
        self._held.pop(self.name_of(sharded), None)

    def holds(self, sharded: Any) -> bool:
        return bool(self._held) and self.name_of(sharded) in self._held

    def forget_gradient(self, parameter: torch.Tensor) -> None:
        self._held.pop(("gradient", self._numbers[parameter], 0, ""), None)

    def on_cpu(self, sharded: Any) -> torch.Tensor:
        name = self.name_of(sharded)
        if name in self._held:
            return self._held[name].tensor.detach().to("cpu", copy=True)
        return self._gather(name, sharded, torch.device("cpu"))

    def changes(self) -> tuple[list[Whole], int]:
        """Those that differ from their shards, and a checksum of them."""
        changed, checksum = [], 0
        with private.unguarded():
            for whole in sorted(self._held.values(), key=lambda each: each.name):
                if not whole.touched:
                    continue
                # The script may have put the old values back, as after evaluating an average.
                before = self._gather(whole.name, whole.sharded, torch.device("cpu"))
                if not torch.equal(_bytes(before), now := _bytes(whole.tensor)):
                    changed.append(whole)
                    checksum = zlib.crc32(now.numpy().data, checksum)
        return changed, checksum

    @contextlib.contextmanager
    def changing(self, changed: list[Whole]) -> Iterator[None]:
        """All ranks have met."""
        with private.unguarded(), torch.no_grad():
            for whole in changed:
                private.shard_of(whole.sharded).copy_(self.own_slice(whole.tensor, whole.sharded))
            self._held = {name: whole for name, whole in self._held.items() if whole.viewed}
        self._gradients.clear()
        self._names.clear()
        try:
            yield
        finally:
            with private.unguarded():
                numbered = self._parameters.items()
                self._gradients = {n: p.grad for n, p in numbered if p.grad is not None}

    def refresh(self, stepped: bool) -> None:
        """The shards have changed: gradients, and if `stepped`, also all the others."""
        if not self._held:
            return
        with private.unguarded():
            self._names = {_place(tensor): name for name, tensor in self._everything()}
            for name, whole in list(self._held.items()):
                if self._names.get(_place(whole.sharded)) != name:
                    del self._held[name]
                    continue
                if stepped or name[0] == "gradient":
                    whole.tensor.data.copy_(self._gather(name, whole.sharded, torch.device("cpu")))
                whole.version = version_of(whole.tensor)

    def own_slice(self, whole: torch.Tensor, like: Any) -> torch.Tensor:
        return self._slice(whole.detach(), like, self._sharder.lockstep.wire.index)

    def _slice(self, whole: torch.Tensor, like: Any, index: int) -> torch.Tensor:
        dim, position = like.placements[-1].dim, self.holders.index(index)
        size = -(-whole.size(dim) // len(self.holders))
        return whole.movedim(dim, 0)[position * size : (position + 1) * size].movedim(0, dim)

    def _gather(self, name: Name, sharded: Any, device: torch.device) -> torch.Tensor:
        own = self._sharder.lockstep.wire.index
        whole = torch.empty(sharded.shape, dtype=sharded.dtype, device=device)
        with torch.no_grad():
            self.own_slice(whole, sharded).copy_(private.shard_of(sharded))
            for index in self.holders:
                if index != own and (part := self._slice(whole, sharded, index)).numel():
                    part.copy_(self._sharder.read(index, *name)[name[-1]])
        return whole

    def _everything(self) -> Iterator[tuple[Name, Any]]:
        for number, parameter in self._parameters.items():
            yield ("parameter", number, 0, ""), parameter
        for number, gradient in self._gradients.items():
            yield ("gradient", number, 0, ""), gradient
        for number, optimizer in self._sharder.adopted.items():
            for position, parameter in enumerate(parameters_of(optimizer)):
                for key, value in optimizer.state.get(parameter, {}).items():
                    if private.is_sharded(value):
                        yield ("state", number, position, key), value


def _place(sharded: Any) -> object:
    """The same for a tensor and for its `.data` and `detach()`."""
    shard = private.shard_of(sharded)
    return private.storage_id(shard), shard.storage_offset(), sharded.shape


def _bytes(tensor: torch.Tensor) -> torch.Tensor:
    return tensor.detach().cpu().reshape(-1).view(torch.uint8)


def _refuse_gradient(gradient: torch.Tensor) -> NoReturn:
    decline(
        "the loss depends on a parameter outside the forward pass of its block, or bypasses the "
        "DDP wrapper, as an L2 term or a call of `.module` does. zero1 allows that"
    )


_refuse_gradient.__torch_unserializable__ = True  # type: ignore[attr-defined]
