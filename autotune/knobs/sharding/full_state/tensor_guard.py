"""Makes the script's own use of a sharded tensor mean what it meant for the whole one.

Left to DTensor, a norm is that of one shard, and any use by only one rank hangs.
"""

import copy
import functools
import sys
from types import FrameType
from typing import Any
from weakref import WeakValueDictionary

import torch
from torch import nn
from torch.distributed.tensor import DTensor

from ....probes.runtime.patching import Function
from ....probes.runtime.private import never_compiled
from ....probes.runtime.tensors import tensors_in
from ...common.private import flatten, unflatten
from .. import private
from ..errors import decline
from ..kept import knows_shards, successor_of
from .shard_owner import ShardOwner
from .tensors import Whole

_NEEDS_NO_VALUES = {
    *("__len__", "__dir__", "dim", "ndimension", "size", "stride", "numel", "nelement", "detach"),
    *("element_size", "get_device", "is_complex", "is_contiguous", "is_floating_point"),
    *("is_inference", "requires_grad_", "detach_"),
}
_VIEW_PROPERTIES = {"T", "mT", "H", "mH", "real", "imag"}
_GIVES_MEMORY = {"data_ptr", "storage", "untyped_storage", "numpy", "__array__", "__dlpack__"}
_ELEMENTWISE = {
    *("add_", "sub_", "mul_", "div_", "clamp_", "clip_", "nan_to_num_", "zero_"),
    *("__iadd__", "__isub__", "__imul__", "__itruediv__", "__idiv__"),
}
_HOOKS = {"register_hook", "register_post_accumulate_grad_hook"}


