"""Every use of torch's private API by the knobs.

`tests/knobs/test_private.py` fails when torch moves one of them.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import DataLoader, _utils, dataloader

WorkerIterator = dataloader._MultiProcessingDataLoaderIter
NEXT_DATA = "_next_data"
RESET_ITERATOR = "_reset"
REGISTER_BUILTIN_HOOK = "_register_builtin_comm_hook"

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
GRAD: Any = vars(torch._C.TensorBase)["grad"]


def version_of(tensor: torch.Tensor) -> int:
    """Goes up with every change in place."""
    return 0 if tensor.is_inference() else tensor._version


def compile_error() -> type[Exception]:
    """What torch.compile raises when it fails. Asking for it imports Dynamo."""
    from torch._dynamo.exc import TorchDynamoException

    return TorchDynamoException


def in_backward() -> bool:
    return torch._C._current_graph_task_id() != -1


def uncompiled(module: torch.nn.Module) -> torch.nn.Module:
    inner: torch.nn.Module = getattr(module, "_orig_mod", module)
    return inner


def scale(tensors: list[torch.Tensor], factor: float) -> None:
    if tensors:
        torch._foreach_mul_(tensors, factor)


def scale_and_check(tensors: list[torch.Tensor], factor: float) -> torch.Tensor:
    """Scale tensors of one device and type. Return, on the device, 1 if any was not finite."""
    found = torch.zeros((), device=tensors[0].device)
    torch._amp_foreach_non_finite_check_and_unscale_(tensors, found, torch.full_like(found, factor))
    return found


def sparse_values(tensor: torch.Tensor) -> torch.Tensor:
    return tensor._values()


def kept_iterator(loader: DataLoader[Any]) -> Any:
    """The iterator whose workers persist, once it has been started."""
    return loader._iterator


def forget_iterator(loader: DataLoader[Any]) -> None:
    loader._iterator = None


def is_idle(iterator: Any) -> bool:
    """Whether its workers are there, and the script has had all that they were sent."""
    return bool(iterator._rcvd_idx >= iterator._send_idx and not iterator._shutdown)


def replace_workers(iterator: Any) -> Callable[[Any], Any]:
    """End its workers, and return what loads a batch of indices in this process."""
    iterator._shutdown_workers()
    fetcher = _utils.fetch._MapDatasetFetcher(
        iterator._dataset, iterator._auto_collation, iterator._collate_fn, iterator._drop_last
    )
    if iterator._pin_memory:
        return lambda indices: _utils.pin_memory.pin_memory(fetcher.fetch(indices))
    return fetcher.fetch


def reset_keeping_indices(reset: Callable[[], None], iterator: Any) -> None:
    """Reset a new iterator without starting its sampler a second time."""
    sampler, iterator._index_sampler = iterator._index_sampler, iterator._sampler_iter
    try:
        reset()
    finally:
        iterator._index_sampler = sampler


def restart_sampler(iterator: Any) -> None:
    iterator._sampler_iter = iter(iterator._index_sampler)


def reduced_parameters(model: DistributedDataParallel) -> list[torch.nn.Parameter]:
    return [parameter for parameter in model._module_parameters if parameter.requires_grad]


def leave_out_of_ddp(model: torch.nn.Module, names: list[str]) -> None:
    """Call it before the wrap. DDP then neither broadcasts nor reduces these parameters."""
    already = getattr(model, "_ddp_params_and_buffers_to_ignore", ())
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, [*already, *names])


def is_joining(model: DistributedDataParallel) -> bool:
    return bool(model._join_config.enable)


def forget_used_parameters(model: DistributedDataParallel) -> None:
    """DDP notes which parameters took part until its next all-reduce, which ours stood in for."""
    if model.find_unused_parameters and not model.static_graph:
        model.reducer._reset_state()


def awaits_first_backward(model: DistributedDataParallel) -> bool:
    return model.static_graph and not model._static_graph_delay_allreduce_enqueued


def check_reduction_finished(model: DistributedDataParallel) -> None:
    model._check_reducer_finalized()


def listed_comm_hooks(model: DistributedDataParallel) -> list[Any]:
    """The list that is pickled with the model. The reducer has its own reference to each hook."""
    return model._comm_hooks
