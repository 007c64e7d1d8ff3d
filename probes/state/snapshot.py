"""A digest of all that a dataset's samples may depend on: what pickling reaches, in a hash."""

import copyreg
import ctypes
import gc
import io
import mmap
import os
import pickle
import random
import time
import types
import warnings
from collections.abc import Iterator
from dataclasses import dataclass, field
from multiprocessing import managers, shared_memory, sharedctypes
from typing import Any

import numpy as np
import torch
from xxhash import xxh3_128

from .code import HANDLE_PACKAGES, class_contents, function_contents, is_followed, package_of
from .methods import method_contents

GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
_C_VALUES: Any = (ctypes.c_int.__mro__[1], ctypes.Array, ctypes.Structure)
_DICT_VIEWS: tuple[type, ...] = (type({}.keys()), type({}.values()), type({}.items()))
_PLUMBING = {"builtins", "weakref", "ctypes", "_ctypes", "_cffi_backend", "_struct", "_contextvars"}
_LARGEST_MAP_READ = 64 << 20
# A comparison that takes longer costs more than it saves.
_LONGEST_S = 20.0
_OBJECTS_GLANCED_AT = 64
_MOST_GLANCED_ITEMS = 256


class Uncomparable(Exception):
    """The message completes "The dataset ..."."""


@dataclass
class Snapshot:
    # Of everything but the handles and the generators' states.
    content: bytes = b""
    # The same, without the memory that is shared with workers.
    private: bytes = b""
    # Files, connections and tensors on a device. Held, so that their identities stay their own.
    handles: list[Any] = field(default_factory=list)
    generators: list[Any] = field(default_factory=list)
    # The states of those generators that workers would not seed anew.
    draws: list[object] = field(default_factory=list)
    # The attributes of the first few objects, and a copy of each.
    attributes: list[tuple[dict[str, Any], dict[str, Any]]] = field(default_factory=list)
    cpu_s: float = 0.0

    def has_handles_of(self, other: "Snapshot") -> bool:
        return [*map(id, self.handles)] == [*map(id, other.handles)]

    def is_as_copied(self, copied: "Snapshot") -> bool:
        """Whether workers that were started at `copied` hold what new ones would."""
        same = (self.private, self.draws) == (copied.private, copied.draws)
        return same and self.has_handles_of(copied)


def take(roots: object, portable: bool = False) -> Snapshot:
    """A `portable` content is equal in other processes, for which more has to be read."""
    began, digester = time.thread_time(), _Digester(portable)
    try:
        with warnings.catch_warnings(action="ignore"):
            snapshot = digester.digest(roots)
    except Uncomparable:
        raise
    except Exception as error:  # It ran the script's own `__reduce__`, or went too deep.
        raise Uncomparable(f"holds something that cannot be compared ({error!r})") from error
    snapshot.cpu_s = time.thread_time() - began
    return snapshot


def state_of(generator: Any) -> object:
    if isinstance(generator, torch.Generator):
        return generator.get_state().numpy().tobytes()
    if isinstance(generator, random.SystemRandom):
        return None
    return generator.getstate() if isinstance(generator, random.Random) else pickle.dumps(generator)


def file_version(path: Any) -> tuple[int, ...] | None:
    try:
        found = os.stat(path)
    except (OSError, ValueError):
        return None
    return found.st_ino, found.st_size, found.st_mtime_ns


class _Sink:
    def __init__(self) -> None:
        self.hash = xxh3_128()
        self._deadline = time.monotonic() + _LONGEST_S

    def write(self, data: Any) -> None:
        self.hash.update(data.raw() if isinstance(data, pickle.PickleBuffer) else data)
        if time.monotonic() > self._deadline:
            raise Uncomparable(f"takes over {_LONGEST_S:.0f} s to compare")


