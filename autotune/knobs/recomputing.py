"""Checkpoints each block's `forward`. Its class is patched, so the model object stays as it is."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable
from typing import Any, NoReturn

import torch
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointError
from torch.utils.weak import WeakIdKeyDictionary

from ..errors import Declined
from ..probes.runtime.events import Call, Runtime
from ..probes.runtime.private import compilations
from ..remedies.recompute import (
    NO_BLOCKS,
    NotRepeatable,
    SpareStatistics,
    checkpointed,
    find_blocks,
    repeatable,
)
from .activation_checkpointing import ActivationCheckpointing
from .models import require_by_first_update
from .second_run import Attributes, attributes_of, changed_attribute

Function = Callable[..., Any]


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
        require_by_first_update(runtime, ActivationCheckpointing.key, self._is_used, NO_BLOCKS)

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
        run = functools.partial(forward, block)
        if torch.compiler.is_compiling():
            return checkpointed(block, run, args, kwargs)
        first = id(block) in self._unchecked
        self._unchecked.discard(id(block))
        try:
            with repeatable(block) if first else contextlib.nullcontext():
                return checkpointed(block, run, args, kwargs, self._second_run)
        except NotRepeatable as error:
            ActivationCheckpointing.decline(str(error))

    def _second_run(self, block: nn.Module) -> SpareStatistics:
        if id(block) in self._unrepeated:
            return _Watched(block, self._repeated)
        return SpareStatistics(block)

    def _repeated(self, block: nn.Module, changed: str | None) -> None:
        self._unrepeated.discard(id(block))
        if changed:
            self._side_effect = f"{type(block).__name__} sets `{changed}`"

    def _backward_ended(self, call: Call) -> None:
        if self._side_effect and call.returned:
            ActivationCheckpointing.decline(
                f"{self._side_effect}, such as a counter, as it runs, and would do so twice"
            )


def forbid_recomputing(runtime: Runtime) -> None:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        ActivationCheckpointing.decline("the script checkpoints its activations itself")

    runtime.patcher.wrap(checkpointing, "checkpoint", refuse)


class _Watched(SpareStatistics):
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


def _name_the_key(call: Call) -> None:
    error = None if call.returned else sys.exception()
    if isinstance(error, CheckpointError):
        reason = "a block computes something else the second time, as it does with a KV cache"
    elif isinstance(error, RuntimeError) and "modified by an inplace operation" in str(error):
        reason = "a block's input is changed in place, so it cannot be recomputed from that"
    else:
        return
    raise Declined(ActivationCheckpointing.key, reason) from error
