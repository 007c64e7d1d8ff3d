"""Turns the half-precision tensors inside a value into float32."""

import dataclasses
from copy import copy
from typing import Any

import torch

from ...probes.runtime.private import never_compiled


@never_compiled
def widened(value: Any) -> Any:
    """Both half types: under autocast, an operator may choose its own."""
    if isinstance(value, torch.Tensor):
        return value.float() if value.dtype in (torch.float16, torch.bfloat16) else value
    if isinstance(value, list | tuple):
        items = [widened(item) for item in value]
        return getattr(value, "_make", type(value))(items)
    if isinstance(value, dict):
        value = copy(value)
        for key, item in list(value.items()):
            value[key] = widened(item)
    elif dataclasses.is_dataclass(value) and not isinstance(value, type):
        value = copy(value)
        for field in dataclasses.fields(value):
            object.__setattr__(value, field.name, widened(getattr(value, field.name)))
    return value