class _Digester(pickle.Pickler):
    """pickle walks containers at the speed of C. What it writes here is never loaded."""

    def __init__(self, portable: bool) -> None:
        self._sink = _Sink()
        super().__init__(self._sink, protocol=5)
        self._portable = portable
        self._snapshot = Snapshot()
        # Functions and classes wait their turn, or a chain of calls would overflow the stack.
        self._code: list[Any] = []
        self._in_code = False
        # Each array's digest, and whether it lies in shared memory.
        self._arrays: list[tuple[bytes, bool]] = []

    def digest(self, roots: object) -> Snapshot:
        self.dump((roots, os.getcwd()))
        self._in_code = True
        for each in self._code:
            self.dump(class_contents(each) if isinstance(each, type) else function_contents(each))
        stream, snapshot = self._sink.hash.digest(), self._snapshot
        snapshot.content = xxh3_128(b"".join([stream, *(d for d, _ in self._arrays)])).digest()
        unshared = (digest for digest, shared in self._arrays if not shared)
        snapshot.private = xxh3_128(b"".join([stream, *unshared])).digest()
        return snapshot

    def reducer_override(self, value: Any) -> Any:
        if value is object:
            return NotImplemented
        return object, (), (self._contents(value),)

    def _contents(self, value: Any) -> object:
        kind = type(value)
        if issubclass(kind, type) or kind is types.FunctionType:
            self._code.append(value)
            return value.__qualname__
        if kind is types.CodeType:
            return value.co_code, value.co_consts, value.co_names
        if issubclass(kind, types.ModuleType):
            return value.__name__
        if kind is types.MethodType:
            return method_contents(value)
        if kind in (staticmethod, classmethod):
            return value.__func__
        if kind is property:
            return value.fget
        if kind is types.GeneratorType:
            # Its frame holds the iterators of its loops.
            frame = value.gi_frame
            return frame and (frame.f_lasti, [*filter(_is_no_frame, gc.get_referents(value))])
        if issubclass(kind, GENERATORS):
            return self._generator(value)
        if issubclass(kind, torch.Tensor):
            return self._tensor(value)
        if issubclass(kind, np.ndarray):
            return self._array(value)
        if (shared := _shared_bytes(value)) is not None:
            self._hash(shared, shared=True)
            return None
        if value is os.environ or package_of(kind.__module__) == "autotune":
            # The variables that code names are compared there. Ours is a wrapper or a cache.
            return kind.__name__, getattr(value, "dataset", None)
        if self._is_handle(value):
            return self._handle(value)
        if _is_mapped_arrow_buffer(value) and not self._portable:
            return value.address, value.size
        return kind, self._object(value)

    def _generator(self, generator: Any) -> object:
        self._snapshot.generators.append(generator)
        if not any(generator is each for each in _global_generators()):
            self._snapshot.draws.append(state_of(generator))
        return type(generator).__name__

    def _tensor(self, tensor: torch.Tensor) -> object:
        if tensor.is_meta:
            return tensor.shape
        if not (tensor.is_cpu or self._portable):
            # A forked worker cannot read it.
            return self._handle(tensor), tensor._version
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_quantized:
            return self._object(tensor)
        plain = tensor.detach().as_subclass(torch.Tensor).cpu().resolve_conj().resolve_neg()
        flat = plain.contiguous().view(-1).as_strided((plain.numel(),), (1,))
        self._hash(flat.view(torch.uint8).numpy(), shared=tensor.is_cpu and tensor.is_shared())
        return str(tensor.dtype), tuple(tensor.shape)

    def _array(self, array: Any) -> object:
        mapped, base = None, array
        while isinstance(base, np.ndarray):
            mapped, base = base if isinstance(base, np.memmap) else mapped, base.base
        mode = mapped.mode if mapped is not None and isinstance(base, mmap.mmap) else "c"
        is_file = mode != "c"
        # Workers see what is written to the file, and reading all of it would take too long.
        if mapped is not None and is_file and (mode == "r" or array.nbytes > _LARGEST_MAP_READ):
            self._hash(repr(file_version(mapped.filename)).encode(), shared=True)
            start = array.ctypes.data - mapped.ctypes.data + mapped.offset
            return str(mapped.filename), start, array.shape, array.strides, str(array.dtype)
        if array.dtype.hasobject or isinstance(array, np.ma.MaskedArray):
            return array.tolist()
        ordered = array.T if array.flags.f_contiguous else array
        self._hash(np.ascontiguousarray(ordered).reshape(-1).view(np.uint8), shared=is_file)
        return str(array.dtype), array.shape, array.flags.f_contiguous

    def _hash(self, data: Any, shared: bool) -> None:
        self._arrays.append((xxh3_128(data).digest(), shared))
        self._sink.write(b"")

    def _is_handle(self, value: Any) -> bool:
        kind = type(value)
        if issubclass(kind, io.IOBase | mmap.mmap):
            return kind not in (io.BytesIO, io.StringIO)
        package = package_of(kind.__module__)
        # Each call sets its padding and truncation, and what it is made of is large.
        is_tokenizer = package == "tokenizers" and not self._portable
        return is_tokenizer or (package in HANDLE_PACKAGES and kind.__name__ != "_local")

    def _handle(self, value: Any) -> object:
        self._snapshot.handles.append(value)
        source = getattr(value, "file", value) if "h5py" in type(value).__module__ else value
        path = _path_of(source)
        return type(value).__name__, path and (path, file_version(path))

    def _object(self, value: Any) -> object:
        kind, attributes = type(value), getattr(value, "__dict__", None)
        glanced = self._snapshot.attributes
        few = type(attributes) is dict and len(attributes) <= _MOST_GLANCED_ITEMS
        if few and attributes and len(glanced) < _OBJECTS_GLANCED_AT:
            glanced.append((attributes, dict(attributes)))
        if kind in (types.MappingProxyType, memoryview, *_DICT_VIEWS):
            return dict(value) if kind is types.MappingProxyType else list(value)
        # The script's own `__getstate__` may leave out what its samples depend on.
        own = object.__getstate__(value) if attributes and is_followed(kind.__module__) else None
        constructor: object = kind.__new__
        if own and constructor is object.__new__:
            return own
        try:
            reduce = copyreg.dispatch_table.get(kind)
            parts: Any = reduce(value) if reduce else value.__reduce_ex__(5)
        except Exception:
            return self._unpicklable(value, attributes)
        if isinstance(parts, str):
            return parts, getattr(value, "__wrapped__", None)
        return own, parts[:3], [list(items or ()) for items in parts[3:5]]

    def _unpicklable(self, value: Any, attributes: Any) -> object:
        kind = type(value)
        if attributes is not None and not isinstance(value, Iterator):
            return dict(attributes)
        is_plumbing = self._in_code or package_of(kind.__module__) in _PLUMBING
        if is_plumbing and not isinstance(value, Iterator):
            return self._handle(value)
        raise Uncomparable(f"holds a {kind.__name__}, whose state cannot be compared")


