"""Without the preloaded library: hands scratch paths to the best-known C code that opens files."""

import functools
import os
from types import ModuleType
from typing import Any

from ...probes.runtime.patching import Patcher, when_imported
from ...probes.runtime.path_arguments import PATH_ARGUMENTS, READ, UPDATE, translate_paths
from .calls import Call, Calls
from .layout import Layout


def install(calls: Calls, layout: Layout) -> None:
    def physical(path: Any, flags: int) -> str:
        return calls.for_reading(path) if flags == READ else calls.for_writing(path, flags)

    translate_paths(PATH_ARGUMENTS, physical)
    when_imported("subprocess", functools.partial(_subprocess, calls))
    when_imported("socket", functools.partial(_socket, calls, layout))
    when_imported("sqlite3", functools.partial(_sqlite, calls))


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
