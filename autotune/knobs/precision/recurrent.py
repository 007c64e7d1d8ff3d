"""Keeps recurrent layers on a GPU out of autocast to bf16.

Autocast runs cuDNN's in fp16, whatever type it was given. Without loss scaling, their small
gradients would then become zero.
"""

from typing import Any
from weakref import WeakSet

import torch
from torch import nn

from ...probes.runtime.patching import Function, Patcher
from ...probes.runtime.private import MODULE_CALL, never_compiled
from .widening import widened


class RecurrentLayers:
    def __init__(self, patcher: Patcher) -> None:
        self._layers: WeakSet[nn.Module] = WeakSet()
        # Not `forward`, which TorchScript compiles from its source.
        patcher.wrap(nn.RNNBase, MODULE_CALL, self._calling)

    def keep_in_float32(self, model: nn.Module) -> None:
        self._layers.update(each for each in model.modules() if isinstance(each, nn.RNNBase))

    @never_compiled
    def _calling(self, original: Function, layer: nn.Module, /, *args: Any, **kw: Any) -> Any:
        if layer not in self._layers or not torch.is_autocast_enabled("cuda"):
            return original(layer, *args, **kw)
        with torch.autocast("cuda", enabled=False):
            return original(layer, *widened(args), **widened(kw))
