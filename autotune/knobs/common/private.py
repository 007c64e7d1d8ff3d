"""Every use of torch's private API by the knobs.

The tests in `tests/knobs/` fail when torch moves one of them.
"""

import contextlib
import time
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import overrides
from torch.nn.parallel import DistributedDataParallel
from torch.utils import _pytree
from torch.utils.data import DataLoader, _utils

from ...probes.runtime.patching import Function
from ...probes.runtime.private import BatchNorm as BatchNorm
from ...probes.runtime.private import MapFetcher, RankIterator, WorkerIterator
from ...remedies.private import version_of as version_of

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


def batches_ahead(iterator: Any) -> int:
    """Those that its workers have been sent, and that the script has not yet been given."""
    return len(getattr(iterator, "_task_info", ()))


def index_sampler(loader: DataLoader[Any]) -> Any:
    return loader._index_sampler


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


def has_finished_reduction(model: DistributedDataParallel) -> bool:
    try:
        model._check_reducer_finalized()
    except RuntimeError:
        return False
    return True


def will_rebuild_buckets(model: DistributedDataParallel) -> bool:
    """Under `join`, the ranks that have run out of data do so in an order of their own."""
    fixed = model.static_graph or not model.find_unused_parameters
    return fixed and not (model._has_rebuilt_buckets or is_joining(model))


def rebuild_buckets(model: DistributedDataParallel) -> None:
    """If that is due. It is a collective."""
    if has_finished_reduction(model):
        model._has_rebuilt_buckets = bool(model.reducer._rebuild_buckets())


class _NoGradient(torch.autograd.Function):
    @staticmethod
    def forward(context: Any, parameter: torch.Tensor) -> torch.Tensor:
        return parameter.new_zeros(())

    @staticmethod
    def backward(context: Any, *gradients: Any) -> None:
        return None


def finish_reduction(parameters: list[torch.Tensor]) -> None:
    """Have the reducer take those that the last backward pass did not reach, as they are."""
    for parameter in parameters:
        # The script's own hooks expect a gradient.
        hooks: Any = parameter._backward_hooks or {}
        kept = dict(hooks)
        hooks.clear()
        try:
            with needing_gradients([parameter]), torch.enable_grad():
                root = _NoGradient.apply(parameter)  # type: ignore[no-untyped-call]
                torch.autograd.graph._engine_run_backward(
                    (root,), (root.detach(),), False, False, (), True, True
                )
        except RuntimeError as error:
            if "ready only once" not in str(error):
                raise
        finally:
            hooks.update(kept)


def drop_reducer(model: DistributedDataParallel) -> None:
    """Its buckets go before the next one's come, or there would be two copies of the gradients."""
    model._remove_autograd_hooks()
    del model.reducer
    model.logger = None


def build_reducer(
    model: DistributedDataParallel,
    parameters: list[torch.Tensor],
    sparse: list[bool],
    names: dict[int, str],
) -> None:
    drop_reducer(model)
    with needing_gradients(parameters):
        model._ddp_init_helper(parameters, sparse, names, model.static_graph)
    model._has_rebuilt_buckets = False
    if model.static_graph:
        model.static_graph = False
        model._set_static_graph()


@contextlib.contextmanager
def needing_gradients(parameters: list[torch.Tensor]) -> Iterator[None]:
    """A frozen parameter has no node for the reducer to hook."""
    frozen = [parameter.requires_grad_() for parameter in parameters if not parameter.requires_grad]
    try:
        yield
    finally:
        for parameter in frozen:
            parameter.requires_grad_(False)


def innermost_saved_tensor_hooks() -> Any:
    """The pack hook and the unpack hook."""
    return torch._C._autograd._top_saved_tensors_default_hooks(True)


def copies(tensors: list[torch.Tensor]) -> list[torch.Tensor]:
    """In few kernels. Not for booleans."""
    return list(torch._foreach_mul([each.detach() for each in tensors], 1)) if tensors else []


def tensors_on_storage(tensor: torch.Tensor) -> int:
    """How many share its memory, with itself."""
    storage = tensor.untyped_storage()
    return int(torch._C._storage_Use_Count(storage._cdata)) - 1


def version_counter_of(tensor: torch.Tensor) -> torch.Tensor:
    """An empty tensor whose version goes up with this one's."""
    counter = tensor.detach()
    counter.data = tensor.new_empty(0)
    return counter


def is_view(tensor: torch.Tensor) -> bool:
    return tensor._base is not None


def frame_compiler() -> type:
    """Dynamo calls one of these for each frame that it has no code for."""
    from torch._dynamo.convert_frame import ConvertFrame

    return ConvertFrame


def eager_where_compiling_fails() -> Any:
    """A context."""
    from torch._dynamo import config

    return config.patch(suppress_errors=True)


def compile_backward_with_forward() -> None:
    """Or a failure to compile would come in the middle of a backward pass."""
    from torch._functorch import config

    if hasattr(config, "force_non_lazy_backward_lowering"):
        config.force_non_lazy_backward_lowering = True


def listed_comm_hooks(model: DistributedDataParallel) -> list[Any]:
    """The list that is pickled with the model. The reducer has its own reference to each hook."""
    return model._comm_hooks


def is_stock(iterator: object) -> bool:
    return type(iterator) in (RankIterator, WorkerIterator)


def set_collate(iterator: Any, collate: Function) -> None:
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


def has_storage(tensor: torch.Tensor) -> bool:
    """One inside `vmap` has none."""
    return torch._C._has_storage(tensor)


def when_cuda_starts(callback: Callable[[], None]) -> None:
    """Which may be now, or never."""
    torch.cuda._lazy_call(callback)


def set_allocator_options(options: str) -> None:
    """As PYTORCH_CUDA_ALLOC_CONF has them. They hold for the segments that are yet to be made."""
    older = torch.cuda.memory._set_allocator_settings
    getattr(torch._C, "_accelerator_setAllocatorSettings", older)(options)
