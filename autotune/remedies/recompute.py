"""Keeps only each block's input, and recomputes the rest in the backward pass."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from ..probes.runtime.generators import states_outside_torch
from ..probes.runtime.patching import Function
from .blocks import blocks_to_recompute
from .private import version_of

NO_BLOCKS = "the model calls no block: a module of several layers, in a ModuleList or Sequential"


class NotRepeatable(ValueError):
    """A block would compute something else, or change something again, in its second run."""


def checkpoint_blocks(model: nn.Module, blocks: list[nn.Module] | None = None) -> nn.Module:
    """Recompute these blocks, by default the model's outermost, in training. Return the model.

    Dropout keeps its masks, BatchNorm counts each batch once, and checkpoints keep their keys. A
    block's first call raises `NotRepeatable` if it draws from `random` or NumPy, or updates
    another buffer.
    """
    blocks = blocks_to_recompute(model) if blocks is None else blocks
    if not blocks:
        raise ValueError(NO_BLOCKS)
    for block in blocks:
        vars(block)["forward"] = _Recomputed(block)
    return model


class _Recomputed:
    def __init__(self, block: nn.Module) -> None:
        self._block, self._forward, self._checked = block, block.forward, False

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if not (self._block.training and torch.is_grad_enabled()):
            return self._forward(*args, **kwargs)
        if self._checked or torch.compiler.is_compiling():
            return checkpointed(self._block, self._forward, args, kwargs)
        with repeatable(self._block):
            output = checkpointed(self._block, self._forward, args, kwargs)
        self._checked = True
        return output


def checkpointed(
    block: nn.Module,
    forward: Function,
    args: Any,
    kwargs: Any,
    second_run: Callable[[nn.Module], "SpareStatistics"] | None = None,
    first_run: contextlib.AbstractContextManager[object] | None = None,
) -> Any:
    """One call of the block's bound `forward`, with a context for each of its two runs."""
    if torch.compiler.is_compiling():
        return checkpoint(lambda *inputs: forward(*inputs, **kwargs), *args, use_reentrant=False)
    return checkpoint(
        lambda marker, *inputs: forward(*inputs, **kwargs),
        # Only the devices of its tensor arguments have their random state replayed.
        torch.empty(0, device=next((each.device for each in block.parameters()), None)),
        *args,
        use_reentrant=False,
        context_fn=lambda: (
            first_run or contextlib.nullcontext(),
            (second_run or SpareStatistics)(block),
        ),
    )


class SpareStatistics:
    """BatchNorm must count a batch once. In training its output does not depend on its buffers."""

    def __init__(self, block: nn.Module) -> None:
        self._block = block
        self._kept: list[tuple[nn.Module, str, torch.Tensor]] = []

    def __enter__(self) -> None:
        for layer in self._block.modules():
            for name, buffer in list(layer.named_buffers(recurse=False)) if _counts(layer) else ():
                self._kept.append((layer, name, buffer))
                setattr(layer, name, buffer.clone())

    def __exit__(self, *error: object) -> None:
        while self._kept:
            setattr(*self._kept.pop())


def _counts(layer: nn.Module) -> bool:
    return layer.training and getattr(layer, "track_running_stats", False)


@contextlib.contextmanager
def repeatable(block: nn.Module) -> Iterator[None]:
    """Around a block's call: raise if it would compute something else the second time."""

    def versions() -> dict[str, int]:
        return {
            f"{path}.{name}".lstrip("."): version_of(buffer)
            for path, layer in block.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if not _counts(layer)
        }

    before, drawn = versions(), states_outside_torch()
    yield
    name = type(block).__name__
    if states_outside_torch() != drawn:
        raise NotRepeatable(
            f"{name} draws from `random` or NumPy, which recomputation cannot repeat"
        )
    for buffer, version in versions().items():
        if version > before.get(buffer, version):
            raise NotRepeatable(f"{name} updates `{buffer}` as it runs, and would do so twice")
