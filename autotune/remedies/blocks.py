"""Finds a model's blocks: the elements of its lists and sequences."""

from collections import Counter
from collections.abc import Callable, Iterator

from torch import nn

# Of the model's bytes. A larger block is split further, and a smaller one not worth a collective.
_LARGEST, _SMALLEST = 1 / 4, 1 / 1000


def blocks_to_shard(model: nn.Module) -> list[nn.Module]:
    """Those that share no parameter with the rest of it. FSDP gathers each as a whole."""
    uses, total = _uses(model), _size(model)

    def suits(module: nn.Module, has_blocks: bool) -> bool:
        size = _size(module)
        if size <= _SMALLEST * total or (has_blocks and size > _LARGEST * total):
            return False
        return all(uses[parameter] == count for parameter, count in _uses(module).items())

    return list(_outermost(model, suits))


def blocks_to_recompute(model: nn.Module) -> list[nn.Module]:
    """Those that have weights and several layers, and are no mere sequence of other blocks."""

    def suits(module: nn.Module, has_blocks: bool) -> bool:
        if has_blocks and isinstance(module, nn.ModuleList | nn.ModuleDict | nn.Sequential):
            return False
        return len(list(module.modules())) > 2 and next(module.parameters(), None) is not None

    return list(_outermost(model, suits))


def _outermost(parent: nn.Module, suits: Callable[[nn.Module, bool], bool]) -> Iterator[nn.Module]:
    for child in parent.children():
        inner = list(_outermost(child, suits))
        if _is_element(parent, child) and _is_called(child) and suits(child, bool(inner)):
            yield child
        else:
            yield from inner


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
