"""Every use of torch's private API by the runtime and the probes.

`seams.py` names the private methods that are patched. The tests in `tests/probes/`
fail when torch moves one of them.
"""

import contextlib
import json
from collections import OrderedDict
from collections.abc import Callable, Iterable, Iterator
from types import CodeType, FrameType
from typing import Any, TypeVar, cast

import torch
import torch.distributed as dist
from torch.compiler import is_dynamo_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.overrides import TorchFunctionMode
from torch.utils._device import DeviceContext
from torch.utils.data import dataloader
from torch.utils.data._utils import fetch

Function = TypeVar("Function", bound=Callable[..., Any])

FakeTensor = torch._subclasses.FakeTensor
BatchNorm = torch.nn.modules.batchnorm._BatchNorm
LoaderIterator = dataloader._BaseDataLoaderIter
WorkerIterator = dataloader._MultiProcessingDataLoaderIter
RankIterator = dataloader._SingleProcessDataLoaderIter
_STOCK_ITERATORS = (RankIterator, WorkerIterator)
MapFetcher, StreamFetcher = fetch._MapDatasetFetcher, fetch._IterableDatasetFetcher
NEXT_INDEX, MODULE_CALL, FETCH_MODULE = "_next_index", "_call_impl", fetch.__name__
# Every profiler that is about to record goes through this method of `autograd.profiler.profile`.
PREPARE_TRACE = "_prepare_trace"


def never_compiled(function: Function) -> Function:
    """Hide a function and all that it calls from torch.compile, without importing Dynamo yet."""
    return cast(Function, torch._compile._disable_dynamo(function))


@contextlib.contextmanager
def collectives_outside_graphs() -> Iterator[None]:
    """Dynamo would swap each for a functional one, through which a gradient flows."""
    from torch._dynamo.variables.functions import CollectiveFunctionRewriteVariable

    rewriter: Any = CollectiveFunctionRewriteVariable
    own, rewriter.can_rewrite = vars(rewriter)["can_rewrite"], staticmethod(lambda function: False)
    try:
        yield
    finally:
        rewriter.can_rewrite = own


def skip_frames(code: CodeType, callees_too: bool = False) -> None:
    """Keep torch.compile from starting a graph in this code. That costs nothing per call."""
    frames = torch._C._dynamo.eval_frame
    actions = frames._FrameAction
    callees = actions.SKIP if callees_too else actions.DEFAULT
    frames.set_code_exec_strategy(code, frames._FrameExecStrategy(actions.SKIP, callees))


def step_hooks_code() -> CodeType:
    """The code that runs the hooks around every optimizer's `step`."""
    wrapper = torch.optim.Optimizer.profile_hook_step(lambda: None)
    return wrapper.__code__


def only_creates_state(optimizer: object, frame: FrameType | None) -> bool:
    """Whether this `step` is the one with which torch.distributed.checkpoint fills an empty state.

    It has zero gradients and a learning rate of 0, and comes before a load or a save.
    """
    if getattr(optimizer, "state", None):
        return False
    while frame is not None and frame.f_code.co_name != "_init_optim_state":
        frame = frame.f_back
    return frame is not None


