"""Checkpoints each block's `forward`. Its class is patched, so the model object stays as it is."""

import contextlib
import functools
import sys
import weakref
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import nn
from torch.utils import checkpoint as checkpointing
from torch.utils.checkpoint import CheckpointError
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import compilations
from ...probes.runtime.tensors import tensors_in
from ...remedies.blocks import blocks_to_recompute
from ...remedies.recompute import (
    NO_BLOCKS,
    NotRepeatable,
    SpareStatistics,
    checkpointed,
    repeatable,
)
from ..common import private
from ..common.agreement import fall_back_with_others
from ..common.fallback import fall_back
from ..common.models import require_by_first_update
from ..common.second_run import Attributes, attributes_of, changed_attribute

_KEY = "activation_checkpointing"
_IN_PLACE = "a block's input is changed in place, so it cannot be recomputed from that"


class Recomputing:
    def __init__(self, runtime: Runtime) -> None:
        self._patcher = runtime.patcher
        self._seen: Any = WeakIdKeyDictionary()
        self._classes: set[type] = set()
        # By identity, which torch.compile can follow.
        self._blocks: set[int] = set()
        self._unchecked: set[int] = set()
        self._unrepeated: set[int] = set()
        self._side_effects: list[tuple[nn.Module, str]] = []
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], ended=_name_the_key)
        runtime.subscribe(["backward"], ended=self._backward_ended)
        require_by_first_update(runtime, _KEY, self._is_used, NO_BLOCKS)

    def _is_used(self) -> bool:
        # Compiled code leaves no trace of its calls.
        return bool(self._blocks - self._unchecked or (self._blocks and compilations()[0]))

    def _forward(self, call: Call) -> None:
        if call.subject in self._seen:
            return
        self._seen[call.subject] = True
        for block in blocks_to_recompute(call.subject):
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
        self._unchecked.discard(id(block))
        inputs = list(tensors_in((args, kwargs)))
        versions = list(map(private.version_of, inputs))
        activations = _Activations()
        try:
            with repeatable(block):
                output = checkpointed(
                    block, run, args, kwargs, self._second_run, activations.held()
                )
        except NotRepeatable as error:
            self._stop_recomputing(block, str(error))
            return output
        if list(map(private.version_of, inputs)) == versions:
            activations.release()
        else:
            self._stop_recomputing(block, _IN_PLACE)
        return output

    def _stop_recomputing(self, block: nn.Module, reason: str) -> None:
        """Only this block: the others may be what keeps the model within its memory."""
        fall_back_with_others(block, _KEY, reason, f"for {type(block).__name__}")
        self._blocks.discard(id(block))

    def _second_run(self, block: nn.Module) -> SpareStatistics:
        if id(block) in self._unrepeated:
            return _Watched(block, self._repeated)
        return SpareStatistics(block)

    def _repeated(self, block: nn.Module, changed: str | None) -> None:
        self._unrepeated.discard(id(block))
        if changed:
            self._side_effects.append((block, changed))

    def _backward_ended(self, call: Call) -> None:
        while self._side_effects and call.returned:
            block, name = self._side_effects.pop()
            self._stop_recomputing(
                block,
                f"{type(block).__name__} sets `{name}`, such as a counter, as it runs, and would "
                "do so twice",
            )


def forbid_recomputing(runtime: Runtime) -> None:
    def checking(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # Our own split inside `forward` recomputes its parts.
        if not (args and str(getattr(args[0], "__module__", "")).startswith("autotune.knobs.")):
            fall_back(_KEY, "the script checkpoints its activations itself")
        return original(*args, **kwargs)

    runtime.patcher.wrap(checkpointing, "checkpoint", checking)


class _Activations:
    """What a block saves for its backward pass, until it is known that it can be recomputed."""

    def __init__(self) -> None:
        self._cells: list[list[torch.Tensor]] = []

    @contextlib.contextmanager
    def held(self) -> Iterator[None]:
        drop, recompute = private.innermost_saved_tensor_hooks()

        def pack(tensor: torch.Tensor) -> tuple[list[torch.Tensor], object]:
            self._cells.append([tensor.detach()])
            return self._cells[-1], drop(tensor)

        def unpack(packed: tuple[list[torch.Tensor], object]) -> Any:
            cell, handle = packed
            return cell[0] if cell else recompute(handle)

        with torch.autograd.graph.saved_tensors_hooks(pack, unpack):
            yield

    def release(self) -> None:
        while self._cells:
            self._cells.pop().clear()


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
        reason = _IN_PLACE
    else:
        return
    raise Declined(_KEY, reason) from error
