"""What a dataset holds: whether it has changed, and whether a worker can take a copy of it."""

import dis
import functools
import io
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from . import private

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
_GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Their state is either shared with the workers or no part of the data.
_OPAQUE_PACKAGES = {"multiprocessing", "threading", "logging", "queue", "concurrent", "tqdm"}
_CONNECTIONS = {("sqlite3", "Connection"), ("socket", "socket")}

# How many items of a container to look at, and how many objects in all.
GLANCE, THOROUGH = (4, 150), (1024, 50_000)


def fingerprint(roots: object, effort: tuple[int, int]) -> int:
    """Changes when the objects do, short of an item that the sample of a big container misses."""
    return hash(tuple(_describe(each, effort[0]) for each in _walk(roots, *effort)))


def unfit_for_workers(roots: object) -> str | None:
    for each in _walk(roots, *THOROUGH):
        kind = type(each)
        if issubclass(kind, torch.Tensor) and not (each.is_cpu or each.is_meta):
            return f"holds tensors on {each.device}, which a worker process cannot use"
        if _is_open_file(each) or (kind.__module__, kind.__name__) in _CONNECTIONS:
            return f"holds an open {kind.__name__}, in which workers would move each other's place"
    return None


def holds_device_tensors(roots: object) -> bool:
    return any(issubclass(type(x), torch.Tensor) and not x.is_cpu for x in _walk(roots, *GLANCE))


class Reseeding:
    """A `worker_init_fn`. Without it, a generator that the dataset holds would give the same
    draws in every worker and in every epoch."""

    def __init__(self, collate: object, then: Callable[[int], None] | None) -> None:
        self._collate, self._then = collate, then

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        for each in _walk((info.dataset, self._collate), *THOROUGH):
            if issubclass(type(each), _GENERATORS):
                _reseed(each, info.seed)
        if self._then:
            self._then(worker)


def _reseed(generator: Any, seed: int) -> None:
    # Mixed with a draw of its own, so that generators that differed between ranks still do.
    if isinstance(generator, torch.Generator):
        own = torch.rand((), generator=generator, device=generator.device).item()
    else:
        own = generator.random()
    mixed = random.Random(f"{own} {seed}").getrandbits(32)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(mixed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(mixed).state
    else:
        generator.seed(mixed)


def _is_open_file(value: Any) -> bool:
    if not issubclass(type(value), io.IOBase):
        return False
    try:
        return bool(value.fileno() > 2 and value.readable() and value.seekable())
    except (OSError, ValueError):
        return False


def _walk(roots: object, width: int, budget: int) -> Iterator[Any]:
    """Breadth first, so that a dataset's settings come before its samples."""
    queue, seen = deque([roots]), set()
    while queue:
        value = queue.popleft()
        yield value
        if budget > 0 and not issubclass(type(value), _SCALARS) and id(value) not in seen:
            seen.add(id(value))
            children = list(itertools.islice(_children(value, width), budget))
            budget -= len(children)
            queue.extend(children)


def _children(value: Any, width: int) -> Iterable[object]:
    kind = type(value)
    if issubclass(kind, list | tuple):
        return list(value[:: max(1, len(value) // width)])
    if issubclass(kind, dict):
        # A small mapping is likely to hold settings.
        return itertools.islice(value.values(), max(width, 64))
    if kind is types.MethodType:
        return value.__self__, value.__func__
    if kind is types.FunctionType:
        return _captured(value)
    if issubclass(kind, type):
        return _class_attributes(value)
    opaque = (torch.Tensor, np.ndarray, types.ModuleType, *_GENERATORS)
    if issubclass(kind, opaque) or str(kind.__module__).partition(".")[0] in _OPAQUE_PACKAGES:
        return ()
    attributes = list(getattr(value, "__dict__", {}).values())
    for slot in vars(kind).values():
        if type(slot) is types.MemberDescriptorType and not slot.__name__.startswith("_"):
            attributes.append(getattr(value, slot.__name__, None))
    return [*attributes, kind]


def _is_the_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.stdlib_module_names and "-packages" not in path


def _class_attributes(kind: type) -> Iterator[object]:
    for base in kind.__mro__:
        if _is_the_users(base.__module__):
            for name, value in vars(base).items():
                reads = name in ("__getitem__", "__getitems__", "__call__")
                if reads or not name.startswith("__"):
                    yield value


def _captured(function: types.FunctionType) -> Iterator[object]:
    """The variables outside a function that it reads."""
    if not _is_the_users(function.__module__):
        return
    for cell in function.__closure__ or ():
        try:
            yield cell.cell_contents
        except ValueError:
            continue
    for name in _global_names(function.__code__):
        yield function.__globals__.get(name)


@functools.lru_cache(maxsize=1024)
def _global_names(code: types.CodeType) -> tuple[str, ...]:
    return tuple(i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL")


def _describe(value: Any, width: int) -> object:
    kind = type(value)
    if issubclass(kind, _SCALARS):
        # hash(-1) is hash(-2), and that of a NaN is its address.
        return value if issubclass(kind, str | bytes) else repr(value)
    if issubclass(kind, list | tuple | dict | set | deque):
        return len(value)
    if issubclass(kind, np.generic):
        return value.tobytes()
    if issubclass(kind, np.memmap):
        return value.shape  # Reading it would wait for storage.
    if issubclass(kind, np.ndarray):
        return value.shape, value.flat[:: max(1, value.size // width)].tobytes()
    if issubclass(kind, torch.Tensor):
        shared = value.layout == torch.strided and value.is_cpu and value.is_shared()
        return id(value), 0 if shared else private.version_of(value)
    return id(value)
