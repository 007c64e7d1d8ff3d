"""Dynamic loss scaling for fp16 that the script cannot see.

Gradients are scaled only while a backward pass runs. Between passes `.grad` holds true values, so
accumulation, clipping and any other use of it are right wherever the script does them. The scale
is a power of two, so going back and forth rounds nothing.
"""

from collections import defaultdict
from collections.abc import Callable, Iterable
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.tensors import parameters_of, tensors_in
from ..common import private
from ..common.buffers import SavedBuffers
from ..common.fallback import fall_back
from .constants import KEY

# GradScaler starts high and skips updates until the scale fits. We start low and climb quickly
# until the first overflow, so that the first updates are the script's own.
_FIRST_SCALE = 2.0**12
_LARGEST_SCALE = 2.0**24
_UPDATES_TO_CLIMB, _UPDATES_TO_GROW = 50, 2000


class LossScaling:
    def __init__(self, runtime: Runtime) -> None:
        self._runtime = runtime
        self.fallen_back = False
        # As they were before this update's first forward pass.
        self._buffers: dict[int, SavedBuffers] = {}
        self._scale, self._patience, self._good_updates = _FIRST_SCALE, _UPDATES_TO_CLIMB, 0
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        # Models, and those of their inputs that collect a gradient.
        self._sources: Any = WeakIdKeyDictionary()
        self._scaling = False
        # One flag for each device, from the latest pass: an overflow stays in an accumulated sum.
        self._flags: list[torch.Tensor] = []
        self._overflowed: bool | None = None
        self._hidden: list[tuple[torch.Tensor, torch.Tensor | None]] = []
        seams.OPTIMIZER_ADD_PARAM_GROUP.wrap(runtime.patcher, self._adding_group)
        runtime.patcher.wrap(nn.Parameter, "register_hook", self._hooking)
        runtime.subscribe(["backward"], self._backward, self._backward_ended)
        runtime.subscribe(["optimizer"], self._optimizer, self._optimizer_ended)

    def include(self, model: nn.Module, inputs: object) -> None:
        self._sources[model] = True
        if id(model) not in self._buffers:
            self._buffers[id(model)] = SavedBuffers(model)
        for tensor in tensors_in(inputs):
            if tensor.requires_grad and tensor.is_leaf:
                self._sources[tensor] = True

    def _adding_group(
        self, original: Callable[..., None], optimizer: Optimizer, /, *args: Any, **kwargs: Any
    ) -> None:
        self._optimizers.add(optimizer)
        original(optimizer, *args, **kwargs)

    def _hooking(self, original: Function, parameter: nn.Parameter, hook: Function) -> Any:
        """A hook that clamps or logs a gradient runs during the pass, and needs its true value."""

        def unscaled(gradient: torch.Tensor | None) -> Any:
            if not self._scaling or gradient is None:
                return hook(gradient)
            true = gradient / self._scale
            changed = hook(true)
            # The last term keeps an overflow that clamping would hide.
            return (true if changed is None else changed) * self._scale + gradient * 0

        return original(parameter, unscaled)

    def _backward(self, call: Call) -> None:
        if self.fallen_back:
            self._flags = []
        # A script with its own fp16 autocast has no sources here, and its own scaling.
        if self.fallen_back or not self._sources:
            return
        if any(outer.label == "step" for outer in self._runtime.stack):
            self._fall_back(
                "an update that overflows in fp16 cannot be skipped from inside its closure"
            )
            return
        self._scaling = True
        self._overflowed = None
        for gradients in (*self._gradients(stepped=True), *self._gradients(stepped=False)):
            private.scale(gradients, self._scale)
        losses = [call.subject] if torch.is_tensor(call.subject) else call.subject
        with torch.enable_grad():
            scaled = [loss * self._scale for loss in losses]
        call.kwargs.pop("tensors", None)
        call.args = (scaled, *call.args[1:])

    def _backward_ended(self, call: Call) -> None:
        if self._scaling:
            self._scaling = False
            self._flags = self._unscale(1 / self._scale)
            for gradients in self._gradients(stepped=False):
                private.scale(gradients, 1 / self._scale)

    def _optimizer(self, call: Call) -> None:
        if call.label == "step" and call.subject not in self._optimizers:
            self._optimizers.add(call.subject)  # It was built before a search switched to fp16.
        if self._scaling and call.label != "zero_grad":
            reason = "the script uses its gradients during the backward pass, while they are scaled"
            raise Declined(KEY, reason)
        if not self._flags or call.label == "zero_grad":
            return
        if any(isinstance(s, torch.amp.GradScaler) and s.is_enabled() for s in call.args[:1]):
            self._fall_back("the script scales its loss itself, with a GradScaler")
            self._flags = []
            return
        if self._overflowed is None:
            # Where gradients are averaged after the backward pass, another rank's overflow has
            # arrived only now, and all must skip together.
            self._flags += self._unscale(1.0)
        if call.label != "step":
            return
        if self._overflowed is None:
            self._overflowed = any(flag.item() for flag in self._flags)
            self._adapt()
        if self._overflowed:
            # An optimizer passes over a parameter that has no gradient.
            self._hidden = [(p, p.grad) for p in parameters_of(call.subject)]
            for parameter, _ in self._hidden:
                parameter.grad = None

    def _optimizer_ended(self, call: Call) -> None:
        while call.label == "step" and self._hidden:
            parameter, gradient = self._hidden.pop()
            parameter.grad = gradient

    def _fall_back(self, reason: str) -> None:
        fall_back(KEY, reason)
        self.fallen_back = True

    def _adapt(self) -> None:
        buffers, self._buffers = self._buffers, {}
        if self._overflowed:
            # An activation that overflowed would stay in BatchNorm's statistics for good.
            for saved in buffers.values():
                saved.restore_where_not_finite()
            if self._scale <= 1:
                self._fall_back("gradients overflow in fp16 without any loss scaling")
            self._scale, self._patience, self._good_updates = self._scale / 2, _UPDATES_TO_GROW, 0
            return
        self._good_updates += 1
        if self._good_updates == self._patience:
            self._scale, self._good_updates = min(2 * self._scale, _LARGEST_SCALE), 0

    def _unscale(self, factor: float) -> list[torch.Tensor]:
        return [private.scale_and_check(each, factor) for each in self._gradients(stepped=True)]

    def _gradients(self, stepped: bool) -> Iterable[list[torch.Tensor]]:
        """Those of optimizers' parameters or all others, in groups that one kernel can take."""
        leaves = {id(p): p for optimizer in self._optimizers for p in parameters_of(optimizer)}
        if not stepped:
            sources = (s.parameters() if isinstance(s, nn.Module) else [s] for s in self._sources)
            leaves = {id(p): p for source in sources for p in source if id(p) not in leaves}
        groups = defaultdict(list)
        for leaf in leaves.values():
            if (gradient := leaf.grad) is not None:
                values = private.sparse_values(gradient) if gradient.is_sparse else gradient
                groups[type(values), values.device, values.dtype].append(values.detach())
        return groups.values()
