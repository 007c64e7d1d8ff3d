"""Averages gradients after their backward pass, as DDP would have done during it."""

from collections.abc import Iterator, Sequence

import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

from . import private

_BUCKET_BYTES = 25 << 20


def average_gradients(model: DistributedDataParallel) -> None:
    average(private.reduced_parameters(model), model.process_group)
    private.forget_used_parameters(model)


def drop_unused_gradients(
    model: DistributedDataParallel, parameters: list[torch.Tensor], missed: list[torch.Tensor]
) -> None:
    """A reducer leaves zeros for what all ranks have missed, and an optimizer would step those."""
    own = {id(parameter) for parameter in missed}
    used = [id(parameter) not in own for parameter in parameters]
    counts = _count(used, model.device, model.process_group)
    for parameter, count in zip(parameters, counts, strict=True):
        if not count:
            parameter.grad = None


def _count(flags: list[bool], device: torch.device, group: dist.ProcessGroup) -> list[int]:
    counts = torch.tensor(flags, dtype=torch.int32).to(device)
    dist.all_reduce(counts, group=group)
    return counts.tolist()


@torch.no_grad()
def average(parameters: Sequence[torch.Tensor], group: dist.ProcessGroup) -> None:
    # A parameter that no rank has used keeps having no gradient.
    used = _count([p.grad is not None for p in parameters], parameters[0].device, group)
    dense = []
    for parameter, count in zip(parameters, used, strict=True):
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