def module_call(
    runtime: Any, outermost: Callable[..., Any], original: Callable[..., Any]
) -> Callable[..., Any]:
    """A `Module.__call__` that goes to `outermost` while the runtime expects a forward pass.

    Every inner module comes through here too, so for those it takes the place of torch's own.
    """
    stock = original is torch.nn.Module._wrapped_call_impl

    def call(module: Any, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            return original(module, *args, **kwargs)
        if runtime.expects_forward:
            return outermost(original, (module, *args), kwargs)
        if stock and module._compiled_call_impl is None:
            return module._call_impl(*args, **kwargs)
        return original(module, *args, **kwargs)

    return call


def running_ddp() -> DistributedDataParallel | None:
    """The DDP model whose `forward` is calling its module right now."""
    return DistributedDataParallel._active_ddp_module


def after_backward(callback: Callable[[], None]) -> None:
    """From inside a backward pass, run `callback` when its last gradient has been computed."""
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def in_backward() -> bool:
    """Whether autograd is running a pass on this thread, which on CUDA is not the caller's."""
    return torch._C._current_graph_task_id() != -1


def hooks_of(tensor: Any) -> dict[object, Any]:
    """Where `register_hook` keeps a tensor's hooks. Making its handle costs several times more."""
    if tensor._backward_hooks is None:
        tensor._backward_hooks = OrderedDict()
        if tensor.grad_fn is not None:
            tensor.grad_fn._register_hook_dict(tensor)
    hooks: dict[object, Any] = tensor._backward_hooks
    return hooks


def default_store() -> Any:
    return dist.distributed_c10d._get_default_store()


def unfinished_collectives() -> list[dict[str, Any]]:
    """From the flight recorders: NCCL has its own, and gloo uses the general one."""
    c10d, entries = torch._C._distributed_c10d, []
    for name in ("_dump_nccl_trace_json", "_dump_fr_trace_json"):
        if dump := getattr(c10d, name, None):
            entries += json.loads(dump(True, True)).get("entries", [])
    return [each for each in entries if not each["retired"] and each["state"] != "completed"]


def profiler_running() -> bool:
    return bool(torch._C._autograd._profiler_enabled())


def annotate(name: str) -> None:
    """A moment in the trace, for a tenth of what `record_function` costs."""
    with torch._C._profiler._RecordFunctionFast(name):
        pass


def add_mode(mode: TorchFunctionMode) -> None:
    """Beneath the script's modes, which pop the top as they end. A default device stays lowest."""
    modes = _take_modes()
    modes.insert(any(isinstance(each, DeviceContext) for each in modes[:1]), mode)
    for each in modes:
        torch._C._push_on_torch_function_stack(each)


def remove_mode(mode: TorchFunctionMode) -> None:
    for each in _take_modes():
        if each is not mode:
            torch._C._push_on_torch_function_stack(each)


def _take_modes() -> list[Any]:
    count = torch._C._len_torch_function_stack()
    return [torch._C._pop_torch_function_stack() for _ in range(count)][::-1]


def outside_dispatch_modes() -> contextlib.AbstractContextManager[object]:
    """No `TorchDispatchMode` sees the operators in here."""
    guard: contextlib.AbstractContextManager[object] = torch._C._DisableTorchDispatch()
    return guard


def checks_collectives() -> bool:
    """As `TORCH_DISTRIBUTED_DEBUG=DETAIL` has it, with a barrier before each."""
    c10d = torch._C._distributed_c10d
    return bool(c10d.get_debug_level() == c10d.DebugLevel.DETAIL)


def next_sequence_number() -> int:
    """Autograd numbers its nodes as they are made."""
    return int(torch._C._autograd._get_sequence_nr())


def node_of(tensor: torch.Tensor) -> Any:
    """A view's base's, since asking a view for its own may rebuild its history, or raise."""
    return (tensor if tensor._base is None else tensor._base).grad_fn


def sequence_number(node: Any) -> int:
    return int(node._sequence_nr())


def compilations() -> tuple[int, float]:
    """How many graphs torch.compile has built so far, and the seconds that took."""
    from torch._dynamo import utils

    graphs = utils.counters["stats"]["unique_graphs"]
    return graphs, sum(utils.compilation_time_metrics.get("_compile.compile_inner", ()))


def is_compiled(module: torch.nn.Module) -> bool:
    return hasattr(module, "_orig_mod") or module._compiled_call_impl is not None


def has_own_iterator(loader: object, iterator: object = None) -> bool:
    """Whether a subclass of DataLoader loads otherwise than torch. Some show that only in use."""
    stock = dataloader.DataLoader._get_iterator
    foreign = isinstance(iterator, LoaderIterator) and type(iterator) not in _STOCK_ITERATORS
    return foreign or getattr(type(loader), "_get_iterator", stock) is not stock


def workers_of(iterator: object) -> list[int]:
    return [worker.pid for worker in getattr(iterator, "_workers", ())]


def bucket_sizes(model: DistributedDataParallel) -> list[int]:
    """In bytes. DDP rebuilds its buckets at the second or third forward pass."""
    logged = model._get_ddp_logging_data()
    sizes = logged.get("rebuilt_bucket_sizes") or logged.get("bucket_sizes") or ""
    return [int(size) for size in str(sizes).split(",") if size.strip()]


def bucket_buffers_bytes(model: DistributedDataParallel) -> int:
    """What the reducer holds in C++, where a census of Python objects cannot see it."""
    return sum(bucket_sizes(model))


def replaces_reducer(model: DistributedDataParallel) -> bool:
    return not isinstance(getattr(model, "reducer", None), torch._C._distributed_c10d.Reducer)


def has_comm_hook(model: DistributedDataParallel) -> bool:
    return "comm_hook" in model._get_ddp_logging_data()


def local_tensors(tensor: torch.Tensor) -> Iterable[torch.Tensor]:
    """The plain tensors that hold a DTensor's or another wrapper's data on this rank."""
    flatten = getattr(tensor, "__tensor_flatten__", None)
    if flatten is None:
        return (tensor,)
    inner = (getattr(tensor, name) for name in flatten()[0])
    return [leaf for part in inner if torch.is_tensor(part) for leaf in local_tensors(part)]


def compile_seconds() -> float:
    """So far. With the backward graphs, which are compiled only as they first run."""
    from torch._dynamo.utils import calculate_time_spent

    return calculate_time_spent()["total_wall_time"]


def found_unused(model: DistributedDataParallel) -> bool:
    """Whether `find_unused_parameters` has been needed in any backward pass so far."""
    logged = model._get_ddp_logging_data()
    if logged.get("unused_parameter_size") or logged.get("can_set_static_graph") == 0:
        return True
    # DDP searches from the model's outputs. Its map also shows an output that the loss ignores.
    users = model.reducer._get_local_used_map()
    return bool((users < model.process_group.size()).any())
