"""Copies of a model's buffers, by which a forward pass can be taken back."""

import torch
from torch import nn

from . import private


class SavedBuffers:
    def __init__(self, model: nn.Module) -> None:
        self._places = [
            (layer, name, buffer)
            for layer in model.modules()
            for name, buffer in layer.named_buffers(recurse=False)
            if type(buffer) is torch.Tensor
            and buffer.layout == torch.strided
            and buffer.dtype != torch.bool
        ]
        self._copies = private.copies([buffer for _, _, buffer in self._places])

    def restore(self) -> None:
        for (layer, name, buffer), copy in zip(self._places, self._copies, strict=True):
            setattr(layer, name, buffer)
            _write(buffer, copy)

    def restore_where_not_finite(self) -> None:
        for (layer, name, _), copy in zip(self._places, self._copies, strict=True):
            buffer = getattr(layer, name, None)
            if buffer is not None and (buffer.shape, buffer.device) == (copy.shape, copy.device):
                _write(buffer, torch.where(buffer.isfinite(), buffer, copy))


def _write(buffer: torch.Tensor, values: torch.Tensor) -> None:
    # Through `data`, since a graph that still waits for its backward pass checks the version. An
    # expanded buffer cannot be written to, by the model either.
    if buffer.shape == values.shape and 0 not in buffer.stride() and not buffer.is_inference():
        buffer.data.copy_(values)
