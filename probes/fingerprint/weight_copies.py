"""Follows copies of the weights, such as an EMA, which may be saved without ever being called."""

import gc
import math
from collections.abc import Iterable
from dataclasses import dataclass
from weakref import ref

import torch

from ..runtime.tensors import is_symbolic, spread_values

_VALUES = 256


@dataclass
class _Copy:
    tensor: ref[torch.Tensor]
    weight: torch.Tensor
    first: tuple[float, ...]


class WeightCopies:
    def __init__(self) -> None:
        self._copies: list[_Copy] = []
        self._is_known = False

    def find(self, weights: Iterable[torch.Tensor]) -> None:
        """Before these weights are trained. A copy is known by its values, wherever it is kept."""
        trained = [each for each in weights if _is_plain(each) and each.requires_grad]
        by_values = {(each.shape, _values(each)): each for each in trained if each.dim() > 1}
        # Many a tensor holds only zeros, or ones.
        by_values = {key: each for key, each in by_values.items() if len(set(key[1])) > 1}
        if not by_values:
            return
        self._is_known = True
        shapes, seen = {shape for shape, _ in by_values}, {each.data_ptr() for each in trained}
        for each in filter(_is_plain, gc.get_objects()):
            if each.shape in shapes and each.data_ptr() not in seen:
                seen.add(each.data_ptr())
                if (key := (each.shape, _values(each))) in by_values:
                    self._copies.append(_Copy(ref(each), by_values[key], key[1]))

    def pace(self) -> float | None:
        """How far they have moved, over how far their weights have. None for sharded weights."""
        own, weights = [], []
        for copy in self._copies:
            tensor = copy.tensor()
            if tensor is None or tensor.shape != copy.weight.shape:
                continue
            # One that stays as it was, such as a reference model, may come or go.
            if moved := math.dist(_values(tensor), copy.first):
                own.append(moved)
                weights.append(math.dist(_values(copy.weight), copy.first))
        pace = math.hypot(*own) / (math.hypot(*weights) or math.inf)
        return pace if self._is_known and math.isfinite(pace) else None


def _is_plain(value: object) -> bool:
    """Reading a subclass may start a collective."""
    if type(value) not in (torch.Tensor, torch.nn.Parameter):
        return False
    assert isinstance(value, torch.Tensor)
    dense = value.layout == torch.strided and not value.is_nested
    return dense and value.is_floating_point() and not is_symbolic(value)


def _values(tensor: torch.Tensor) -> tuple[float, ...]:
    return tuple(spread_values(tensor, _VALUES))
