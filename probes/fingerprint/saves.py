"""What is in a checkpoint."""

from collections.abc import Iterator, Mapping

import torch

from .format import Save
from .sketch import sketch_state

_DEPTH = 8


def describe_save(saved: object, update: int) -> Save:
    save = Save(update, {}, {})
    for path, tensor in _tensors(saved, "", _DEPTH):
        shard = "a shard of " if hasattr(tensor, "device_mesh") else ""
        save.shapes[path] = f"{shard}{list(tensor.shape)}"
        # Reading a subclass may start a collective.
        plain = type(tensor) in (torch.Tensor, torch.nn.Parameter)
        if plain and tensor.is_floating_point() and tensor.layout == torch.strided:
            save.values[path] = sketch_state(tensor)
    return save


def _tensors(value: object, path: str, depth: int) -> Iterator[tuple[str, torch.Tensor]]:
    if isinstance(value, torch.Tensor):
        if not value.is_nested:
            yield path, value
    elif depth and isinstance(value, Mapping | list | tuple):
        for key, child in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _tensors(child, f"{path}/{key}" if path else str(key), depth - 1)
