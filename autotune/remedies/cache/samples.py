"""Samples as bytes. Equal samples give equal bytes, and each reading gives a copy of its own."""

import io
import pickle
from typing import Any

import torch

from ..deflated_archive import bytes_of


class Uncacheable(ValueError):
    """The dataset's samples cannot be kept. The message completes "The dataset ..."."""


def encode(sample: object) -> bytes:
    buffer = io.BytesIO()
    pickler = _Encoder(buffer, protocol=5)
    pickler.fast = True  # Without a memo, it does not matter which objects are one and the same.
    try:
        pickler.dump(sample)
    except Uncacheable:
        raise
    except Exception as error:
        raise Uncacheable(f"returns samples that cannot be pickled ({error})") from error
    return buffer.getvalue()


def decode(data: bytes) -> Any:
    return pickle.loads(data)


class _Encoder(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        if not isinstance(value, torch.Tensor):
            return NotImplemented
        if not value.is_cpu:
            raise Uncacheable(f"returns tensors on {value.device}")
        if value.layout != torch.strided or value.is_nested or value.is_quantized:
            raise Uncacheable("returns sparse, nested or quantized tensors")
        if value.requires_grad:
            raise Uncacheable("returns tensors that require gradients")
        # torch would pickle all of the storage that a sample is a view of.
        return _tensor, (*tensor_parts(value), type(value)), vars(value) or None, None, None, _set


def tensor_parts(tensor: torch.Tensor, copy: bool = True) -> tuple[Any, ...]:
    """Its bytes, type, shape and strides. Without `copy` it must be contiguous, and stay alive."""
    plain = tensor.detach().as_subclass(torch.Tensor)
    plain = plain.clone() if copy else plain
    start = plain.storage_offset() * plain.element_size()
    data = bytes_of(plain.untyped_storage())[start : start + plain.nbytes]
    return bytes(data) if copy else data, plain.dtype, tuple(plain.shape), plain.stride()


def _tensor(
    data: bytes, dtype: torch.dtype, shape: tuple[int, ...], strides: tuple[int, ...], kind: type
) -> torch.Tensor:
    tensor = torch.empty_strided(shape, strides, dtype=dtype, device="cpu")
    if data:
        bytes_of(tensor.untyped_storage())[:] = data
    return tensor if kind is torch.Tensor else tensor.as_subclass(kind)


def _set(tensor: torch.Tensor, attributes: dict[str, Any]) -> None:
    vars(tensor).update(attributes)
