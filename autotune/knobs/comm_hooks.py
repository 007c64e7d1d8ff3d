"""The DDP communication hooks that compress gradients, on NCCL and on gloo."""

from collections.abc import Callable
from typing import TYPE_CHECKING, Any, NoReturn

import torch
import torch.distributed as dist
from torch.futures import Future
from torch.nn.parallel import DistributedDataParallel

from ..errors import Declined
from ..probes.runtime.events import Runtime
from ..probes.runtime.private import has_comm_hook
from . import private
from .compression import OWN_HOOK, POWER_SGD_RANK, POWER_SGD_START, GradientCompression
from .models import require_by_first_update
from .precision import DTYPES
from .values import NO_DDP

# DDP checks a hook's annotations as it runs, and torch's type stubs lack the public name.
if TYPE_CHECKING:
    from torch._C._distributed_c10d import GradBucket
else:
    from torch.distributed import GradBucket

_KEY = GradientCompression.key


def compress_gradients(value: str, runtime: Runtime) -> None:
    register = DistributedDataParallel.register_comm_hook
    built = False

    def building(
        original: Callable[..., None], model: DistributedDataParallel, /, *args: Any, **kwargs: Any
    ) -> None:
        nonlocal built
        original(model, *args, **kwargs)
        if has_comm_hook(model):
            _refuse()
        if value == "powersgd":
            register(model, _power_sgd_state(model.process_group), _power_sgd)
        else:
            register(model, (model.process_group, getattr(torch, DTYPES[value])), _cast_and_reduce)
        private.listed_comm_hooks(model).clear()
        built = True

    runtime.patcher.wrap(DistributedDataParallel, "__init__", building)
    for name in ("register_comm_hook", private.REGISTER_BUILTIN_HOOK):
        runtime.patcher.wrap(DistributedDataParallel, name, _refuse)
    require_by_first_update(runtime, _KEY, lambda: built, NO_DDP)


def _refuse(*args: Any, **kwargs: Any) -> NoReturn:
    raise Declined(_KEY, OWN_HOOK)


def _cast_and_reduce(
    state: tuple[dist.ProcessGroup, torch.dtype], bucket: GradBucket
) -> Future[torch.Tensor]:
    """Torch's own bf16 hook refuses to run in a build without NCCL."""
    group, dtype = state
    gradients = bucket.buffer()
    # Divided first, so that the sum stays in range.
    sent = gradients.div_(group.size())
    if sent.is_floating_point() and not sent.is_sparse:
        sent = sent.to(dtype)

    def received(done: Future[list[torch.Tensor]]) -> torch.Tensor:
        total = done.value()[0]
        return total if sent is gradients else gradients.copy_(total)

    work: Any = dist.all_reduce(sent, group=group, async_op=True)
    future: Future[torch.Tensor] = work.get_future().then(received)
    return future


def _power_sgd_state(group: dist.ProcessGroup) -> Any:
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import PowerSGDState

    return PowerSGDState(group, POWER_SGD_RANK, start_powerSGD_iter=POWER_SGD_START)


def _power_sgd(state: Any, bucket: GradBucket) -> Future[torch.Tensor]:
    from torch.distributed.algorithms.ddp_comm_hooks.powerSGD_hook import powerSGD_hook

    gradients = bucket.buffer()
    if gradients.is_sparse:
        raise Declined(_KEY, "PowerSGD cannot compress sparse gradients")
    # The hook seeds every generator, and puts only the CPU's back.
    with torch.random.fork_rng([gradients.device] if gradients.is_cuda else []):
        future = powerSGD_hook(state, bucket)
    if not gradients.is_cuda or "nccl" not in dist.get_backend(state.process_group):
        # On gloo, the chained all-reduces of several buckets would start in any order, and hang.
        future.wait()
    return future
