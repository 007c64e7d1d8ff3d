"""What a bound method adds to a dataset's state.

A collate function is often a method of a LightningModule, which holds the weights and the trainer.
Those change with every step, and count only if the method reads them.
"""

import dis
import functools
import inspect
import itertools
import types
from typing import TypeGuard

from .code import is_followed

_ATTRIBUTE_STEPS = ("LOAD_ATTR", "LOAD_METHOD", "STORE_ATTR")
_CELL_STEPS = ("LOAD_CLOSURE", "MAKE_CELL")


def method_contents(method: types.MethodType) -> object:
    """The attributes that it and the methods it calls name, or else all of its object."""
    owner = method.__self__
    functions: list[object] = [method.__func__]
    values: dict[str, object] = {}
    for function in functions:
        names = _attributes_of_self(function.__code__) if _is_readable(function) else None
        if names is None or isinstance(owner, type):
            return owner, method.__func__
        for name in names:
            found = inspect.getattr_static(owner, name, None)
            code = found.fget if isinstance(found, property) else found
            if _is_readable(code) and name not in getattr(owner, "__dict__", ()):
                functions += [] if code in functions else [code]
            elif isinstance(found, functools.cached_property):
                return owner, method.__func__
            else:
                values[name] = getattr(owner, name, None)
    return functions, values


def _is_readable(value: object) -> TypeGuard[types.FunctionType]:
    return type(value) is types.FunctionType and is_followed(value.__globals__.get("__name__"))


@functools.cache
def _attributes_of_self(code: types.CodeType, name: str = "") -> list[str] | None:
    """None if `self` is used in any other way, as when it is passed on."""
    if not (name or code.co_argcount) or "super" in code.co_names:
        return None
    name, found = name or code.co_varnames[0], []
    for step, following in itertools.pairwise(dis.get_instructions(code)):
        # One instruction may load two variables.
        loaded = step.argval if isinstance(step.argval, tuple) else (step.argval,)
        if step.opcode in (*dis.haslocal, *dis.hasfree) and step.opname not in _CELL_STEPS:
            if name in loaded[:-1] or (name in loaded and following.opname not in _ATTRIBUTE_STEPS):
                return None
            found += [following.argval] if name in loaded else []
    for inner in code.co_consts:
        if isinstance(inner, types.CodeType):
            if (more := _attributes_of_self(inner, name)) is None:
                return None
            found += more
    return found
