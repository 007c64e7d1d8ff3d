"""Every use of torch's private API by sharding.

`tests/knobs/sharding/test_private.py` fails when torch moves one of them.
"""

from collections.abc import Callable, Iterator
from types import SimpleNamespace
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel

CONVERT = "_apply"
UNSCALE = "_unscale_grads_"
TOTAL_NORM, CLIP_WITH_NORM = "_get_total_norm", "_clip_grads_with_norm_"
PRE_BACKWARD, GATHER, REDUCE = "_pre_backward", "unshard", "post_backward"
ADD_STATE_DICT_HOOKS = "_register_state_dict_hooks"
FORWARD_HOOKS = ("_forward_pre_hooks", "_forward_hooks")
HOOK_FLAGS = ("_forward_pre_hooks_with_kwargs",)

_BROADCAST_BYTES = 32 << 20

# A context in which tensor subclasses do not see the functions that are called on them.
unguarded: Any = torch._C.DisableTorchFunctionSubclass


class NoReducer:
    """Stands for DDP's reducer and its logger, so that DDP does all that it does but reduce."""

    def _nothing(self, *args: object) -> None:
        return

    prepare_for_forward = prepare_for_backward = set_runtime_stats_and_log = _nothing
    _rebuild_buckets = _delay_all_reduce = _set_static_graph = _check_reducer_finalized = _nothing
    _set_ddp_runtime_logging_sample_rate = set_error_and_log = _nothing

    def _get_ddp_logging_data(self) -> SimpleNamespace:
        return SimpleNamespace(strs_map={}, ints_map={})


def remove_reducer(model: Any) -> None:
    model.reducer = model.logger = NoReducer()


def sync_buffers(model: Any) -> None:
    """Do now what the wrapper would as its next forward pass begins."""
    if model._check_sync_bufs_pre_fwd():
        model._sync_buffers()
        model.require_forward_param_sync = False


def managed_parameters(model: DistributedDataParallel) -> list[nn.Parameter]:
    """Without those that the script has told DDP to ignore."""
    return model._module_parameters


def broadcast(tensors: list[torch.Tensor], source: int, group: Any) -> None:
    dist._broadcast_coalesced(group, tensors, _BROADCAST_BYTES, source)  # type: ignore[attr-defined]


def slots(module: nn.Module) -> dict[str, Any]:
    return module._parameters


def has_hooks(parameter: Any) -> bool:
    hooks = parameter._backward_hooks or parameter._post_accumulate_grad_hooks
    return bool(hooks or hasattr(parameter, "_in_backward_optimizers"))


def mark_as_parameter(tensor: Any) -> None:
    """`isinstance(tensor, nn.Parameter)` holds from now on, whatever its class."""
    tensor._is_param = True


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def has_storage(tensor: torch.Tensor) -> bool:
    return bool(torch._C._has_storage(tensor)) and not tensor.is_nested


def storage_id(tensor: torch.Tensor) -> int:
    """Unlike the address of its data, this tells empty storages apart."""
    return int(tensor.untyped_storage()._cdata)


def is_sharded(value: object) -> bool:
    return hasattr(type(value), "_local_tensor")


def is_any_shard(parameter: object) -> bool:
    """Also what FSDP1 has flattened, and what tensor parallelism has unwrapped for DDP."""
    return is_sharded(parameter) or any(
        hasattr(parameter, mark) for mark in ("_fsdp_flattened", "_st_info")
    )


def shard_of(value: Any) -> Any:
    """The part of a DTensor that this rank holds. Anything else is returned as it is."""
    return value._local_tensor if is_sharded(value) else value


def sharded_like(shard: torch.Tensor, parameter: Any) -> torch.Tensor:
    from torch.distributed.tensor import DTensor

    mesh, placements = parameter.device_mesh, parameter.placements
    made = DTensor.from_local(
        shard, mesh, placements, shape=parameter.shape, stride=parameter.stride()
    )
    made._local_tensor = shard  # Instead of a view of it.
    return made


def fsdp_classes() -> tuple[type, type]:
    """What FSDP keeps for each module, and for each group of parameters."""
    from torch.distributed.fsdp._fully_shard import _fsdp_param_group, _fsdp_state

    return _fsdp_state.FSDPState, _fsdp_param_group.FSDPParamGroup


def describe(group: Any) -> str:
    return f"`{group._module_fqn}`" if group._module_fqn else "the model"


def have_gradients(group: Any) -> list[bool]:
    """Of a group's parameters, those whose gradients FSDP is about to reduce."""
    gathered = (getattr(each, "_unsharded_param", None) for each in group.fsdp_params)
    return [each is not None and each.grad is not None for each in gathered]


class Unit:
    """What FSDP keeps for a module that `fully_shard` has just been given."""

    def __init__(self, module: Any) -> None:
        self.state = state = module._get_fsdp_state()
        groups = getattr(state, "_fsdp_param_groups", None) or [state._fsdp_param_group]
        self._groups = [group for group in groups if group is not None]
        for parameter in self._parameters():
            parameter._post_load_hook_handle.remove()

    def wrap_hooks(self, wrap: Callable[[Any, bool], Any]) -> Iterator[int]:
        """Replace the hooks that run before and after the module's forward. Yield their keys."""
        before, after = self.state._pre_forward_hook_handle, self.state._post_forward_hook_handle
        for handle in (before, after):
            hooks = handle.hooks_dict_ref()
            hooks[handle.id] = wrap(hooks[handle.id], handle is after)
            yield handle.id

    def show(self, gathered: bool) -> None:
        """Where FSDP has gathered parameters, put those or their shards on the modules."""
        for group in self._groups:
            if group.is_unsharded:
                for each in group.fsdp_params:
                    each._setattr_on_modules(
                        each.unsharded_param if gathered else each.sharded_param
                    )

    def gathered(self) -> list[tuple[torch.Tensor, Any]]:
        """Each parameter that is whole just now, with its sharded self."""
        whole = (each for group in self._groups if group.is_unsharded for each in group.fsdp_params)
        return [(each.unsharded_param, each.sharded_param) for each in whole]

    def has_unreduced_gradients(self) -> bool:
        return any(any(have_gradients(group)) for group in self._groups)

    def reshard(self) -> None:
        for group in self._groups:
            group._to_sharded()

    def _parameters(self) -> list[Any]:
        return [parameter for group in self._groups for parameter in group.fsdp_params]
