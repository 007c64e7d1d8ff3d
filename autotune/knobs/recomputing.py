"""Checkpoints each block's `forward`. Its class is patched, so the model object stays as it is."""

import contextlib
import pickle
import random
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any, NoReturn

import numpy as np
import torch
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointError, checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import Declined
from ..probes.runtime.events import Call, Runtime
from ..probes.runtime.private import compilations
from . import private
from .activation_checkpointing import ActivationCheckpointing
from .models import require_by_first_update
from .splitting import Attributes, attributes_of, changed_attribute

Function = Callable[..., Any]

_CONTAINERS = (nn.ModuleList, nn.ModuleDict, nn.Sequential)
_NO_BLOCKS = "the model calls no block: a module of several layers, in a ModuleList or Sequential"


class Recomputing:
    def __init__(self, runtime: Runtime) -> None:
        self._patcher = runtime.patcher
        self._seen: Any = WeakIdKeyDictionary()
        self._classes: set[type] = set()
        # By identity, which torch.compile can follow.
        self._blocks: set[int] = set()
        self._unchecked: set[int] = set()
        self._unrepeated: set[int] = set()
        self._side_effect: str | None = None
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], ended=_name_the_key)
        runtime.subscribe(["backward"], ended=self._backward_ended)
        require_by_first_update(runtime, ActivationCheckpointing.key, self._is_used, _NO_BLOCKS)

    def _is_used(self) -> bool:
        # Compiled code leaves no trace of its calls.
        return bool(self._blocks - self._unchecked or (self._blocks and compilations()[0]))

    def _forward(self, call: Call) -> None:
        if call.subject in self._seen:
            return
        self._seen[call.subject] = True
        for block in find_blocks(call.subject):
            if id(block) not in self._blocks:
                self._blocks.add(id(block))
                self._unchecked.add(id(block))
                self._unrepeated.add(id(block))
                weakref.finalize(block, self._blocks.discard, id(block))
            # The class that defines it, so that a subclass which inherits it is wrapped once.
            owner = next(kind for kind in type(block).__mro__ if "forward" in vars(kind))
            if owner not in self._classes:
                self._classes.add(owner)
                self._patcher.wrap(owner, "forward", self._calling)

    def _calling(self, forward: Function, block: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if id(block) not in self._blocks or not (block.training and torch.is_grad_enabled()):
            return forward(block, *args, **kwargs)
        if torch.compiler.is_compiling():
            return checkpoint(lambda *a: forward(block, *a, **kwargs), *args, use_reentrant=False)
        first = id(block) in self._unchecked
        self._unchecked.discard(id(block))
        with _checked(block) if first else contextlib.nullcontext():
            return checkpoint(
                lambda marker, *inputs: forward(block, *inputs, **kwargs),
                # Only the devices of its tensor arguments have their random state replayed.
                torch.empty(0, device=next(block.parameters()).device),
                *args,
                use_reentrant=False,
                context_fn=lambda: (contextlib.nullcontext(), self._second_run(block)),
            )

    def _second_run(self, block: nn.Module) -> "_SpareStatistics":
        if id(block) in self._unrepeated:
            return _Watched(block, self._repeated)
        return _SpareStatistics(block)

    def _repeated(self, block: nn.Module, changed: str | None) -> None:
        self._unrepeated.discard(id(block))
        if changed:
            self._side_effect = f"{type(block).__name__} sets `{changed}`"

    def _backward_ended(self, call: Call) -> None:
        if self._side_effect and call.returned:
            _decline(f"{self._side_effect}, such as a counter, as it runs, and would do so twice")


def forbid_recomputing(runtime: Runtime) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        _decline("the script checkpoints its activations itself")

    runtime.patcher.wrap(checkpointing, "checkpoint", refuse)


def find_blocks(parent: nn.Module) -> Iterator[nn.Module]:
    """The outermost elements of its lists and sequences that have weights and several layers."""
    for child in parent.children():
        inner = list(find_blocks(child))
        listed = isinstance(parent, _CONTAINERS) and type(child).forward is not nn.Module.forward
        composite = len(list(child.modules())) > 2 and next(child.parameters(), None) is not None
        if listed and composite and not (inner and isinstance(child, _CONTAINERS)):
            yield child
        else:
            yield from inner


class _SpareStatistics:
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


class _Watched(_SpareStatistics):
    """Also reports an attribute that the second run has changed."""

    def __init__(self, block: nn.Module, report: Callable[[nn.Module, str | None], None]) -> None:
        super().__init__(block)
        self._report = report
        self._before: Attributes = {}

    def __enter__(self) -> None:
        self._before = attributes_of(self._block)
        super().__enter__()

    def __exit__(self, *error: object) -> None:
        super().__exit__()
        before, self._before = self._before, {}
        self._report(self._block, changed_attribute(self._block, before))


def _counts(layer: nn.Module) -> bool:
    return layer.training and getattr(layer, "track_running_stats", False)


@contextlib.contextmanager
def _checked(block: nn.Module) -> Iterator[None]:
    """Decline a block that would compute something else the second time."""

    def versions() -> dict[str, int]:
        return {
            f"{path}.{name}".lstrip("."): private.version_of(buffer)
            for path, layer in block.named_modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if not _counts(layer)
        }

    def draws() -> object:
        return random.getstate(), pickle.dumps(np.random.get_state())

    before, drawn = versions(), draws()
    yield
    name = type(block).__name__
    if draws() != drawn:
        _decline(f"{name} draws from `random` or NumPy, which recomputation cannot repeat")
    for buffer, version in versions().items():
        if version > before.get(buffer, version):
            _decline(f"{name} updates `{buffer}` as it runs, and would do so twice")


def _name_the_key(call: Call) -> None:
    error = None if call.returned else sys.exception()
    if isinstance(error, CheckpointError):
        reason = "a block computes something else the second time, as it does with a KV cache"
    elif isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error):
        reason = "a block's input is changed in place, so it cannot be recomputed from that"
    else:
        return
    raise Declined(ActivationCheckpointing.key, reason) from error


def _decline(reason: str) -> NoReturn:
    raise Declined(ActivationCheckpointing.key, reason)
