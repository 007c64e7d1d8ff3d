"""Finds a model's blocks: the parts whose parameters FSDP gathers together."""

from collections import Counter
from collections.abc import Iterator

from torch import nn

# Of the model's bytes. A larger block is split further, and a smaller one not worth a collective.
_LARGEST, _SMALLEST = 1 / 4, 1 / 1000


def find_blocks(model: nn.Module) -> list[nn.Module]:
    """The elements of its lists and sequences that share no parameter with the rest of it."""
    uses, total = _uses(model), _size(model)

    def stands_alone(module: nn.Module) -> bool:
        return all(uses[parameter] == count for parameter, count in _uses(module).items())

    def within(parent: nn.Module) -> Iterator[nn.Module]:
        for child in parent.children():
            inner, size = list(within(child)), _size(child)
            repeated = _is_element(parent, child) and _is_called(child)
            if not repeated or (inner and size > _LARGEST * total) or not stands_alone(child):
                yield from inner
            elif size > _SMALLEST * total:
                yield child

    return list(within(model))


def _is_element(parent: nn.Module, child: nn.Module) -> bool:
    # A dict often just names an embedding or a head, whose weight the model then uses directly.
    if isinstance(parent, nn.ModuleDict):
        return next(child.children(), None) is not None
    return isinstance(parent, nn.ModuleList | nn.Sequential)


def _is_called(module: nn.Module) -> bool:
    # The parametrizations of a weight are called whenever the weight is read.
    if isinstance(module, nn.utils.parametrize.ParametrizationList):
        return False
    return type(module).forward is not nn.Module.forward


def _uses(module: nn.Module) -> Counter[int]:
    return Counter(id(p) for _, p in module.named_parameters(remove_duplicate=False))


def _size(module: nn.Module) -> int:
    return sum(parameter.nbytes for parameter in module.parameters())
