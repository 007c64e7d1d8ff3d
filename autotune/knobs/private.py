"""Every use of torch's private API by the knobs.

The tests in `tests/knobs/` fail when torch moves one of them.
"""

import time
from collections.abc import Callable
from typing import Any

import torch
from torch import overrides
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import DataLoader, _utils, dataloader

from ..probes.runtime.private import RESET_ITERATOR as RESET_ITERATOR
from ..remedies.private import version_of as version_of

WorkerIterator = dataloader._MultiProcessingDataLoaderIter
RankIterator = dataloader._SingleProcessDataLoaderIter
MapFetcher, StreamFetcher = _utils.fetch._MapDatasetFetcher, _utils.fetch._IterableDatasetFetcher
NEXT_DATA = "_next_data"
# Gets each of the workers' batches as it is handed out.
RECEIVED = "_process_data"
REGISTER_BUILTIN_HOOK = "_register_builtin_comm_hook"

BatchNorm = torch.nn.modules.batchnorm._BatchNorm
flatten = _pytree.tree_flatten
unflatten = _pytree.tree_unflatten
GRAD: Any = vars(torch._C.TensorBase)["grad"]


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


def fetcher_of(iterator: Any) -> Any:
    """None if its workers do the fetching."""
    return getattr(iterator, "_dataset_fetcher", None)


def end_workers(iterator: Any) -> None:
    iterator._shutdown_workers()


def wait_for_workers(iterator: Any, done: Callable[[], bool]) -> None:
    """Or until one has died, which the next fetch then reports."""
    while not done() and all(worker.is_alive() for worker in iterator._workers):
        time.sleep(0.002)


def ask_workers(iterator: Any, indices: object) -> None:
    """Have each worker of an idle iterator fetch these, and drop what it sends."""
    for queue in iterator._index_queues:
        queue.put((-1, indices))
    for _ in iterator._index_queues:
        iterator._get_data()


def on_reading_worker_info(field: str, callback: Callable[[], None]) -> None:
    """In a worker, call back when that field of `get_worker_info()` is read."""
    info = _utils.worker._worker_info

    class Noticing:
        def __getattr__(self, name: str) -> Any:
            if name == field:
                callback()
            return getattr(info, name)

    vars(_utils.worker)["_worker_info"] = Noticing()


def replace_workers(iterator: Any) -> Callable[[Any], Any]:
    """End its workers, and return what loads a batch of indices in this process."""
    end_workers(iterator)
    fetcher = MapFetcher(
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


def is_stock(iterator: object) -> bool:
    return type(iterator) in (RankIterator, WorkerIterator)


def set_collate(iterator: Any, collate: Callable[..., Any]) -> None:
    """After the base class's `__init__`, and before fetchers or workers are made."""
    iterator._collate_fn = collate


def batch_sampler_of(iterator: Any) -> Any:
    return iterator._index_sampler


def draw_from(iterator: Any, batches: Any, current: Any) -> None:
    iterator._index_sampler, iterator._sampler_iter = batches, current


def current_pass(iterator: Any) -> Any:
    return iterator._sampler_iter


def remove_mode(mode: Any) -> None:
    """Wherever it is: the script may have entered a mode of its own since, as `torch.device`."""
    modes = overrides._get_current_function_mode_stack()
    if mode in modes:
        for _ in modes:
            overrides._pop_mode()
        for other in modes:
            if other is not mode:
                overrides._push_mode(other)
