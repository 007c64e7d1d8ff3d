"""Loads samples on the side, and finds how long they are."""

import contextlib
import copy
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import Dataset

from ...probes.runtime.generators import draws_aside
from ..batch_splits import Extent


def stand_in(dataset: Any) -> Any:
    """A shallow copy, so that a file that it opens on first use is not inherited by workers."""
    if isinstance(dataset, list) and dataset and isinstance(dataset[0], Dataset):
        return list(map(stand_in, dataset))
    if not hasattr(dataset, "__dict__") or isinstance(dataset, torch.Tensor):
        return dataset
    # Not `copy.copy`, which a dataset that forwards unknown attributes sends into a loop.
    try:
        twin = object.__new__(type(dataset))
    except TypeError:
        return copy.copy(dataset)
    for name, value in vars(dataset).items():
        vars(twin)[name] = stand_in(value) if isinstance(value, Dataset | list) else value
    return twin


def load(dataset: Any, indices: Sequence[int]) -> list[Any]:
    with draws_aside():
        return [dataset[index] for index in indices]


def extent_of(sample: object) -> Extent:
    """That of its largest sequence: a tensor, an array, a list of numbers or a text."""
    return max(_extents(sample), key=lambda each: each.width, default=Extent(1, 1))


def _extents(value: object) -> Iterator[Extent]:
    listed = isinstance(value, list | tuple) and value and isinstance(value[0], int | float)
    if isinstance(value, str | bytes):
        yield Extent(len(value), len(value))
    elif isinstance(value, torch.Tensor | np.ndarray) and value.ndim:
        with contextlib.suppress(TypeError):
            yield _without_padding(torch.as_tensor(value))
    elif listed and all(isinstance(each, int | float) for each in value):  # type: ignore[attr-defined]
        yield _without_padding(torch.tensor(value))
    elif isinstance(value, Mapping | list | tuple):
        for child in value.values() if isinstance(value, Mapping) else value:
            yield from _extents(child)


def _without_padding(sequence: torch.Tensor) -> Extent:
    """Padding is a run of one token at either end, or of rows of zeros."""
    size = sequence.numel()
    if not size or sequence.layout != torch.strided:
        return Extent(size, size)
    rows = sequence.reshape(len(sequence), -1)
    pads: list[Any] = [0] if rows.is_floating_point() else [rows[0], rows[-1]]
    real = len(rows)
    for pad in pads:
        if len(places := (rows != pad).any(1).nonzero()):
            real = min(real, int(places[-1] - places[0]) + 1)
    # One token at an end is no run.
    return Extent(size if real >= len(rows) - 1 else real * rows.shape[1], size)
