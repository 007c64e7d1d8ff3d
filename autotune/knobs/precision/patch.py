"""Runs each training call of a model in the chosen precision."""

from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.device import compute_device
from ...probes.runtime import cuda
from ...probes.runtime.events import Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled
from ...probes.runtime.tensors import dtype_name
from ..common.fallback import fall_back
from ..common.models import around_models, require_by_first_update
from ..common.values import DTYPES
from .constants import KEY
from .loss_scaling import LossScaling
from .recurrent import RecurrentLayers
from .widening import widened


class Autocasting:
    def __init__(self, value: str, runtime: Runtime) -> None:
        self._value = value
        self._dtype: torch.dtype | None = getattr(torch, DTYPES[value]) if value in DTYPES else None
        self._scaling = LossScaling(runtime) if value == "fp16" else None
        self._recurrent = RecurrentLayers(runtime.patcher) if value == "bf16" else None
        self._devices: Any = WeakIdKeyDictionary()
        self._called = False
        self._runtime = runtime
        around_models(runtime, self._calling)
        reason = "the script calls no torch.nn.Module that has parameters"
        require_by_first_update(runtime, KEY, lambda: self._called, reason)

    def _calling(self, call: Function, model: nn.Module, /, *args: Any, **kw: Any) -> Any:
        device = self._device_to_cast_on(model, (args, kw))
        if device is None:
            return call(model, *args, **kw)
        with torch.autocast(device, self._dtype):
            output = call(model, *args, **kw)
        # The script's loss and metrics were written for float32, and `.numpy()` has no bfloat16.
        return widened(output)

    @never_compiled
    def _device_to_cast_on(self, model: nn.Module, inputs: object) -> str | None:
        if self._scaling and self._scaling.fallen_back:
            return None
        if model not in self._devices:
            self._devices[model] = self._prepare(model)
        device: str | None = self._devices[model]
        if device is None:
            return None
        self._called = True
        if torch.is_autocast_enabled(device):
            own = torch.get_autocast_dtype(device)
            if own != self._dtype:
                _leave(model, f"the script has its own autocast, to {dtype_name(own)}")
            return None
        if self._scaling:
            self._scaling.include(model, inputs)
        return device if self._dtype else None

    def _prepare(self, model: nn.Module) -> str | None:
        largest = max(model.parameters(), key=torch.Tensor.numel)
        device = compute_device([largest])
        if largest.dtype != torch.float32:
            if any(parameter.requires_grad for parameter in model.parameters()):
                _leave(model, f"the script keeps its parameters in {dtype_name(largest.dtype)}")
            return None
        if reason := self._obstacle(device):
            _leave(model, reason)
            return None
        if self._value == "tf32":
            # Set this late so that it is not undone by the script's own start-up.
            own = "high" if torch.backends.cuda.matmul.fp32_precision == "tf32" else "highest"
            self._runtime.on_switch_off(lambda: torch.set_float32_matmul_precision(own))
            torch.set_float32_matmul_precision("high")
        if self._recurrent and device.type == "cuda" and not torch.is_autocast_enabled("cuda"):
            self._recurrent.keep_in_float32(model)
        return device.type

    def _obstacle(self, device: torch.device) -> str | None:
        if device.type != "cuda":
            if self._value == "tf32":
                return f"TF32 needs a CUDA device, and the model is on {device.type}"
        elif self._value in ("tf32", "bf16") and not _has_ampere_formats(device):
            return f"{cuda.device_name(device)} has no {self._value} units"
        elif self._value == "fp32" and torch.backends.cuda.matmul.fp32_precision == "tf32":
            return "the script turns TF32 on itself"
        return None


def _leave(model: nn.Module, reason: str) -> None:
    """Only this call or model, since other ranks may never come here."""
    fall_back(KEY, reason, f"for {type(model).__name__}")


def _has_ampere_formats(device: torch.device) -> bool:
    return torch.version.hip is not None or cuda.major_capability(device) >= 8
