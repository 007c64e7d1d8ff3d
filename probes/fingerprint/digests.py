"""Tells a stream's samples apart by their contents, field by field."""

import pickle
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_64_intdigest

from .format import Sample

_SCALARS = (str, bytes, int, float, type(None))
_DEEPEST = 6


def digests_of(items: Any, batched: bool) -> list[Sample]:
    """`items` is a list of samples or, where the loader does not batch, one that may be a batch."""
    if batched:
        return [[*map(_digest, _fields(item))] for item in items]
    fields = list(_fields(items))
    count = next(filter(None, map(_rows, fields)), 1)
    columns = [
        [*map(_digest, each)] if _rows(each) == count else [_digest(each)] * count
        for each in fields
    ]
    return [list(row) for row in zip(*columns, strict=True)] or [[]]


def _fields(value: Any, depth: int = _DEEPEST) -> Iterator[Any]:
    if isinstance(value, Mapping) and depth:
        children = [value[key] for key in sorted(value, key=str)]
    elif isinstance(value, tuple | list) and depth and not _is_series(value):
        children = list(value)
    elif depth and hasattr(value, "__dict__") and not hasattr(value, "__array_interface__"):
        children = [] if torch.is_tensor(value) else list(vars(value).values())
    else:
        children = []
    for child in children:
        yield from _fields(child, depth - 1)
    if not children:
        yield value


def _is_series(values: Any) -> bool:
    """Such as token ids or a batch's keys, as against the fields of a sample."""
    return isinstance(values, list) and all(isinstance(each, _SCALARS) for each in values)


def _rows(field: Any) -> int:
    has_rows = isinstance(field, list) or (
        isinstance(field, torch.Tensor | np.ndarray) and field.ndim
    )
    return len(field) if has_rows else 0


def _digest(field: Any) -> int:
    if torch.is_tensor(field):
        flat = (
            field.detach().to_dense().cpu().flatten().clone(memory_format=torch.contiguous_format)
        )
        return xxh3_64_intdigest(flat.view(torch.uint8).numpy().data)
    if hasattr(field, "__array_interface__") and not (array := np.asarray(field)).dtype.hasobject:
        return xxh3_64_intdigest(array.tobytes())
    if isinstance(field, (*_SCALARS, list, np.ndarray)):
        return xxh3_64_intdigest(repr(np.asarray(field, object).tolist()).encode(errors="replace"))
    try:
        return xxh3_64_intdigest(pickle.dumps(field))
    except Exception:
        return 0
