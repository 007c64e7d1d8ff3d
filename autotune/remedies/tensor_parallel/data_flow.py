"""Proves feed-forward pairs by following the tensors of real forward passes.

A pair is one or more widening layers whose outputs go through nothing but elementwise functions
into a narrowing layer. Only then can each rank compute on its own slice of the hidden features.
"""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn
from torch.overrides import TorchFunctionMode
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.feed_forward import widens
from ...probes.runtime.patching import Function
from ...probes.runtime.tensors import tensors_in

# Each is finite at zero, with a finite slope, since ranks pad their rows with zeros.
_ELEMENTWISE = {
    *("relu", "relu6", "leaky_relu", "elu", "selu", "celu", "gelu", "silu", "mish", "softplus"),
    *("softsign", "hardtanh", "hardswish", "hardsigmoid", "tanh", "sigmoid", "erf", "sin", "cos"),
    *("add", "radd", "iadd", "sub", "rsub", "isub", "mul", "rmul", "imul", "neg", "abs", "square"),
    *("clamp", "clip", "clamp_min", "clamp_max", "dropout"),
    *("to", "float", "half", "bfloat16", "double", "contiguous", "clone"),
}
_BY_A_NUMBER = {"div", "truediv", "itruediv", "idiv"}
ASKS_SHAPE = {"shape", "size", "dim", "ndim", "numel", "len"}
ASKS_KIND = {"dtype", "device", "is_cuda", "is_cpu", "is_floating_point", "requires_grad"}


def name_of(function: Any) -> str:
    """`mul` for `torch.mul`, `mul_` and `__mul__`, and `shape` for that attribute."""
    name = getattr(function, "__name__", "?")
    return str(function.__self__.__name__ if name == "__get__" else name).strip("_")


def is_elementwise(name: str, args: Any, kwargs: Any, hidden: list[torch.Tensor]) -> bool:
    """Whether this call, of which `hidden` are the hidden tensors, can run on slices of them."""
    if len(hidden) != len(list(tensors_in((args, kwargs)))) or "out" in kwargs:
        return False
    if len({each.shape for each in hidden}) > 1:
        return False
    # Inside an autograd function, whose backward pass we cannot see.
    if not torch.is_grad_enabled() and any(each.requires_grad for each in hidden):
        return False
    number = args[1] if len(args) == 2 and isinstance(args[1], int | float) else 0
    if name == "pow":
        return number >= 1
    return bool(number) if name in _BY_A_NUMBER else name in _ELEMENTWISE


class DataFlow(TorchFunctionMode):
    """A context in which to call the model, as often as you like. It changes no result."""

    def __init__(self, layers: Iterable[nn.Linear]) -> None:
        super().__init__()
        self._layers = list(layers)
        self._weights: Any = WeakIdKeyDictionary({each.weight: each for each in self._layers})
        # For each hidden tensor, the layers that it has come from.
        self._sources: Any = WeakIdKeyDictionary()
        # For each layer, those that its hidden tensors meet. They can only be split together.
        self._partners = {layer: {layer} for layer in self._layers}
        self._misfits: dict[nn.Linear, str] = {}

    def stand_in(self, weight: torch.Tensor, layer: nn.Linear) -> None:
        self._weights[weight] = layer

    def leave(self, output: object) -> None:
        """Call it with what the model has returned."""
        self._spoil(self._hidden_in(output), "is returned by the model")

    def proven(self) -> list[nn.Linear]:
        return [layer for layer in self._layers if self.misfit(layer) is None]

    def misfit(self, layer: nn.Linear) -> str | None:
        """Why the layer is in no pair. That completes the sentence "Its hidden tensor ..."."""
        partners = [each for each in self._layers if each in self._partners[layer]]
        reasons = [self._misfits[each] for each in partners if each in self._misfits]
        if not reasons and set(map(widens, partners)) != {True, False}:
            return "does not go from a widening layer to a narrowing one"
        return next(iter(reasons), None)

    def __torch_function__(
        self, function: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        kwargs = kwargs or {}
        # From this frame, which the guard on sharded tensors looks through to find the caller.
        result = function(*args, **kwargs)
        self._follow(function, args, kwargs, result)
        return result

    def _follow(self, function: Function, args: Any, kwargs: Any, result: Any) -> None:
        hidden, name = self._hidden_in((args, kwargs)), name_of(function)
        layer = self._weights.get(args[1]) if name == "linear" and len(args) > 1 else None
        if layer is not None and widens(layer):
            self._spoil(hidden, "is widened again")
            self._sources[result] = {layer}
        elif layer is not None and hidden:
            self._join({layer, *self._sources[hidden[0]]})
        elif layer is not None:
            self._misfits.setdefault(layer, "comes from something other than a widening layer")
        elif hidden and name not in ASKS_SHAPE | ASKS_KIND:
            if is_elementwise(name, args, kwargs, hidden):
                self._sources[result] = set().union(*(self._sources[each] for each in hidden))
                self._join(self._sources[result])
            else:
                self._spoil(hidden, f"goes through `{name}`")

    def _hidden_in(self, value: object) -> list[torch.Tensor]:
        return [tensor for tensor in tensors_in(value) if tensor in self._sources]

    def _join(self, layers: set[nn.Linear]) -> None:
        joined = set().union(*(self._partners[layer] for layer in layers))
        self._partners.update(dict.fromkeys(joined, joined))

    def _spoil(self, hidden: list[torch.Tensor], reason: str) -> None:
        for tensor in hidden:
            for layer in self._sources[tensor]:
                self._misfits.setdefault(layer, reason)


def no_pair(layers: dict[str, nn.Linear], flow: DataFlow) -> str:
    """The reason to give when nothing has been proven."""
    start = "the model has no feed-forward pair that can be split"
    if not layers:
        return f"{start}: a Linear that widens and one that narrows, with weights of their own"
    name, layer = next(iter(layers.items()))
    return f"{start}: the hidden tensor of `{name}` {flow.misfit(layer)}"
