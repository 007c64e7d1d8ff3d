"""What a dataset holds: whether it has changed, and whether a worker can take a copy of it."""

import contextlib
import dis
import functools
import io
import itertools
import random
import sys
import types
from collections import deque
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch

from . import private

_SCALARS = (bool, int, float, complex, str, bytes, type(None))
GENERATORS = (random.Random, np.random.Generator, np.random.RandomState, torch.Generator)
# Their state is either shared with the workers or no part of the data.
OPAQUE_PACKAGES = {"multiprocessing", "threading", "logging", "queue", "concurrent", "tqdm"}
_CONNECTIONS = {("sqlite3", "Connection"), ("socket", "socket")}
_LOADING = ("__getitem__", "__getitems__", "__call__")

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
        if kind is types.FunctionType and (name := _counted_while_loading(each)):
            return f"counts `{name}` as it loads, which each worker would do in its own copy"
    return None


def _counted_while_loading(function: types.FunctionType) -> str | None:
    """The first `self.name += ...` or the like in a method that loads samples."""
    code = function.__code__
    if code.co_name not in _LOADING or not code.co_argcount:
        return None
    if is_the_users(function.__module__):
        steps = list(dis.get_instructions(code))
        for owner, copy, read in zip(steps, steps[1:], steps[2:], strict=False):
            # One instruction may store a variable and load the next.
            loaded = owner.argval[-1:] if isinstance(owner.argval, tuple) else (owner.argval,)
            updates = (copy.opname, read.opname) == ("COPY", "LOAD_ATTR")
            if updates and loaded == code.co_varnames[:1]:
                return str(read.argval)
    return None


def counts_as_it_loads(roots: object) -> str | None:
    functions = (each for each in _walk(roots, *THOROUGH) if type(each) is types.FunctionType)
    return next(filter(None, map(_counted_while_loading, functions)), None)


def generators_in(roots: object) -> list[Any]:
    found = (each for each in _walk(roots, *THOROUGH) if issubclass(type(each), GENERATORS))
    return list({id(each): each for each in found}.values())


def holds_device_tensors(roots: object) -> bool:
    return any(issubclass(type(x), torch.Tensor) and not x.is_cpu for x in _walk(roots, *GLANCE))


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
    if kind in (staticmethod, classmethod):
        return (value.__func__,)
    if kind is types.FunctionType:
        return captured(value)
    if issubclass(kind, type):
        return _class_attributes(value)
    opaque = (torch.Tensor, np.ndarray, types.ModuleType, *GENERATORS)
    if issubclass(kind, opaque) or str(kind.__module__).partition(".")[0] in OPAQUE_PACKAGES:
        return ()
    attributes = list(getattr(value, "__dict__", {}).values())
    for slot in vars(kind).values():
        if type(slot) is types.MemberDescriptorType and not slot.__name__.startswith("_"):
            attributes.append(getattr(value, slot.__name__, None))
    return [*attributes, kind]


def is_the_users(module: str | None) -> bool:
    package = str(module).partition(".")[0]
    path = getattr(sys.modules.get(package), "__file__", None) or ""
    return package not in sys.stdlib_module_names and "-packages" not in path


def _class_attributes(kind: type) -> Iterator[object]:
    for base in kind.__mro__:
        if is_the_users(base.__module__):
            for name, value in vars(base).items():
                if name in _LOADING or not name.startswith("__"):
                    yield value


def captured(function: types.FunctionType) -> Iterator[object]:
    """The variables outside a function that it reads."""
    if not is_the_users(function.__module__):
        return
    variables, attributes = names_read(function.__code__)
    values = [function.__globals__.get(name) for name in variables]
    for cell in function.__closure__ or ():
        with contextlib.suppress(ValueError):
            values.append(cell.cell_contents)
    yield from values
    # As in `augment.crop(image)` and `project.settings.SIZE`. The list grows with submodules.
    modules = list(dict.fromkeys(filter(_is_users_module, values)))
    for module in modules:
        for value in (vars(module)[name] for name in attributes if name in vars(module)):
            yield value
            if _is_users_module(value) and value not in modules:
                modules.append(value)


def _is_users_module(value: Any) -> bool:
    return type(value) is types.ModuleType and is_the_users(value.__name__)


@functools.lru_cache(maxsize=1024)
def names_read(code: types.CodeType) -> tuple[tuple[str, ...], tuple[str, ...]]:
    """Those of globals and those of attributes, also in its comprehensions and lambdas."""
    variables = [i.argval for i in dis.get_instructions(code) if i.opname == "LOAD_GLOBAL"]
    attributes = list(code.co_names)
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            more_variables, more_attributes = names_read(inner)
            variables += more_variables
            attributes += more_attributes
    return tuple(dict.fromkeys(variables)), tuple(dict.fromkeys(attributes))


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
        return _describe_tensor(value, width)
    return id(value)


def _describe_tensor(tensor: torch.Tensor, width: int) -> object:
    readable = tensor.layout == torch.strided and tensor.is_cpu
    if readable and tensor.is_shared():
        return id(tensor)  # Workers see what is written to it.
    sample = None
    # A tensor that is loaded after the last was freed often gets the same address.
    if readable and type(tensor) is torch.Tensor and not (tensor.is_quantized or tensor.is_nested):
        if tensor.is_contiguous():
            sample = tensor.view(-1)[:: max(1, tensor.numel() // width)]
        else:
            firsts = tensor.as_strided(tensor.shape[:1], tensor.stride()[:1])
            sample = firsts[:: max(1, len(firsts) // width)]
    values = None if sample is None else repr(sample.tolist())
    return id(tensor), private.version_of(tensor), values
