"""Follows copies of the weights, such as an EMA, which may be saved without ever being called."""

import gc
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, TypeGuard
from weakref import WeakSet

import torch

from ..runtime.tensors import is_symbolic, spread_values

_VALUES = 256
# A copy lies within this share of its weight's spread. Another draw of the weight lies at 1.4.
_NEAR = 0.5
# With fewer values, another tensor may come that near by chance.
_FEWEST_NEAR = 16
Values = tuple[float, ...]


@dataclass
class _Copy:
    # Where it is kept, since an update may put a new tensor there.
    holder: dict[Any, Any] | list[Any]
    key: Any
    weight: torch.Tensor
    # As they were when the copy was found.
    first: Values
    weight_first: Values
    is_late: bool

    @property
    def is_near(self) -> bool:
        """Or else it started as an equal of the first weights."""
        return self.is_late or self.first != self.weight_first

    def tensor(self) -> torch.Tensor | None:
        try:
            tensor = self.holder[self.key]
        except LookupError:
            return None
        is_readable = _is_plain(tensor) and _is_plain(self.weight)
        return tensor if is_readable and tensor.shape == self.weight.shape else None

    def moved(self) -> float:
        tensor = self.tensor()
        return 0.0 if tensor is None else math.dist(_values(tensor), self.first)


@dataclass
class _Weight:
    tensor: torch.Tensor
    values: Values
    # How far from them a copy may lie, as one in another precision or from a checkpoint does.
    reach: float


class WeightCopies:
    def __init__(self) -> None:
        self.optimizers: WeakSet[object] = WeakSet()
        self._copies: list[_Copy] = []
        self._is_known = False

    def updated(self, count: int, weights: Iterable[torch.Tensor]) -> None:
        """Look for copies that were made since, once for each doubling of the run."""
        if self._is_known and count > 1 and count.bit_count() == 1:
            # Or else each snapshot that the script has dropped would be kept in memory.
            self._copies = [each for each in self._copies if not each.is_late or each.moved()]
            self.find(weights, is_late=True)

    def find(self, weights: Iterable[torch.Tensor], is_late: bool = False) -> None:
        """First before these weights are trained. A copy is known by its values."""
        trained = [each for each in weights if _is_plain(each) and each.requires_grad]
        by_shape = _by_shape(trained)
        if not by_shape:
            return
        self._is_known = True
        followed = (copy.tensor() for copy in self._copies)
        known = {each.data_ptr() for each in (*trained, *followed) if each is not None}
        # ASGD's average or Lookahead's slow weights, of which ZeRO leaves this rank only some.
        state = {each.data_ptr() for each in filter(_is_plain, _state_of(self.optimizers))}
        known |= state if is_late else set()
        found = {}
        for each in filter(_is_plain, gc.get_objects()):
            if each.shape in by_shape and each.data_ptr() not in known:
                values = _values(each)
                weight = min(by_shape[each.shape], key=lambda w: math.dist(w.values, values))
                # One that is computed in each step, as by `weight_norm`, would drown out an EMA.
                must_equal = each.grad_fn is not None or each.data_ptr() in state
                reach = 0.0 if must_equal else weight.reach
                if math.dist(weight.values, values) <= reach:
                    found[id(each)] = each, weight, values
        if not found:
            return  # Asking for the referrers of nothing would walk the heap again.
        for holder in gc.get_referrers(*(tensor for tensor, _, _ in found.values())):
            for key, value in _entries(holder):
                if id(value) in found:
                    _, weight, values = found[id(value)]
                    copy = _Copy(holder, key, weight.tensor, values, weight.values, is_late)
                    self._copies.append(copy)

    def pace(self, near: bool = False) -> float | None:
        """How far they have moved, over how far their weights have. None for sharded weights.

        The two kinds are kept apart, since a snapshot of the last step would drown out an EMA.
        """
        own, weights = {}, {}
        for copy in self._copies:
            # One that stays as it was, such as a reference model, may come or go.
            tensor = copy.tensor()
            if copy.is_near == near and tensor is not None and (moved := copy.moved()):
                own[tensor.data_ptr()] = moved
                weights[tensor.data_ptr()] = math.dist(_values(copy.weight), copy.weight_first)
        pace = math.hypot(*own.values()) / (math.hypot(*weights.values()) or math.inf)
        return pace if self._is_known and math.isfinite(pace) else None


def _by_shape(weights: Iterable[torch.Tensor]) -> dict[torch.Size, list[_Weight]]:
    found: dict[torch.Size, list[_Weight]] = {}
    for each in weights:
        values = _values(each) if each.dim() > 1 else ()
        # Many a tensor holds only zeros, or ones.
        if len(set(values)) > 1:
            spread = math.dist(values, [sum(values) / len(values)] * len(values))
            reach = _NEAR * spread if len(values) >= _FEWEST_NEAR else 0.0
            found.setdefault(each.shape, []).append(_Weight(each, values, reach))
    return found


def _state_of(optimizers: Iterable[object]) -> Iterator[object]:
    for each in optimizers:
        for _, state in _entries(getattr(each, "state", None)):
            yield from (value for _, value in _entries(state))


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