def _global_generators() -> tuple[object, ...]:
    methods: tuple[Any, ...] = (random.seed, np.random.random_sample)
    return *(method.__self__ for method in methods), torch.default_generator


def _is_no_frame(value: object) -> bool:
    return not isinstance(value, types.FrameType)


def _path_of(handle: Any) -> str | None:
    try:
        path = getattr(handle, "name" if isinstance(handle, io.IOBase) else "filename")
    except Exception:
        return None
    # A log grows with every line, and is not data.
    writes = isinstance(handle, io.IOBase) and (handle.closed or not handle.readable())
    return os.fspath(path) if isinstance(path, str | os.PathLike) and not writes else None


def _is_mapped_arrow_buffer(value: Any) -> bool:
    kind = type(value)
    return (kind.__module__, kind.__name__) == ("pyarrow.lib", "Buffer") and not value.is_mutable


def _shared_bytes(value: Any) -> Any:
    """The value, if another process can change it."""
    kind = type(value)
    if issubclass(kind, sharedctypes.SynchronizedBase):
        return bytes(value.get_obj())
    if issubclass(kind, _C_VALUES):
        return bytes(value)
    if issubclass(kind, shared_memory.SharedMemory):
        return value.buf
    if issubclass(kind, managers.BaseProxy):
        return take(value._getvalue(), portable=True).content
    if (kind.__module__, kind.__name__) == ("multiprocessing.synchronize", "Event"):
        return bytes([value.is_set()])
    return None
