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

_builtins: dict[tuple[str, str], "Builtin"] = {}


class Builtin:
    """Replaces a built-in function. A plain wrapper would not do: kept in a class, it binds."""

    def __init__(self, home: str, original: Call) -> None:
        functools.update_wrapper(self, original)
        self.__module__ = home
        self._original = self._call = original

    def wrap(self, around: Call) -> None:
        self._call = functools.partial(around, self._call)

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._call(*args, **kwargs)

    def __reduce__(self) -> str:
        return self._original.__name__

    def __repr__(self) -> str:
        return repr(self._original)


def wrap_file_functions(table: dict[str, Call], open_file: Call) -> None:
    """Wrap `open`, and the functions of `os` that `table` names. `io.FileIO` calls `os.open`.

    Each is replaced once. A later caller's wrappers run around an earlier one's.
    """
    replacements: dict[int, object] = {} if _builtins else {id(io.FileIO): _file_io()}
    capabilities = (
        os.supports_dir_fd,
        os.supports_fd,
        os.supports_follow_symlinks,
        os.supports_effective_ids,
    )
    wanted = [(os, name, around) for name, around in table.items() if hasattr(os, name)]
    for module, name, around in [(io, "open", open_file), *wanted]:
        key = module.__name__, name
        if key not in _builtins:
            original = getattr(module, name)
            replacements[id(original)] = _builtins[key] = Builtin(module.__name__, original)
            for functions in capabilities:
                if original in functions:
                    functions.add(_builtins[key])
        _builtins[key].wrap(around)
    _rebind(replacements)


def _open_descriptor(path: str, flags: int) -> int:
    return os.open(path, flags, 0o666)


def _file_io() -> type:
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
            super().__init__(file, mode, closefd, opener or _open_descriptor)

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
