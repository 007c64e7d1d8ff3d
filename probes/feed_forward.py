"""The layers of a model that have the shapes of feed-forward pairs."""

import itertools
from collections import Counter
from collections.abc import Callable

from torch import nn


def widens(layer: nn.Linear) -> bool:
    return layer.out_features > layer.in_features


def hidden_width(layer: nn.Linear) -> int:
    return max(layer.in_features, layer.out_features)


def shaped_as_pairs(
    model: nn.Module, ranks: int, allowed: Callable[[nn.Parameter], bool] = lambda _: True
) -> dict[str, nn.Linear]:
    """Neighbouring `Linear` layers that widen to one width and narrow from it, by name.

    Only the data flow can show that they are pairs.
    """
    owners = Counter(id(p) for module in model.modules() for p in module.parameters(recurse=False))

    def can_be_split(layer: nn.Linear) -> bool:
        own, width = dict(layer.named_parameters()), hidden_width(layer)
        return (
            type(layer) is nn.Linear
            and "forward" not in vars(layer)
            and own.keys() in ({"weight"}, {"weight", "bias"})
            and all(type(p) is nn.Parameter and p.is_floating_point() for p in own.values())
            and all(owners[id(p)] == 1 and allowed(p) for p in own.values())
            and layer.in_features != layer.out_features
            and -(-width // ranks) * (ranks - 1) < width  # The last rank gets some of it too.
        )

    layers = ((name, m) for name, m in model.named_modules() if isinstance(m, nn.Linear))
    found: dict[str, nn.Linear] = {}
    for _, neighbours in itertools.groupby(layers, key=lambda each: hidden_width(each[1])):
        run = {name: layer for name, layer in neighbours if can_be_split(layer)}
        if set(map(widens, run.values())) == {True, False}:
            found |= run
    return found
