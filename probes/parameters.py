"""Tells the model that is trained from what is kept beside it, such as an EMA copy or a teacher."""

from collections.abc import Iterable, Iterator

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel

from .observer import Training
from .runtime.tensors import parameters_of


def all_parameters(training: Training) -> list[torch.Tensor]:
    """Those of the modules in their order, and then those that only an optimizer has."""
    in_modules = (p for root in training.modules.values() for p in root.parameters())
    return _distinct([*in_modules, *_in_optimizers(training)])


def trained_parameters(training: Training) -> list[torch.Tensor]:
    """Those that an optimizer updates. With no optimizer to ask, those that may get a gradient."""
    candidates = [p for p in all_parameters(training) if p.requires_grad]
    idle = {id(p) for each in training.without_gradient.values() for p in each}
    updated = set(map(id, _in_optimizers(training))) - idle
    return [p for p in candidates if id(p) in updated] or candidates


def model_parameters(training: Training) -> list[torch.Tensor]:
    """The trained parameters, and the frozen ones of the same model."""
    trained = trained_parameters(training)
    ids = set(map(id, trained))
    roots = [root for root in training.modules.values() if _holds_any(root, ids)]
    # With master weights, the optimizer has none of the model's own tensors.
    roots = roots or list(training.modules.values())
    return _distinct([*(p for root in roots for p in _without_copies(root, ids)), *trained])


def _without_copies(module: nn.Module, trained: set[int]) -> Iterator[torch.Tensor]:
    """Where all training is in one child, a sibling may be another model and no frozen layer."""
    learners = [child for child in module.children() if _holds_any(child, trained)]
    if len(learners) != 1 or isinstance(module, nn.Sequential | nn.ModuleList | nn.ModuleDict):
        yield from module.parameters()
        return
    (learner,) = learners
    yield from module.parameters(recurse=False)
    yield from _without_copies(learner, trained)
    # What the script has wrapped is its whole model.
    if not any(isinstance(each, DistributedDataParallel) for each in learner.modules()):
        for child in module.children():
            if _shapes(child) != _shapes(learner):
                yield from child.parameters()


def _holds_any(module: nn.Module, ids: set[int]) -> bool:
    return any(id(p) in ids for p in module.parameters())


def _shapes(module: nn.Module) -> list[torch.Size]:
    return [p.shape for p in module.parameters()]


def _in_optimizers(training: Training) -> Iterator[torch.Tensor]:
    return (p for each in training.optimizers.values() for p in parameters_of(each))


def _distinct(tensors: Iterable[torch.Tensor]) -> list[torch.Tensor]:
    return list({id(each): each for each in tensors}.values())
