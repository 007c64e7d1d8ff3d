"""Hands scratch paths to the libraries that open files in C, out of sight of `open` and `os`."""

import functools
import os
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple

from autotune.probes.runtime.patching import Patcher, when_imported

from .calls import Call, Calls
from .layout import Layout

READ = os.O_RDONLY
REPLACE = os.O_WRONLY | os.O_CREAT | os.O_TRUNC
UPDATE = os.O_RDWR | os.O_CREAT

Access = int | Callable[[tuple[Any, ...], dict[str, Any]], int]


class PathArgument(NamedTuple):
    """A function that takes a path, and what it does to the file."""

    module: str
    function: str
    position: int
    keyword: str
    access: Access

    def path_in(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return _argument(args, kwargs, self.position, self.keyword)


def _argument(args: tuple[Any, ...], kwargs: dict[str, Any], position: int, keyword: str) -> Any:
    return args[position] if position < len(args) else kwargs.get(keyword)


def _mapped(args: tuple[Any, ...], kwargs: dict[str, Any]) -> int:
    return UPDATE if _argument(args, kwargs, 1, "shared") else READ


PATH_ARGUMENTS = (
    PathArgument("torch", "_C.PyTorchFileWriter.__init__", 1, "file_name", REPLACE),
    PathArgument("torch", "_C.PyTorchFileReader.__init__", 1, "file_name", READ),
    PathArgument("torch", "UntypedStorage.from_file", 0, "filename", _mapped),
    PathArgument("torch", "_C.ScriptModule.save", 1, "filename", REPLACE),
    PathArgument("torch", "_C.ScriptFunction.save", 1, "filename", REPLACE),
    PathArgument("torch", "_C.import_ir_module", 1, "filename", READ),
    PathArgument("torch", "_C._autograd._ProfilerResult.save", 1, "path", REPLACE),
    PathArgument("torch", "_C._distributed_c10d.FileStore.__init__", 1, "file_name", UPDATE),
    PathArgument("safetensors", "serialize_file", 1, "filename", REPLACE),
    PathArgument("safetensors", "safe_open", 0, "filename", READ),
)


def install(calls: Calls, layout: Layout) -> None:
    for argument in PATH_ARGUMENTS:
        when_imported(argument.module, functools.partial(_translate, calls, argument))
    when_imported("subprocess", functools.partial(_subprocess, calls))
    when_imported("socket", functools.partial(_socket, calls, layout))
    when_imported("sqlite3", functools.partial(_sqlite, calls))


def _translate(calls: Calls, argument: PathArgument, module: ModuleType) -> None:
    def around(original: Call, /, *args: Any, **kwargs: Any) -> Any:
        path = argument.path_in(args, kwargs)
        if not isinstance(path, str | os.PathLike):
            return original(*args, **kwargs)
        flags = argument.access(args, kwargs) if callable(argument.access) else argument.access
        physical = calls.for_reading(path) if flags == READ else calls.for_writing(path, flags)
        if argument.position < len(args):
            args = (*args[: argument.position], physical, *args[argument.position + 1 :])
        else:
            kwargs[argument.keyword] = physical
        return original(*args, **kwargs)

    wrap_function(argument, module, around)


def wrap_function(argument: PathArgument, module: ModuleType, around: Call) -> None:
    *owners, name = argument.function.split(".")
    owner = functools.reduce(lambda found, part: getattr(found, part, None), owners, module)  # type: ignore[arg-type,return-value]
    if hasattr(owner, name) and owner is not None:  # Builds differ: some have no c10d.
        # Submodules that were imported before us have taken the function by name.
        also = [m for key, m in list(sys.modules.items()) if key.startswith(f"{argument.module}.")]
        Patcher().wrap(owner, name, around, also=also if owner is module else ())


def _subprocess(calls: Calls, module: ModuleType) -> None:
    def start(original: Call, /, *args: Any, **kwargs: Any) -> None:
        if kwargs.get("cwd"):
            kwargs["cwd"] = calls.for_reading(kwargs["cwd"])
        original(*args, **kwargs)

    Patcher().wrap(module.Popen, "__init__", start)


def _socket(calls: Calls, layout: Layout, module: ModuleType) -> None:
    def names_a_file(socket: Any, address: Any) -> bool:
        if socket.family != module.AF_UNIX or not isinstance(address, str | bytes):
            return False
        return os.fsdecode(address)[:1] not in ("", "\0")

    def bind(original: Call, socket: Any, address: Any) -> None:
        if not names_a_file(socket, address) or calls.is_allowed(address):
            original(socket, address)
            return
        # A path in the upper tree would be too long for a socket, so a link stands there.
        short = f"{layout.temp}/socket-{os.urandom(4).hex()}"
        original(socket, short)
        os.symlink(short, address)

    def connect(original: Call, socket: Any, address: Any) -> Any:
        if names_a_file(socket, address) and os.path.exists(address):
            address = calls.for_reading(address)
        return original(socket, address)

    patcher = Patcher()
    patcher.wrap(module.socket, "bind", bind)
    patcher.wrap(module.socket, "connect", connect)
    patcher.wrap(module.socket, "connect_ex", connect)


def _sqlite(calls: Calls, module: ModuleType) -> None:
    from urllib.parse import parse_qs, quote, unquote, urlsplit

    def connect(original: Call, /, database: Any, *args: Any, **kwargs: Any) -> Any:
        name = os.fsdecode(database)
        if not name.startswith("file:"):
            return original(name if name in ("", ":memory:") else copy(name), *args, **kwargs)
        uri = urlsplit(name)
        path, mode = unquote(uri.path), parse_qs(uri.query).get("mode", ["rwc"])[0]
        if path not in ("", ":memory:") and mode != "memory":
            physical = calls.for_reading(path) if mode == "ro" else copy(path)
            name = f"file:{quote(physical)}?{uri.query}"
        return original(name, *args, **kwargs)

    def copy(path: str) -> str:
        if os.path.exists(path) and not os.access(path, os.W_OK):
            return calls.for_reading(path)
        if os.path.exists(f"{path}-wal"):  # It holds commits that the main file lacks.
            calls.for_writing(f"{path}-wal", UPDATE)
        return calls.for_writing(path, UPDATE)

    Patcher().wrap(module, "connect", connect, also=[module.dbapi2])
