"""Compares two runs of a model on one input: their outputs, and what each leaves on the model."""

from typing import Any

import torch
from torch import nn

from ...probes.runtime.tensors import tensors_in
from . import private

Attributes = dict[tuple[str, int], tuple[Any, int]]

# Kernels round differently for other batch sizes, most of all with TF32 and in half precision.
_TOLERANCE, _LOW_PRECISION_TOLERANCE = 1e-4, 3e-2
_OF_ANY_MODULE = frozenset(vars(nn.Module()))


def close_to(expected: list[torch.Tensor], output: object, device: torch.device) -> bool:
    rough = device.type != "cpu" or torch.is_autocast_enabled(device.type)
    for one, other in zip(expected, tensors_in(output), strict=True):
        if one.shape != other.shape:
            return False
        if one.is_floating_point():
            tolerance = _LOW_PRECISION_TOLERANCE if rough or one.itemsize < 4 else _TOLERANCE
            one, other = (each.float().nan_to_num(0, 0, 0) for each in (one, other))
            if torch.dist(one, other) > tolerance * torch.linalg.vector_norm(one):
                return False
    return True


@torch.no_grad()
def changed_attribute(model: nn.Module, before: Attributes) -> str | None:
    device = next(model.parameters()).device
    for name, now in attributes_of(model).items():
        if name not in before or not _same(*before[name], *now, device):
            return name[0]
    return None


def attributes_of(model: nn.Module) -> Attributes:
    """The numbers and tensors that the modules hold, with each tensor's version."""
    found: Attributes = {}
    for path, module in model.named_modules():
        own = {name: value for name, value in vars(module).items() if name not in _OF_ANY_MODULE}
        for name, held in (own | dict(module.named_buffers(recurse=False))).items():
            for index, leaf in enumerate(private.flatten(held)[0]):
                if isinstance(leaf, int | float | torch.Tensor):
                    version = private.version_of(leaf) if isinstance(leaf, torch.Tensor) else 0
                    found[f"{path}.{name}".lstrip("."), index] = leaf, version
    return found


def _same(old: Any, old_version: int, new: Any, version: int, device: torch.device) -> bool:
    if old is new:
        return old_version == version
    if isinstance(old, torch.Tensor) and isinstance(new, torch.Tensor):
        if _is_freed(old) or _is_freed(new):
            return True
        return close_to([old], new, device) and (old.is_floating_point() or torch.equal(old, new))
    return repr(old) == repr(new)


def _is_freed(tensor: torch.Tensor) -> bool:
    """FSDP leaves views of weights whose memory it has released."""
    plain = type(tensor) is torch.Tensor and tensor.layout == torch.strided
    return plain and tensor.numel() > 0 and tensor.untyped_storage().size() == 0
