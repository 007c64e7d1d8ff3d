"""Follows copies of the weights, such as an EMA, which may be saved without ever being called."""

import gc
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard

import torch

from ..runtime.tensors import is_symbolic, spread_values

_VALUES = 256
Values = tuple[float, ...]


@dataclass
class _Copy:
    # Where it is kept, since an update may put a new tensor there.
    holder: dict[Any, Any] | list[Any]
    key: Any
    weight: torch.Tensor
    first: Values


class WeightCopies:
    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._is_known = False

    def find(self, weights: Iterable[torch.Tensor]) -> None:
        """Before these weights are trained. A copy is known by its values."""
        trained = [each for each in weights if _is_plain(each) and each.requires_grad]
        by_values = {(each.shape, _values(each)): each for each in trained if each.dim() > 1}
        # Many a tensor holds only zeros, or ones.
        by_values = {key: each for key, each in by_values.items() if len(set(key[1])) > 1}
        if not by_values:
            return
        self._is_known = True
        shapes, own = {shape for shape, _ in by_values}, {each.data_ptr() for each in trained}
        found = {}
        for each in filter(_is_plain, gc.get_objects()):
            if each.shape in shapes and each.data_ptr() not in own:
                first = _values(each)
                if (each.shape, first) in by_values:
                    found[id(each)] = each, by_values[each.shape, first], first
        if not found:
            return  # Asking for the referrers of nothing would walk the heap again.
        for holder in gc.get_referrers(*(tensor for tensor, _, _ in found.values())):
            for key, value in _entries(holder):
                if id(value) in found:
                    self._copies.append(_Copy(holder, key, *found[id(value)][1:]))

    def pace(self) -> float | None:
        """How far they have moved, over how far their weights have. None for sharded weights."""
        own, weights = {}, {}
        for copy in self._copies:
            try:
                tensor = copy.holder[copy.key]
            except LookupError:
                continue
            if not (
                _is_plain(tensor) and _is_plain(copy.weight) and tensor.shape == copy.weight.shape
            ):
                continue
            # One that stays as it was, such as a reference model, may come or go.
            if moved := math.dist(_values(tensor), copy.first):
                own[tensor.data_ptr()] = moved
                weights[tensor.data_ptr()] = math.dist(_values(copy.weight), copy.first)
        pace = math.hypot(*own.values()) / (math.hypot(*weights.values()) or math.inf)
        return pace if self._is_known and math.isfinite(pace) else None


def _entries(holder: object) -> Iterator[tuple[Any, Any]]:
    if isinstance(holder, dict):
        yield from list(holder.items())
    elif isinstance(holder, list):
        yield from enumerate(holder)


def _is_plain(value: Any) -> TypeGuard[torch.Tensor]:
    """Reading a subclass may start a collective."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    if value.is_nested or not value.is_floating_point() or is_symbolic(value):
        return False
    try:
        # FSDP frees the storage of what it has gathered, and leaves the tensor.
        return bool(value.untyped_storage().nbytes() >= value.nbytes)
    except RuntimeError:
        return False  # It has none, as a sparse tensor or one inside `torch.func`.


def _values(tensor: torch.Tensor) -> Values:
    return tuple(spread_values(tensor, _VALUES))