class TensorGuard:
    def __init__(self, sharder: ShardOwner[Any]) -> None:
        self._sharder, self._full_tensors = sharder, sharder.full_tensors
        # The results of `.data` and `detach()` that the script still has.
        self._aliases: WeakValueDictionary[int, torch.Tensor] = WeakValueDictionary()

        @never_compiled
        def guarded(caller: FrameType, function: Function, args: Any, kwargs: Any) -> Any:
            with private.unguarded():
                if knows_shards(caller) or sharder.updating:
                    return function(*args, **kwargs)
                return self._call(function, args, kwargs)

        def dispatch(
            kind: type, function: Function, _: Any, args: Any = (), kwargs: Any = None
        ) -> Any:
            return guarded(sys._getframe(1), function, args, kwargs or {})

        own = vars(DTensor).get("__torch_function__", DTensor.__torch_function__)
        DTensor.__torch_function__ = classmethod(dispatch)  # type: ignore[assignment]
        undo = functools.partial(setattr, DTensor, "__torch_function__", own)
        sharder.runtime.patcher.on_undo(undo)
        sharder.wrap(DTensor, "__repr__", self._printing)

    def _printing(self, original: Function, sharded: DTensor) -> str:
        with private.unguarded():
            return repr(self._lend(sharded)[1])

    def _call(self, function: Function, args: Any, kwargs: Any) -> Any:
        name = getattr(function, "__name__", "")
        attribute = _attribute(function)
        if name == "__set__" and attribute in ("data", "grad"):
            return (self._set_data if attribute == "data" else self._set_gradient)(*args)
        if name in _NEEDS_NO_VALUES or (attribute and attribute not in _VIEW_PROPERTIES):
            result = function(*args, **kwargs)
            if name == "detach" or attribute == "data":
                self._aliases[id(result)] = result
            return result
        if name in _HOOKS:
            decline("the script puts a hook on a sharded parameter. zero1 allows that")
        if name in _ELEMENTWISE and self._needs_only_shards(args, kwargs):
            with self._sharder.together(f"calls `{name}` on a sharded tensor"), torch.no_grad():
                options = {key: private.shard_of(value) for key, value in kwargs.items()}
                function(*map(private.shard_of, args), **options)
            return args[0]
        if name in ("__deepcopy__", "__reduce_ex__"):
            return self._copy(name, *args)
        return self._call_on_wholes(function, args, kwargs)

    def _needs_only_shards(self, args: Any, kwargs: Any) -> bool:
        """Whether this is the scaling or the like of a gradient, which all ranks do alike."""
        target = args[0]
        if not private.is_sharded(target) or self._full_tensors.name_of(target)[0] != "gradient":
            return False
        return all(
            tensor.shape == target.shape and not self._full_tensors.holds(tensor)
            if private.is_sharded(tensor)
            else not tensor.dim()
            for tensor in tensors_in((args, kwargs))
        )

    def _call_on_wholes(self, function: Function, args: Any, kwargs: Any) -> Any:
        leaves, shape = flatten((args, kwargs))
        leaves = list(map(successor_of, leaves))
        lent: dict[int, tuple[Whole, torch.Tensor]] = {}
        for leaf in filter(private.is_sharded, leaves):
            if id(leaf) not in lent:
                lent[id(leaf)] = self._lend(leaf)
        args, kwargs = unflatten([lent.get(id(x), (None, x))[1] for x in leaves], shape)
        result = function(*args, **kwargs)
        if str(getattr(function, "__module__", "")).startswith("torch.distributed"):
            for whole, _ in lent.values():
                whole.version = -1  # A collective writes without counting a version.
        # Such as that of `to`, when the tensor is on that device already.
        same = next((x for x in leaves if id(x) in lent and lent[id(x)][1] is result), None)
        plain = (t for t in tensors_in(result) if same is None and t.layout == torch.strided)
        aliased = set(map(private.storage_id, plain))
        for whole, _ in lent.values():
            shared = private.storage_id(whole.tensor) in aliased
            whole.exposed |= getattr(function, "__name__", "") in _GIVES_MEMORY
            if whole.touched or shared:
                self._full_tensors.hold(whole)
        return result if same is None else same

    def _lend(self, sharded: Any) -> tuple[Whole, torch.Tensor]:
        whole = self._full_tensors.get(sharded)
        if sharded.requires_grad:
            return whole, whole.tensor.requires_grad_()
        return whole, whole.tensor.detach()

    def _copy(self, name: str, sharded: Any, argument: Any) -> Any:
        whole = self._full_tensors.get(sharded)
        if self._sharder.checkpoints.writing:
            self._full_tensors.hold(whole)
        plain = whole.tensor.detach()
        if isinstance(sharded, nn.Parameter):
            plain = nn.Parameter(plain, sharded.requires_grad)
        return copy.deepcopy(plain) if name == "__deepcopy__" else plain.__reduce_ex__(argument)

    def _set_data(self, target: Any, value: torch.Tensor) -> None:
        if not private.is_sharded(target):
            target.data = self._full_tensors.get(value).tensor.detach().clone()
            return
        name = self._full_tensors.name_of(target)
        if private.is_sharded(value):
            if self._full_tensors.name_of(value) == name:
                return
            value = self._full_tensors.get(value).tensor
        shard = private.storage_id(private.shard_of(target))
        others = (private.shard_of(alias) for alias in self._aliases.values())
        if name[0] == "parameter" and shard in map(private.storage_id, others):
            decline("the script keeps a parameter's `.data` and assigns another. Clone the first")
        if (value.shape, value.dtype) != (target.shape, target.dtype):
            decline("the script gives a sharded tensor another shape or type")
        self._full_tensors.forget(target)  # Views keep the old values.
        whole = self._full_tensors.get(target)
        whole.tensor.detach().copy_(value.detach())
        self._full_tensors.hold(whole)

    def _set_gradient(self, target: Any, value: torch.Tensor | None) -> None:
        if value is not None and value is target.grad:
            return
        if private.is_sharded(value):
            value = self._full_tensors.get(value).tensor.detach().clone()
        if target not in self._full_tensors:
            target.grad = value
        elif value is None:
            self._full_tensors.forget_gradient(target)
            target.grad = None
        else:
            with self._sharder.together("assigns a gradient"):
                own = self._full_tensors.own_slice(value, target)
                own = own.clone(memory_format=torch.contiguous_format)
                target.grad = private.sharded_like(own, target)


def _attribute(function: Any) -> str | None:
    if getattr(function, "__name__", "") in ("__get__", "__set__", "__delete__"):
        return getattr(function.__self__, "__name__", "?")
    return None
