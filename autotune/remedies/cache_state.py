"""A digest of all that a dataset's samples may depend on, equal in processes where that is."""

import ctypes
import functools
import hashlib
import io
import mmap
import os
import pickle
import types
from collections.abc import Callable, Iterator
from multiprocessing import managers, shared_memory, sharedctypes
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from ..probes.runtime.ranks import distributed
from . import dataset_state
from .cache_samples import tensor_parts
from .dataset_state import GENERATORS, GLANCE, OPAQUE_PACKAGES, is_the_users

# What a batch may spend on digests, in objects and KiB: about a millisecond.
_WORK_PER_BATCH = 1000
_SMALL_BYTES = 4096
_C_VALUES: Any = (ctypes.c_int.__mro__[1], ctypes.Array, ctypes.Structure)
# Python fills these in as a class is used, and the rest say nothing of what it loads.
_NO_STATE = {
    *("__slotnames__", "__module__", "__dict__", "__weakref__", "__annotations__", "_abc_impl"),
    *("__init__", "__post_init__", "__orig_bases__", "__parameters__", "__dataclass_fields__"),
    *("__annotate_func__", "__annotations_cache__", "__repr__"),
}


class State:
    """A small dataset is digested at every batch. A large one is so less often, and is glanced at
    in between."""

    def __init__(self, dataset: object) -> None:
        self._dataset = dataset
        self.refresh()

    def refresh(self) -> None:
        sink = _Sink()
        pickler = _Digester(sink)
        pickler.dump((self._dataset, os.getcwd()))
        self.digest = sink.hash.digest()
        self.generators = pickler.generators
        self._shared = pickler.shared
        self._batches_left = (pickler.objects + sink.size // 1024) // _WORK_PER_BATCH
        self._glanced = self._glance() if self._batches_left else None

    def changed(self, surely: bool = False) -> bool:
        """Since the last look. With `surely`, however much it costs to know."""
        before = self.digest
        if surely or not self._batches_left or self._glance() != self._glanced:
            self.refresh()
        else:
            self._batches_left -= 1
        return self.digest != before

    def _glance(self) -> object:
        return dataset_state.fingerprint(self._dataset, GLANCE), [read() for read in self._shared]


class _Sink:
    def __init__(self) -> None:
        self.hash, self.size = hashlib.sha256(), 0

    def write(self, data: Any) -> None:
        view = data.raw() if isinstance(data, pickle.PickleBuffer) else memoryview(data)
        self.hash.update(view)
        self.size += view.nbytes


class _Digester(pickle.Pickler):
    """pickle walks containers at the speed of C. What it writes here is never loaded."""

    def __init__(self, sink: _Sink) -> None:
        super().__init__(sink, protocol=5)
        self._sink = sink
        self.objects = 0
        self.generators: list[Any] = []
        # They read the values that another process can change.
        self.shared: list[Callable[[], object]] = []

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        self.objects += 1
        return object, (), (self._contents(value),)

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, type):
            return value.__qualname__, list(_class_contents(value))
        if kind is types.FunctionType:
            return value.__qualname__, list(_function_contents(value))
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names
        if kind is types.ModuleType:
            return value.__name__
        if kind in (types.MethodType, staticmethod, classmethod):
            return getattr(value, "__self__", None), value.__func__
        if kind is property:
            return value.fget
        if issubclass(kind, GENERATORS):
            self.generators.append(value)
            return kind.__name__
        if issubclass(kind, torch.Tensor | np.ndarray):
            return self._array(value)
        if read := _reader_of_shared(value):
            self.shared.append(read)
            return read()
        if issubclass(kind, io.IOBase) and kind not in (io.BytesIO, io.StringIO):
            return _file_version(getattr(value, "name", None))
        package = str(kind.__module__).partition(".")[0]
        # Such as a function of `os` that we have wrapped.
        if package in OPAQUE_PACKAGES or kind.__module__.startswith("autotune.launch"):
            return kind.__name__
        return kind, _object_contents(value)

    def _array(self, array: Any) -> object:
        if isinstance(array, torch.Tensor):
            if array.layout != torch.strided or array.is_nested or array.is_quantized:
                return _object_contents(array)
            if array.is_meta:
                return array.shape
            if array.is_cpu and array.is_shared() and array.nbytes <= _SMALL_BYTES:
                self.shared.append(lambda: tensor_parts(array))
            plain = array.detach().cpu().resolve_conj().resolve_neg().contiguous()
            self._sink.write(tensor_parts(plain, copy=False)[0])
            return str(array.dtype), tuple(array.shape)
        if isinstance(array, np.memmap) and isinstance(_base_of(array), mmap.mmap):
            # Reading it is what the cache is there to avoid.
            start = array.ctypes.data - np.frombuffer(_base_of(array), np.uint8).ctypes.data
            place = (array.offset, start, array.shape, array.strides, str(array.dtype))
            if array.mode == "r":
                version = functools.partial(_file_version, array.filename)
                self.shared.append(version)
                return version(), place
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return array.tolist()
        self._sink.write(np.ascontiguousarray(array).reshape(-1).view(np.uint8))
        return str(array.dtype), array.shape


def _base_of(array: Any) -> Any:
    while isinstance(array, np.ndarray):
        array = array.base
    return array


def _file_version(path: object) -> object:
    return (path, file_version(path)) if isinstance(path, str | os.PathLike) else None


def file_version(path: Any) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except OSError:
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


def _reader_of_shared(value: Any) -> Callable[[], object] | None:
    kind = type(value)
    if issubclass(kind, sharedctypes.SynchronizedBase):
        return lambda: bytes(value.get_obj())
    if issubclass(kind, _C_VALUES):
        return lambda: bytes(value)
    if issubclass(kind, shared_memory.SharedMemory):
        return lambda: hashlib.sha256(value.buf).digest()
    if issubclass(kind, managers.BaseProxy):
        return lambda: repr(value._getvalue())
    if kind.__module__ == "multiprocessing.synchronize" and kind.__name__ == "Event":
        return value.is_set  # type: ignore[no-any-return]
    return None


def _object_contents(value: Any) -> object:
    # The script's own `__getstate__` may leave out what its samples depend on.
    attributes = getattr(value, "__dict__", None)
    own = object.__getstate__(value) if attributes and is_the_users(type(value).__module__) else ()
    if own and not isinstance(value, list | tuple | dict | set):
        return own
    try:
        parts = value.__reduce_ex__(5)
    except Exception:  # A lock, a handle or a connection.
        return attributes and dict(attributes)
    if isinstance(parts, str):
        return parts
    return own, parts[:3], [list(items or ()) for items in parts[3:5]]


def _class_contents(kind: type) -> Iterator[object]:
    if not is_the_users(kind.__module__):
        yield kind.__module__
        return
    yield kind.__bases__
    yield {name: value for name, value in vars(kind).items() if name not in _NO_STATE}


def _function_contents(function: types.FunctionType) -> Iterator[object]:
    if not is_the_users(function.__module__):
        # It may be a decorator's wrapper around the script's own.
        yield function.__module__, getattr(function, "__wrapped__", None)
        return
    code = function.__code__
    yield code, function.__defaults__, function.__kwdefaults__, vars(function)
    yield [value for value in dataset_state.captured(function) if value is not os.environ]
    names = dataset_state.names_read(code)[1]
    if "environ" in names or "getenv" in names:
        yield [os.environ.get(name) for name in code.co_consts if isinstance(name, str)]
    if "get_rank" in names and distributed():
        yield dist.get_rank()
