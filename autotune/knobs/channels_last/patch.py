"""Stores convolutions' weights channels last. Their inputs and outputs then follow."""

import sys
from types import ModuleType
from typing import Any
from weakref import WeakSet

import torch
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime import seams
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function, when_imported
from ...remedies.fused import match_layouts
from ..common.fallback import fall_back
from ..common.models import before_each_step, require_by_first_update
from .constants import KEY, NO_CONVOLUTION, SHARDED
from .late_views import NO_VIEW, VIEWED, LateViews


class Layouts:
    def __init__(self, runtime: Runtime, channels_last: bool) -> None:
        self._channels_last = channels_last
        self._converted: Any = WeakIdKeyDictionary()
        self._seen: Any = WeakIdKeyDictionary()
        runtime.subscribe(["forward"], lambda call: self._meet(call.subject))
        if not channels_last:
            return
        # DDP lays its buckets out as the weights are when it is built.
        seams.DDP_INIT.wrap(runtime.patcher, self._wrapping)
        runtime.subscribe(["forward", "inference", "backward"], ended=_name_the_key)
        before_each_step(runtime, match_layouts)
        self._optimizers: WeakSet[Optimizer] = WeakSet()
        before_each_step(runtime, self._stepping)
        runtime.on_switch_off(self._restore)
        LateViews(runtime, self._converted)
        seams.OPTIMIZER_STATE_DICT.wrap(runtime.patcher, _saving_state)

        def patch(module: ModuleType) -> None:
            for name in ("save", "save_file"):
                runtime.patcher.wrap(module, name, _saving_safetensors)

        when_imported("safetensors.torch", patch)
        require_by_first_update(runtime, KEY, lambda: self._converted, NO_CONVOLUTION)

    def _stepping(self, optimizer: Optimizer) -> None:
        if optimizer not in self._optimizers:
            self._optimizers.add(optimizer)
            self._match_state(optimizer)

    def _restore(self) -> None:
        for weight, was_contiguous in self._converted.items():
            if was_contiguous:
                _lay_out(weight, torch.contiguous_format)
        for optimizer in self._optimizers:
            self._match_state(optimizer)

    def _match_state(self, optimizer: Optimizer) -> None:
        """As if the optimizer had made its state for the weights as they are now."""
        for weight in self._converted:
            state = optimizer.state.get(weight, {})
            for key, value in state.items():
                alike = type(value) is torch.Tensor and value.shape == weight.shape
                if alike and value.stride() != weight.stride():
                    state[key] = value.new_empty_strided(weight.shape, weight.stride()).copy_(value)

    def _wrapping(
        self, original: Function, ddp: Any, /, module: Any, *args: Any, **kw: Any
    ) -> None:
        self._meet(module)
        original(ddp, module, *args, **kw)

    def _meet(self, model: nn.Module) -> None:
        if model in self._seen:
            return
        self._seen[model] = True
        wrappers = (each for each in model.modules() if isinstance(each, DistributedDataParallel))
        # DDP would misread the gradients of a weight whose layout changes under it.
        wrapped = {layer for wrapper in wrappers for layer in wrapper.modules()}
        for layer in model.modules():
            if self._channels_last and layer in wrapped:
                continue
            if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
                for weight in layer.parameters():
                    if not is_lazy(weight) and weight.dim() == 4:
                        self._convert(weight)

    def _convert(self, weight: nn.Parameter) -> None:
        if not self._channels_last:
            if not weight.is_contiguous():
                fall_back(KEY, "the script changes its weights' layout itself")
        elif type(weight) is not nn.Parameter:
            fall_back(KEY, SHARDED, "for one model")
        else:
            self._converted.setdefault(weight, weight.is_contiguous())
            _lay_out(weight, torch.channels_last)


def _lay_out(weight: nn.Parameter, layout: torch.memory_format) -> None:
    # Unlike `contiguous`, this also restrides a tensor that fits both layouts.
    strides = torch.empty_like(weight, device="meta", memory_format=layout).stride()
    if weight.stride() != strides:
        weight.data = torch.empty_like(weight.data, memory_format=layout).copy_(weight.data)
        if weight.grad is not None:
            weight.grad = torch.empty_like(weight.data).copy_(weight.grad)


def _name_the_key(call: Call) -> None:
    error = None if call.returned else sys.exception()
    if isinstance(error, RuntimeError) and NO_VIEW in str(error):
        raise Declined(KEY, VIEWED) from error


def _saving_state(original: Function, optimizer: Optimizer) -> Any:
    """A fused optimizer that resumed in the default layout would misread these moments."""
    saved = original(optimizer)
    saved["state"] = {
        index: _in_default_layout(state) if isinstance(state, dict) else state
        for index, state in saved["state"].items()
    }
    return saved


def _saving_safetensors(original: Function, /, tensors: Any, *args: Any, **kwargs: Any) -> Any:
    """That format refuses any other layout."""
    return original(_in_default_layout(tensors), *args, **kwargs)


def _in_default_layout(values: dict[str, Any]) -> dict[str, Any]:
    return {
        key: value.contiguous() if torch.is_tensor(value) and value.dim() == 4 else value
        for key, value in values.items()
    }
