"""A few dozen numbers that stand for a tensor of any size.

The tensor is read as a matrix `X`, and its sketch is `A.T @ X @ B`, where each row of `A` and `B`
is a hash of a global index. So the sketches of shards add up to the sketch of the whole, and the
distance between two sketches estimates the distance between the tensors.
"""

import functools
import math
from typing import Any

import torch

from . import private
from .format import SIDE, pack, unpack

# Elements converted to float64 at a time, and rows or columns projected at a time.
_BLOCK = 1 << 22
_EDGE = 1 << 14
_MASK = (1 << 32) - 1

Shape = tuple[int, ...]


def sketch(tensor: torch.Tensor, scale: float = 1.0) -> tuple[str, str]:
    """Which part of the tensor this rank holds, and the packed sketch of that part."""
    with torch.no_grad():
        local, offsets, part = locate(tensor.detach())
        if local.layout != torch.strided:
            local = local.to_dense()
        shape = tuple(tensor.shape)
        if local.is_complex():
            local, shape, offsets = torch.view_as_real(local), (*shape, 2), (*offsets, 0)
        *projections, squares = project(local, shape, offsets).tolist()
    return part, pack([*(value * scale for value in projections), squares * scale * scale])


def sketch_state(tensor: torch.Tensor) -> tuple[str, str]:
    """For a buffer, or what is saved. There an infinity is a value like any other, as in a mask."""
    found = sketch(tensor)
    if math.isfinite(unpack(found[1])[-1]) or tensor.layout != torch.strided:
        return found
    return sketch(tensor.nan_to_num(math.nan, 1.0, -1.0))


def locate(tensor: Any) -> tuple[torch.Tensor, Shape, str]:
    """This rank's data, where it starts, and a label that only its replicas share."""
    offsets, sizes = [0] * tensor.dim(), list(tensor.shape)
    if not hasattr(tensor, "device_mesh"):
        return tensor, tuple(offsets), ""
    mesh, part = tensor.device_mesh, []
    places = zip(tensor.placements, mesh.get_coordinate() or (), mesh.shape, strict=False)
    for placement, position, count in sorted(places, key=lambda p: private.is_strided(p[0])):
        if hasattr(placement, "dim"):
            size = sizes[placement.dim]
            chunk = -(-size // count)
            start = min(position * chunk, size)
            offsets[placement.dim] += start
            sizes[placement.dim] = min(chunk, size - start)
            part.append(position)
        elif placement.is_partial() and placement.reduce_op == "sum":
            part.append(position)
    return tensor.to_local(), tuple(offsets), ".".join(map(str, part))


def project(local: torch.Tensor, shape: Shape, offsets: Shape) -> torch.Tensor:
    """The projections and the sum of squares of a block at `offsets` in a tensor of `shape`."""
    # In float64, which neither autocast nor TF32 touches, and which keeps a weight's last bit.
    total = torch.zeros(SIDE * SIDE + 1, dtype=torch.float64, device=local.device)
    if not local.numel() or local.is_meta:
        return torch.zeros_like(total, device="cpu")
    if not shape:
        local, shape, offsets = local.reshape(1), (1,), (0,)
    columns = local.numel() // len(local)
    height = max(1, min(_EDGE, _BLOCK // columns))
    tail = (tuple(local.shape[1:]), shape[1:], offsets[1:], local.device)
    for top in range(0, len(local), height):
        rows = local[top : top + height].reshape(-1, columns)
        left = _basis(0, offsets[0] + top, len(rows), shape[:1], shape[:1], (0,), local.device)
        for first in range(0, columns, _EDGE):
            block = rows[:, first : first + _EDGE].double()
            right = _basis(1, first, block.shape[1], *tail)
            total[:-1] += (left.T @ block @ right).flatten()
            total[-1] += torch.linalg.vector_norm(block).square()
    return total


@functools.lru_cache(maxsize=64)
def _basis(
    side: int,
    first: int,
    count: int,
    sizes: Shape,
    shape: Shape,
    offsets: Shape,
    device: torch.device,
) -> torch.Tensor:
    """Unit vectors for `count` flat positions in a block of `sizes`, by their global index."""
    position = torch.arange(first, first + count, device=device)
    index = torch.zeros_like(position)
    for dim, offset in enumerate(offsets):
        along = position // math.prod(sizes[dim + 1 :]) % sizes[dim]
        index += (along + offset) * math.prod(shape[dim + 1 :])
    lanes = torch.arange(SIDE, device=device)
    vectors = scatter((index[:, None] * 2 + side) * SIDE + lanes)
    normalised: torch.Tensor = vectors / vectors.norm(dim=1, keepdim=True)
    return normalised


def scatter(index: torch.Tensor) -> torch.Tensor:
    """A number in (-1, 1) for each index, that looks random and draws on no generator."""
    mixed = (index + (index >> 32) + 0x9E3779B9) & _MASK
    for multiplier in (0x21F0AAAD, 0x735A2D97):  # Under 2**31, so that int64 never overflows.
        mixed = ((mixed ^ (mixed >> 15)) * multiplier) & _MASK
    return ((mixed ^ (mixed >> 15)).double() + 0.5) / (1 << 31) - 1
