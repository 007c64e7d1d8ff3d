"""Convolutions with the channel as the innermost dimension, which tensor cores prefer."""

import copy
from collections.abc import Iterator
from typing import Any

import torch
from torch import nn
from torch.nn.parameter import is_lazy


def channels_last(model: nn.Module) -> nn.Module:
    """Store the weights of the model's 2-D convolutions channels last, and return the model.

    Call it before the DDP wrap. Activations follow the weights, so the model must use `.reshape`
    where it has `.view` across channels. Other tensors of four dimensions stay as they are.
    """
    weights = list(convolution_weights(model))
    if not weights:
        raise ValueError("the model has no 2-D convolution")
    for weight in weights:
        weight.data = weight.data.to(memory_format=torch.channels_last)
    return model


def in_default_layout(state: dict[Any, Any]) -> dict[Any, Any]:
    """A model's or an optimizer's state dict, for saving.

    safetensors refuses any other layout, and a fused optimizer that resumes in the default one
    would misread the moments.
    """

    def converted(value: Any) -> Any:
        if isinstance(value, dict):
            return in_default_layout(value)
        return value.contiguous() if torch.is_tensor(value) and value.dim() == 4 else value

    copied = copy.copy(state)  # With a model's versions, which say how to load it.
    copied.update({key: converted(value) for key, value in state.items()})
    return copied


def convolution_weights(model: nn.Module) -> Iterator[nn.Parameter]:
    for layer in model.modules():
        if isinstance(layer, nn.Conv2d | nn.ConvTranspose2d):
            yield from (p for p in layer.parameters() if not is_lazy(p) and p.dim() == 4)
