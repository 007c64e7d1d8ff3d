"""DDP communication hooks that send fewer bytes, on NCCL and on gloo. They need only torch."""

from typing import Any

import torch
import torch.distributed as dist
from torch.distributed import GradBucket  # type: ignore[attr-defined]
from torch.distributed.algorithms.ddp_comm_hooks import powerSGD_hook


def bf16_hook(group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """`model.register_comm_hook(None, bf16_hook)`. Torch's own refuses a build without NCCL."""
    gradients = bucket.buffer().div_(dist.get_world_size(group))
    dense = gradients.is_floating_point() and not gradients.is_sparse
    sent = gradients.bfloat16() if dense else gradients
    work: Any = dist.all_reduce(sent, group=group, async_op=True)
    reduced: torch.futures.Future[torch.Tensor] = work.get_future().then(
        lambda done: gradients.copy_(done.value()[0]) if dense else done.value()[0]
    )
    return reduced


def fp16_hook(group: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """`model.register_comm_hook(None, fp16_hook)`. In torch's own, an outlier becomes infinite.

    Ranks first agree on the bucket's largest value, and scale it into range by a power of two.
    """
    gradients = bucket.buffer()

    def all_reduce(tensor: torch.Tensor, op: Any = dist.ReduceOp.SUM) -> torch.futures.Future[Any]:
        work: Any = dist.all_reduce(tensor, op, group=group, async_op=True)
        future: torch.futures.Future[Any] = work.get_future()
        return future

    def send() -> torch.futures.Future[torch.Tensor]:
        scale = torch.exp2(torch.log2(peak / 2**15).ceil().clamp(min=0))
        sent = gradients.div_(scale * dist.get_world_size(group)).half()
        return all_reduce(sent).then(lambda done: gradients.copy_(done.value()[0]).mul_(scale))

    if gradients.is_sparse or not gradients.is_floating_point():
        return all_reduce(gradients.div_(dist.get_world_size(group))).then(lambda f: f.value()[0])
    # What is not finite stays so, since a GradScaler looks for that.
    peak = torch.stack(torch.aminmax(gradients)).abs().max().float().nan_to_num(0, 0)
    agreed = all_reduce(peak, dist.ReduceOp.MAX)
    if gradients.is_cuda and "nccl" in dist.get_backend(group):
        # NCCL runs callbacks at once, on a side stream. Neither the host nor backward waits.
        return agreed.then(lambda _: send().wait())
    agreed.wait()  # On gloo, the all-reduces of several buckets would interleave and hang.
    return send()


def power_sgd_hook(state: Any, bucket: GradBucket) -> torch.futures.Future[torch.Tensor]:
    """Takes a `PowerSGDState`. On gloo, torch's own hook hangs or aborts with several buckets."""
    gradients = bucket.buffer()
    if (start := state.q_memory_dict.get(bucket.index())) is not None:
        # An overflow, whose update a GradScaler skips, would be carried into all later ones.
        state.error_dict[bucket.index()].nan_to_num_(0, 0, 0)
        generator = torch.Generator(start.device).manual_seed(0)
        fresh = torch.empty_like(start).normal_(generator=generator)
        torch.where(start.isfinite(), start, fresh, out=start)
    # The hook seeds every generator, and puts only the CPU's back.
    with torch.random.fork_rng([gradients.device] if gradients.is_cuda else []):
        reduced = powerSGD_hook.powerSGD_hook(state, bucket)
    if not gradients.is_cuda or "nccl" not in dist.get_backend(state.process_group):
        reduced.wait()
    return reduced
