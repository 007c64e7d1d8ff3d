"""Averages gradients after their backward pass, as DDP would have done during it."""

from collections.abc import Iterator
from datetime import timedelta

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from ..probes.runtime.private import default_store
from ..probes.runtime.ranks import own_keys
from . import private

PATIENCE = timedelta(seconds=30)
_BUCKET_BYTES = 25 << 20


def meet(model: DistributedDataParallel, position: str, wait: bool) -> bool:
    """Say that this rank is about to average here. With `wait`, return whether all others are.

    A collective that only some ranks enter would hang, or pair with another of the script's.
    """
    ranks = dist.get_process_group_ranks(model.process_group)
    store = own_keys(f"late_sync/{ranks[0]}/{position}", default_store())
    if store.add("arrived", 1) == len(ranks):
        store.set("all", "")
    elif wait:
        try:
            store.wait(["all"], PATIENCE)
        except RuntimeError:
            return False
    return True


@torch.no_grad()
def average_gradients(model: DistributedDataParallel) -> None:
    group, parameters = model.process_group, private.reduced_parameters(model)
    # A parameter that no rank has used keeps having no gradient.
    used = torch.tensor([p.grad is not None for p in parameters], dtype=torch.int32)
    used = used.to(parameters[0].device)
    dist.all_reduce(used, group=group)
    dense = []
    for parameter, count in zip(parameters, used.tolist(), strict=True):
        if not count:
            continue
        if parameter.grad is None:
            parameter.grad = torch.zeros_like(parameter)
        if parameter.grad.is_sparse:
            dist.all_reduce(parameter.grad.div_(group.size()), group=group)
        else:
            dense.append(parameter.grad)
    for bucket in _buckets(dense):
        flat = torch.cat([gradient.reshape(-1) for gradient in bucket]).div_(group.size())
        dist.all_reduce(flat, group=group)
        for gradient, part in zip(bucket, flat.split([g.numel() for g in bucket]), strict=True):
            gradient.copy_(part.view(gradient.shape))
    private.forget_used_parameters(model)


def _buckets(gradients: list[torch.Tensor]) -> Iterator[list[torch.Tensor]]:
    bucket: list[torch.Tensor] = []
    filled = 0
    for gradient in gradients:
        alike = not bucket or (bucket[0].dtype, bucket[0].device) == (
            gradient.dtype,
            gradient.device,
        )
        if filled >= _BUCKET_BYTES or not alike:
            yield bucket
            bucket, filled = [], 0
        bucket.append(gradient)
        filled += gradient.nbytes
    if bucket:
        yield bucket
