"""Serves a `.view` across channels that first comes after an update, under `channels_last`."""

from collections.abc import Iterable
from typing import Any

import torch
from torch import nn

from ...errors import Declined
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled
from ..common import private
from ..common.fallback import fall_back
from ..common.models import before_each_step
from .constants import KEY

# How torch words it.
NO_VIEW = "view size is not compatible"
VIEWED = "the script calls `.view` across an image's channels. Use `.reshape` there"
_SHARED = f"{VIEWED}: it keeps a view or slice of that weight, which another layout would not share"
_WRITTEN = "the script writes through a `.view` of a slice, across an image's channels"


class LateViews:
    def __init__(self, runtime: Runtime, weights: Iterable[nn.Parameter]) -> None:
        self._runtime, self._weights = runtime, weights
        self._installed = False
        # Weights that are in the default layout until the next backward pass.
        self._lent: list[nn.Parameter] = []
        # The memory that they had meanwhile, which nothing may use after the next step.
        self._given_up: list[torch.Tensor] = []
        # Of the slices for which the script got a copy.
        self._versions: list[torch.Tensor] = []
        runtime.on_update(self._updated)
        runtime.subscribe(["backward"], self._take_back)
        before_each_step(runtime, self._check)

    def _updated(self, optimizer: object) -> None:
        if not self._installed:
            self._installed = True
            for name in ("view", "view_as"):
                self._runtime.wrap(torch.Tensor, name, self._viewing)

    def _viewing(self, view: Function, tensor: torch.Tensor, /, *args: Any, **kwargs: Any) -> Any:
        try:
            return view(tensor, *args, **kwargs)
        except RuntimeError as error:
            if NO_VIEW not in str(error) or type(tensor) not in (torch.Tensor, nn.Parameter):
                raise
        return view(self._made_contiguous(tensor), *args, **kwargs)

    @never_compiled
    def _made_contiguous(self, tensor: torch.Tensor) -> torch.Tensor:
        """In place where that is possible, since the script may write through its view."""
        fall_back(KEY, VIEWED, "for the tensors that it views")
        for weight in self._weights:
            if weight.untyped_storage() is tensor.untyped_storage():
                others = private.tensors_on_storage(weight) - len({id(weight), id(tensor)})
                if others or not weight.is_set_to(tensor):
                    raise Declined(KEY, _SHARED)
                with torch.inference_mode(False):
                    weight.data = tensor.data = weight.data.contiguous()
                self._lent.append(weight)
                return tensor
            if weight.grad is not None and weight.grad.is_set_to(tensor):
                # The tensor itself may be DDP's view of its bucket.
                weight.grad = weight.grad.contiguous()
                return weight.grad
        if private.is_view(tensor):
            copy = tensor.contiguous()
            self._versions.append(private.version_counter_of(copy))
            return copy
        tensor.data = tensor.data.contiguous()
        return tensor

    def _take_back(self, call: Call) -> None:
        """DDP reads a bucket in the layout that the weight has now, and wrote it in the old one."""
        while self._lent:
            weight = self._lent.pop()
            self._given_up.append(weight.data)
            weight.data = weight.data.clone(memory_format=torch.channels_last)

    def _check(self, optimizer: object) -> None:
        if any(private.tensors_on_storage(each) > 1 for each in self._given_up):
            raise Declined(KEY, _SHARED)
        if any(map(private.version_of, self._versions)):
            raise Declined(KEY, _WRITTEN)
        self._given_up.clear()
        self._versions.clear()
