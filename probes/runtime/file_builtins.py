"""Replaces Python's own file functions, wherever those are already held."""

import functools
import io
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

Call = Callable[..., Any]

# The replacements themselves, and the import system, work through these.
UNTOUCHED_MODULES = ("posix", "_io")

Opener = Callable[[str, int], int]


class Builtin:
    """Replaces a built-in function. A plain wrapper would not do: kept in a class, it binds."""

    def __init__(self, home: str, original: Call, around: Call) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = home
        self._original = original
        self._around = around

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._around(self._original, *args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__

    def __repr__(self) -> str:
        return repr(self._original)


def replace_builtins(table: dict[str, Call], open_file: Call, opener: Opener) -> None:
    """Wrap the functions of `os` that `table` names, and `open`. `io.FileIO` gets the opener."""
    replacements: dict[int, object] = {
        id(io.open): Builtin("io", io.open, open_file),
        id(io.FileIO): _file_io(opener),
    }
    capabilities = (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    )
    for name, around in table.items():
        if original := getattr(os, name, None):
            replacements[id(original)] = replacement = Builtin("os", original, around)
            for functions in capabilities:
                if original in functions:
                    functions.add(replacement)
    _rebind(replacements)


def _file_io(default_opener: Opener) -> type:
    native = io.FileIO

    class Native(type(native)):  # type: ignore[misc]
        """What `open` returns is still the native class, and must pass for this one."""

        def __instancecheck__(cls, value: object) -> bool:
            return isinstance(value, native) if cls is FileIO else super().__instancecheck__(value)

    class FileIO(io.FileIO, metaclass=Native):
        def __init__(
            self,
            file: Any,
            mode: str = "r",
            closefd: bool = True,
            opener: Opener | None = None,
        ) -> None:
            super().__init__(file, mode, closefd, opener or default_opener)

    return FileIO


def _rebind(replacements: dict[int, object]) -> None:
    """Reach the modules imported before us too: `tarfile`, for one, keeps its own `open`."""

    def swap(names: dict[Any, Any]) -> None:
        if not replacements.keys().isdisjoint(map(id, names.values())):
            names.update(
                {k: replacements[id(v)] for k, v in names.items() if id(v) in replacements}
            )

    for name, module in list(sys.modules.items()):
        if issubclass(type(module), ModuleType) and name not in UNTOUCHED_MODULES:
            # Not `vars`, which would wake a lazily loaded module.
            swap(object.__getattribute__(module, "__dict__"))

    if datasource := sys.modules.get("numpy.lib._datasource"):
        swap(datasource._file_openers._file_openers)
    for name, owner in (
        ("tempfile", "_TemporaryFileCloser"),
        ("glob", "_StringGlobber"),
        ("glob", "_Globber"),
    ):
        if holder := getattr(sys.modules.get(name), owner, None):
            _rebind_class(holder, replacements)


def _rebind_class(holder: type, replacements: dict[int, object]) -> None:
    for name, member in list(vars(holder).items()):
        if isinstance(member, staticmethod) and id(member.__func__) in replacements:
            setattr(holder, name, replacements[id(member.__func__)])
        elif defaults := getattr(member, "__defaults__", None):
            member.__defaults__ = tuple(replacements.get(id(value), value) for value in defaults)
