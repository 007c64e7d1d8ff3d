"""Finds the tensors in a batch, a model or an optimizer."""

import dataclasses
import zlib
from collections.abc import Iterable, Iterator, Mapping
from typing import Any

import numpy as np
import torch

from . import private


def tensors_in(value: object, depth: int = 6) -> Iterator[torch.Tensor]:
    if isinstance(value, torch.Tensor):
        yield value
    elif depth:
        children: Iterable[object] = ()
        if isinstance(value, Mapping):
            children = value.values()
        elif isinstance(value, list | tuple):
            children = value
        elif dataclasses.is_dataclass(value):
            children = (getattr(value, field.name, None) for field in dataclasses.fields(value))
        for child in children:
            yield from tensors_in(child, depth - 1)


def is_symbolic(value: object) -> bool:
    """Whether its first tensor has a shape and no values, as in a pass that only counts FLOPs."""
    first = next(tensors_in(value), None)
    return first is not None and (first.is_meta or isinstance(first, private.FakeTensor))


def leading_size(value: object) -> int | None:
    """The first dimension of the first tensor: by convention, the number of samples."""
    return next((len(tensor) for tensor in tensors_in(value) if tensor.dim()), None)


def largest_bytes(value: object) -> int:
    """Of a collective's arguments, this is the size of its message."""
    return max((each.numel() * each.element_size() for each in tensors_in(value)), default=0)


def spread_values(tensor: torch.Tensor, count: int) -> list[float]:
    """About so many of its values, evenly spaced. None of a sparse or nested tensor."""
    if tensor.layout != torch.strided or tensor.is_nested:
        return []
    tensor, step = tensor.detach(), max(1, tensor.numel() // count)
    if step == 1 or tensor.is_contiguous() or type(tensor) is not torch.Tensor:
        return tensor.reshape(-1)[::step].tolist()
    # Flattening would copy all of it.
    places = np.unravel_index(np.arange(0, tensor.numel(), step), tensor.shape)
    return tensor[tuple(map(torch.from_numpy, places))].tolist()


def spread_digest(tensor: torch.Tensor, count: int) -> int:
    """Of its shape and its `spread_values`. 0 without any."""
    values = spread_values(tensor, count)
    return zlib.crc32(repr((tensor.shape, values)).encode()) if values else 0


def parameters_of(optimizer: Any) -> list[torch.Tensor]:
    return [parameter for group in optimizer.param_groups for parameter in group["params"]]


def storages(tensors: Iterable[torch.Tensor], device: torch.device) -> dict[int, int]:
    """The size in bytes of each distinct storage that these tensors have on this rank's device."""
    found = {}
    for tensor in tensors:
        for local in private.local_tensors(tensor):
            try:
                if local.device == device and local.layout == torch.strided:
                    storage = local.untyped_storage()
                    found[storage.data_ptr()] = storage.nbytes()
            except RuntimeError:
                continue  # Fake, functional and undefined tensors have no memory.
    return found


def dtype_name(dtype: torch.dtype) -> str:
    return str(dtype).removeprefix("torch.")
