"""Runs a model on parts of its batch, and recomputes each part's activations in the backward pass.

The script still sees one call with the whole batch, so its loss, counters and schedule stay right.
"""

import contextlib
import dataclasses
import sys
from collections.abc import Iterator, Sequence
from copy import copy
from functools import partial
from typing import Any

import torch
from torch import nn
from torch.utils.checkpoint import checkpoint
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.generators import states_outside_torch
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled, skip_frames
from ...probes.runtime.tensors import leading_size, tensors_in
from ..common import private
from ..common.agreement import fall_back_with_others
from ..common.buffers import SavedBuffers
from ..common.models import around_models, require_by_first_update
from ..common.second_run import attributes_of, changed_attribute, close_to
from .constants import STEPS_KEY

Forward = Function
Inputs = tuple[tuple[Any, ...], dict[str, Any]]

# Why nothing was split, by the size of the smallest batch that a model took.
_UNSPLIT = {
    0: "the model takes its batch in an object of the script's own, or takes none: only tensors "
    "can be split, also in lists, tuples and dicts",
    1: "the model's batch, by its first tensor, has a single sample",
    None: "the script calls no trained module outside compiled code, so no batch can be split",
}


class Splitting:
    def __init__(self, steps: int, runtime: Runtime) -> None:
        self._steps = steps
        # Until an update has shown how many passes the script takes, one is assumed.
        self._parts = steps
        self._passes: int | None = 0
        # For each model: the inputs that were once seen not to have a row for each sample.
        self._shared: Any = WeakIdKeyDictionary()
        self._whole: Any = WeakIdKeyDictionary()
        # The sizes of the batches that were too small to split: 0 where none could be found.
        self._too_small: set[int] = set()
        around_models(runtime, self._calling, inside_ddp=True)
        runtime.subscribe(["backward"], self._backward, self._backward_ended)
        for rows, reason in _UNSPLIT.items():
            require_by_first_update(runtime, STEPS_KEY, partial(self._is_not_held_by, rows), reason)
        require_by_first_update(
            runtime,
            STEPS_KEY,
            lambda: steps % (self._passes or 1) == 0,
            f"{steps} is no multiple of the number of the script's own micro-batches",
        )
        runtime.on_update(self._updated)

    def _is_not_held_by(self, rows: int | None) -> bool:
        honoured = self._steps in (1, self._passes) or bool(self._shared)
        return honoured or rows != min(self._too_small, default=None)

    def _backward(self, call: Call) -> None:
        if self._passes is not None:
            self._passes += 1
            if self._passes > self._steps:
                raise Declined(
                    STEPS_KEY,
                    f"the script itself takes more micro-batches than {self._steps}. To merge "
                    "them, name its flags in `accumulation_args`",
                )

    def _backward_ended(self, call: Call) -> None:
        error = None if call.returned or not self._shared else sys.exception()
        if isinstance(error, RuntimeError) and "ready only once" in str(error):
            raise Declined(
                STEPS_KEY,
                "under DDP, a block with reentrant checkpointing cannot run once for each part. "
                "Give `checkpoint` the argument `use_reentrant=False`",
            ) from error

    def _updated(self, optimizer: object) -> None:
        if self._passes:
            self._parts, self._passes = self._steps // self._passes, None

    def _calling(self, call: Forward, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        buffers = self._saved_buffers(model)
        if buffers is None:
            return call(model, *args, **kwargs)
        try:
            if parts := self._plan(call, model, (args, kwargs)):
                return _run(call, model, parts)
        except Declined as declined:
            if declined.key != STEPS_KEY:
                raise
            self._stop_splitting(model, buffers, declined.reason)
        return call(model, *args, **kwargs)

    @never_compiled
    def _saved_buffers(self, model: nn.Module) -> SavedBuffers | None:
        return None if self._parts < 2 or model in self._whole else SavedBuffers(model)

    @never_compiled
    def _stop_splitting(self, model: nn.Module, buffers: SavedBuffers, reason: str) -> None:
        """The parts ran on copies of the input, so only the buffers have to be taken back."""
        fall_back_with_others(model, STEPS_KEY, reason, f"for {type(model).__name__}")
        self._whole[model] = True
        buffers.restore()

    @never_compiled
    def _plan(self, call: Forward, model: nn.Module, inputs: Inputs) -> list[Inputs]:
        if not any(p.requires_grad for p in model.parameters()):
            return []
        rows = leading_size(inputs) or 0
        if rows < 2:
            self._too_small.add(rows)
            return []
        leaves, shape = private.flatten(inputs)
        # A mask that belongs to the whole batch may, now and then, happen to have as many rows.
        shared = self._shared.get(model, set()) | {
            (len(leaves), index) for index, leaf in enumerate(leaves) if not _has_rows(leaf, rows)
        }
        count = min(rows, self._parts)
        columns = [
            [leaf] * count if (len(leaves), index) in shared else leaf.tensor_split(count)
            for index, leaf in enumerate(leaves)
        ]
        if all((len(leaves), index) in shared for index in range(len(leaves))):
            raise Declined(
                STEPS_KEY,
                f"the batch that {type(model).__name__} takes is not made of plain containers",
            )
        parts = [private.unflatten(part, shape) for part in zip(*columns, strict=True)]
        if model not in self._shared:
            _check_independent(call, model, inputs, parts)
        self._shared[model] = shared
        return parts


def _run(call: Forward, model: nn.Module, parts: list[Inputs]) -> Any:
    def forward(part: Inputs, marker: object = None) -> Any:
        return _output(call, model, part)

    skip_frames(forward.__code__)
    before, drawn = _buffer_versions(model), _draws()
    # Only the devices of its tensor arguments have their random state replayed.
    marker = torch.empty(0, device=next(model.parameters()).device)
    outputs = [checkpoint(forward, part, marker, use_reentrant=False) for part in parts[:-1]]
    # The backward pass starts with the last part, so recomputing that one would save nothing.
    outputs.append(forward(parts[-1]))
    _check_buffers(model, before)
    _check_draws(drawn)
    return _joined(outputs, [leading_size(part) or 0 for part in parts])


def _output(call: Forward, model: nn.Module, inputs: Inputs) -> Any:
    args, kwargs = _copied(inputs)
    return call(model, *args, **kwargs)


skip_frames(_run.__code__)
skip_frames(_output.__code__)


def _has_rows(value: object, rows: int) -> bool:
    return isinstance(value, torch.Tensor) and value.dim() > 0 and len(value) == rows


@never_compiled
def _joined(outputs: Sequence[Any], sizes: list[int]) -> Any:
    first = outputs[0]
    if isinstance(first, torch.Tensor):
        if all(map(_has_rows, outputs, sizes)):
            return torch.cat(list(outputs))
        if not first.requires_grad and all(torch.equal(first, other) for other in outputs):
            return first
        raise Declined(
            STEPS_KEY,
            f"the model returns a tensor of shape {tuple(first.shape)}, such as a loss, that has "
            "no row for each sample and so cannot be put together from parts",
        )
    if isinstance(first, list | tuple):
        items = [_joined(column, sizes) for column in zip(*outputs, strict=True)]
        return getattr(first, "_make", type(first))(items)
    whole = copy(first)
    if isinstance(first, dict):
        for key in first:
            whole[key] = _joined([output[key] for output in outputs], sizes)
    elif dataclasses.is_dataclass(first):
        for name in (field.name for field in dataclasses.fields(first)):
            object.__setattr__(whole, name, _joined([getattr(o, name) for o in outputs], sizes))
    elif any(other != first for other in outputs[1:]):
        raise Declined(
            STEPS_KEY,
            f"the model returns a {type(first).__name__}, which cannot be joined from parts",
        )
    return whole


def _check_independent(call: Forward, model: nn.Module, whole: Inputs, parts: list[Inputs]) -> None:
    """Try it once: without gradients even the whole batch takes little memory."""
    device = next(model.parameters()).device
    before = _buffer_versions(model)
    with _leaving_no_trace(model, device):
        expected = list(tensors_in(_output(call, model, whole)))
        _check_buffers(model, before)
        left = attributes_of(model)
        if not close_to(expected, _output(call, model, whole), device):
            # Dropout would hide the difference that we look for.
            for module in model.modules():
                module.training = False
            expected = list(tensors_in(_output(call, model, whole)))
        try:
            outputs = [_output(call, model, part) for part in parts]
        except (AssertionError, IndexError, RuntimeError, ValueError) as error:
            reason = f"the model fails on a part of its batch: {error}"
            raise Declined(STEPS_KEY, reason) from error
        found = _joined(outputs, [leading_size(part) or 0 for part in parts])
    if not close_to(expected, found, device):
        raise Declined(
            STEPS_KEY,
            "the model's output for a sample depends on the rest of its batch, or on chance",
        )
    if name := changed_attribute(model, left):
        raise Declined(
            STEPS_KEY,
            f"the forward pass sets `{name}`, such as a counter or an extra loss, and would "
            "do so for each part of the batch",
        )


@never_compiled
def _copied(inputs: Inputs) -> Inputs:
    """A model may change its input in place, and is called on it more than once."""
    leaves, shape = private.flatten(inputs)
    copies = [leaf.clone() if isinstance(leaf, torch.Tensor) else leaf for leaf in leaves]
    copied: Inputs = private.unflatten(copies, shape)
    return copied


@contextlib.contextmanager
def _leaving_no_trace(model: nn.Module, device: torch.device) -> Iterator[None]:
    modes = [(module, module.training) for module in model.modules()]
    before = _draws()
    try:
        with torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
        _check_draws(before)
    finally:
        for module, training in modes:
            module.training = training
        # It would hand out these casts of the weights again, which have no gradient.
        torch.clear_autocast_cache()


@never_compiled
def _draws() -> object:
    return states_outside_torch()


@never_compiled
def _check_draws(before: object) -> None:
    if _draws() != before:
        raise Declined(
            STEPS_KEY, "the model draws from `random` or NumPy, which recomputation cannot repeat"
        )


@never_compiled
def _buffer_versions(model: nn.Module) -> dict[str, tuple[int, int]]:
    return {name: (id(each), private.version_of(each)) for name, each in model.named_buffers()}


@never_compiled
def _check_buffers(model: nn.Module, before: dict[str, tuple[int, int]]) -> None:
    for name, version in _buffer_versions(model).items():
        # A buffer that is replaced is usually a cache that has grown.
        if name in before and version[0] == before[name][0] and version != before[name]:
            raise Declined(
                STEPS_KEY,
                f"the forward pass updates `{name}`, as BatchNorm does, and would do so for "
                "each part of the batch",
            )
