"""Tensors that the script has kept, and that must now stand for a sharded parameter.

They are the parameters from before the wrap, as in a list for clipping, and the tensors of a state
dict, which under DDP go on following the weights.
"""

import gc
import sys
import threading
from collections.abc import Iterable
from types import FrameType
from typing import Any

import torch
from torch import nn

from ...probes.runtime.patching import Function
from ..common.private import flatten, unflatten
from . import private

# Code that knows what a shard is, and code that only passes a call on.
_TRUSTED = (
    f"{__name__.partition('.')[0]}.",
    *("torch.distributed.fsdp", "torch.distributed.tensor", "torch._dynamo", "torch._subclasses"),
)
_RELAYS = ("torch._tensor", "torch.overrides")


class _Kept(torch.Tensor):
    @classmethod
    def __torch_function__(
        cls, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        if knows_shards(sys._getframe(1)):
            with private.unguarded():
                return function(*args, **kwargs or {})
        leaves, shape = flatten((args, kwargs or {}))
        args, kwargs = unflatten(list(map(successor_of, leaves)), shape)
        return _as_the_script(function, args, kwargs)


def aliases_of(parameters: Iterable[nn.Parameter]) -> list[tuple[torch.Tensor, nn.Parameter]]:
    """What the script still has from `state_dict()`, `detach()` or `.data`."""

    def place(tensor: torch.Tensor) -> object:
        return private.storage_id(tensor), tensor.storage_offset(), tensor.shape, tensor.dtype

    # An array's base must keep its memory, so it is served as any other view is.
    places = {place(each): each for each in parameters if not may_back_an_array(each)}
    tensors = [each for each in gc.get_objects() if type(each) is torch.Tensor]
    plain = [each for each in tensors if private.has_storage(each) and not each.requires_grad]
    return [(each, places[place(each)]) for each in plain if place(each) in places]


def may_back_an_array(tensor: torch.Tensor) -> bool:
    """`numpy()` forbids resizing the memory that it shares."""
    return not tensor.untyped_storage().resizable()


def forward_to(kept: torch.Tensor, successor: torch.Tensor) -> None:
    # Without values of its own, it has nothing else to give another thread.
    thread = threading.get_ident() if kept.numel() else None
    if isinstance(kept, nn.Parameter):
        private.mark_as_parameter(kept)
    kept.__class__ = _Kept
    vars(kept)["_forwarding"] = successor, thread


def successor_of(value: Any) -> Any:
    if type(value) is not _Kept:
        return value
    successor, thread = vars(value)["_forwarding"]
    if thread in (None, threading.get_ident()):
        return successor
    # Another thread is writing out a state dict, and gets the values that it was given.
    with private.unguarded():
        return value.as_subclass(torch.Tensor)


def knows_shards(caller: FrameType | None) -> bool:
    while caller and _only_relays(caller):
        caller = caller.f_back
    if caller is None or caller.f_code is _as_the_script.__code__:
        return False
    return str(caller.f_globals.get("__name__")).startswith(_TRUSTED)


def _only_relays(frame: FrameType) -> bool:
    # A function mode, such as that of `set_default_device`, comes before any tensor's class.
    return (
        frame.f_globals.get("__name__") in _RELAYS or frame.f_code.co_name == "__torch_function__"
    )


def _as_the_script(function: Function, args: Any, kwargs: Any) -> Any:
    return function(*args, **kwargs)
