"""Makes a script's file operations wait for the checkpoints that they depend on."""

import contextlib
import functools
import os
import threading
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

from ...probes.runtime.file_builtins import wrap_file_functions
from ...probes.runtime.patching import Function, Patcher, when_imported
from ...probes.runtime.path_arguments import PATH_ARGUMENTS, PathArgument, wrap_function
from ...remedies.node import WRITER, CheckpointFailed
from . import pending_saves

# From a call's arguments: whether it has to wait for the checkpoint at a path.
Rule = Callable[[tuple[Any, ...], dict[str, Any], str], bool]

_inside = threading.local()


@contextlib.contextmanager
def unguarded() -> Iterator[None]:
    before, _inside.active = is_unguarded(), True
    try:
        yield
    finally:
        _inside.active = before


def is_unguarded() -> bool:
    return getattr(_inside, "active", False)


def wait_for_others(path: str | os.PathLike[str]) -> None:
    """Before a save, so that the later of two ranks' saves to one path is the one that stays."""
    if listed := pending_saves.names():
        with contextlib.suppress(CheckpointFailed):
            pending_saves.wait_for(listed, os.path.realpath(path).__eq__)


class FileGuard:
    def __init__(self, patcher: Patcher) -> None:
        self._on = True
        patcher.on_undo(lambda: setattr(self, "_on", False))
        pending_saves.sweep()
        rules: dict[Rule, tuple[str, ...]] = {
            _is_it: (
                *("stat", "lstat", "access", "truncate", "chmod", "chown", "utime"),
                *("getxattr", "setxattr", "listxattr"),
            ),
            _lists_it: ("listdir", "scandir"),
            _may_rely_on_it: ("remove", "unlink", "rmdir", "rename", "replace", "link", "symlink"),
            _opens_descriptor: ("open",),
            _always: ("system", "execv", "execve", "posix_spawn", "posix_spawnp", "sync"),
        }
        table = {name: self._around(rule) for rule, names in rules.items() for name in names}
        wrap_file_functions(table, self._around(_opens_file))
        when_imported(
            "subprocess",
            lambda module: patcher.wrap(module.Popen, "__init__", self._around(_always)),
        )
        for argument in PATH_ARGUMENTS:
            when_imported(argument.module, functools.partial(self._guard_library, argument))

    def _guard_library(self, argument: PathArgument, module: ModuleType) -> None:
        def rule(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
            return _real(argument.path_in(args, kwargs)) == checkpoint

        wrap_function(argument, module, self._around(rule))

    def _around(self, rule: Rule) -> Function:
        def around(original: Function, /, *args: Any, **kwargs: Any) -> Any:
            listed = self._on and not is_unguarded() and pending_saves.names()
            if not listed or threading.current_thread().name == WRITER:
                return original(*args, **kwargs)
            # The call too: the scratch layer makes others inside it, with a lock that writers need.
            with unguarded():
                pending_saves.wait_for(listed, functools.partial(rule, args, kwargs))
                return original(*args, **kwargs)

        return around


def _real(path: Any) -> str | None:
    try:
        return os.path.realpath(os.fsdecode(path))
    except (TypeError, ValueError, OSError):
        return None


def _subject(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    names = ("path", "file", "src")
    return args[0] if args else next((kwargs[name] for name in names if name in kwargs), None)


def _always(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    return True


def _is_it(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    return kwargs.get("dir_fd") is not None or _real(_subject(args, kwargs)) == checkpoint


def _lists_it(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    folder = _subject(args, kwargs)
    return isinstance(folder, int) or _real(folder or ".") == os.path.dirname(checkpoint)


def _may_rely_on_it(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    """A script deletes its older checkpoints, wherever they lie, as it has a new one."""
    # multiprocessing tidies its sockets away whenever a loader worker ends.
    path = str(_subject(args, kwargs))
    return "pymp-" not in path and not path.startswith("listener-")


def _opens_file(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    mode = str(args[1] if len(args) > 1 else kwargs.get("mode", "r"))
    return _opens(_subject(args, kwargs), "w" in mode or "x" in mode, checkpoint)


def _opens_descriptor(args: tuple[Any, ...], kwargs: dict[str, Any], checkpoint: str) -> bool:
    path, flags = _subject(args, kwargs), args[1] if len(args) > 1 else kwargs.get("flags", 0)
    if kwargs.get("dir_fd") is not None or _real(path) == os.path.dirname(checkpoint):
        return "pymp-" not in str(path)
    return _opens(
        path, bool(flags & (os.O_CREAT | os.O_TRUNC)) and not flags & os.O_APPEND, checkpoint
    )


def _opens(path: Any, anew: bool, checkpoint: str) -> bool:
    """A file that is written anew beside a checkpoint, or just above it, may say it is there."""
    real, folder = _real(path), os.path.dirname(checkpoint)
    nearby = real is not None and os.path.dirname(real) in (folder, os.path.dirname(folder))
    return real == checkpoint or (anew and nearby)
