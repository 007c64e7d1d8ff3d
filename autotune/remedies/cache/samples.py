"""Samples as bytes, of which each reading gives a copy of its own."""

import io
import pickle
from typing import Any

import torch

from ..deflated_archive import bytes_of


class Uncacheable(ValueError):
    """The dataset's samples cannot be kept. The message completes "The dataset ..."."""


def encode(sample: object) -> bytes:
    return _pickled(sample, _Encoder)


def decode(data: bytes) -> Any:
    return pickle.loads(data)


def canonical(value: object) -> bytes:
    """Equal values give equal bytes, whichever of their parts are one and the same object."""
    try:
        return _pickled(value, _Encoder, memo=False)
    except Uncacheable:
        return _pickled(value, _StringsByValue)  # A value that refers to itself needs the memo.


def are_equal(first: bytes, second: bytes) -> bool:
    """Another load may share parts, name a class, or order a set, in another way."""
    return first == second or canonical(decode(first)) == canonical(decode(second))


def _pickled(sample: object, kind: type[pickle.Pickler], memo: bool = True) -> bytes:
    buffer = io.BytesIO()
    pickler = kind(buffer, protocol=5)
    pickler.fast = not memo
    try:
        pickler.dump(sample)
    except Uncacheable:
        raise
    except Exception as error:
        raise Uncacheable(f"returns samples that cannot be pickled ({error})") from error
    return buffer.getvalue()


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


class _StringsByValue(_Encoder):
    """Whether two equal strings are one object is up to the interpreter."""

    def persistent_id(self, value: Any) -> str | None:
        return repr(value) if type(value) in (str, bytes) else None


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
