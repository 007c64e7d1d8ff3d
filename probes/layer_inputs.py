"""What goes into the model's first layers, which shows whether ranks split a batch that all load.

Only in the second step: the first compiles and reads ahead, and the third may be timed.
"""

import contextlib
import math
import pickle
import zlib
from threading import get_ident
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_dynamo_compiling

from .model import all_modules
from .observer import Observer
from .records import LayerInput, RankRecord
from .runtime import cuda, generators, private
from .runtime.events import Call
from .runtime.patching import Function, Patcher
from .runtime.ranks import distributed
from .runtime.tensors import spread_values, tensors_in

_MOST_LAYERS = 32
# A prime, so that they do not all come from one column.
_VALUES = 61


class LayerInputs(Observer):
    def attach(self) -> None:
        self._steps = 0
        self._inputs: dict[object, LayerInput] = {}
        self._raw = True
        self._following = Patcher()
        self.runtime.patcher.on_undo(self._following.undo)

    def warm_up(self) -> None:
        self._steps += 1
        self._leave()
        if self._steps == 1 and distributed() and dist.get_world_size() > 1:
            self._rng_before = self._rng_states()
            modules = all_modules(self.training)
            # Following a compiled model's modules would have it compiled again.
            if private.compilations()[0] or any(map(private.is_compiled, modules)):
                self.subscribe(["forward"], self._forward)
            else:
                self._follow()
            self.subscribe(["forward"], ended=self._forward_ended)
            self.subscribe(["backward"], lambda call: self._note("loss", "loss", call.subject))

    def start(self) -> None:
        self._leave()

    def stop(self) -> None:
        self._leave()

    def report(self, record: RankRecord) -> None:
        record.layer_inputs = list(self._inputs.values())

    def _leave(self) -> None:
        self._following.undo()
        self.unsubscribe()

    def _follow(self) -> None:
        thread, stack = get_ident(), self.runtime.stack

        def call(original: Function, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
            if is_dynamo_compiling() or get_ident() != thread:
                return original(module, *args, **kwargs)
            trains = bool(stack) and stack[-1].phase == "forward"
            if trains:
                self.attempt(self._called, module, (args, kwargs))
            output = original(module, *args, **kwargs)
            if trains and self._raw:
                self._raw = next(module.parameters(), None) is None
            return output

        private.skip_frames(call.__code__)
        private.skip_frames(self._following.wrap(nn.Module, private.MODULE_CALL, call).__code__)

    def _forward(self, call: Call) -> None:
        self._called(call.subject, (call.args[1:], call.kwargs))

    def _forward_ended(self, call: Call) -> None:
        self._raw &= next(call.subject.parameters(), None) is None
        self._note(("output", id(call.subject)), "output", call.result)

    def _called(self, module: nn.Module, inputs: object) -> None:
        if id(module) in self._inputs or len(self._inputs) < _MOST_LAYERS:
            with_rows = [each for each in tensors_in(inputs) if each.dim()]
            self._note(id(module), type(module).__name__, with_rows)

    def _note(self, key: object, kind: str, value: object) -> None:
        tensor = next(tensors_in(value), None)
        plain = type(tensor) is torch.Tensor and not tensor.is_nested
        if tensor is None or not plain:
            return
        # A capture allows no reading of the GPU's generator either.
        if "cuda" in (tensor.device.type, self.training.device.type) and cuda.is_capturing():
            return
        if key not in self._inputs:
            self._inputs[key] = LayerInput(kind, _values(tensor), self._draws(), self._raw)
        self._inputs[key].rows += len(tensor) if tensor.dim() else 1
        self._inputs[key].elements += tensor.numel()

    def _draws(self) -> list[int]:
        states = zip(self._rng_states(), self._rng_before, strict=True)
        return [0 if now == before else now for now, before in states]

    def _rng_states(self) -> list[int]:
        python, numpy, host = generators.host_states()
        states = [pickle.dumps(python), pickle.dumps(numpy)]
        with private.outside_dispatch_modes():
            on_device = [cuda.rng_state()] if self.training.device.type == "cuda" else []
            states += [np.asarray(each).tobytes() for each in (host, *on_device)]
        return list(map(zlib.crc32, states))


def _values(tensor: torch.Tensor) -> list[float]:
    # Selective checkpointing counts on the same operators when it recomputes.
    # Inside `vmap`, or on the meta device, there are no values to read.
    with private.outside_dispatch_modes(), contextlib.suppress(RuntimeError):
        values = (float(each.real) for each in spread_values(tensor, _VALUES))
        return [each if math.isfinite(each) else 0.0 for each in values]
    return []
