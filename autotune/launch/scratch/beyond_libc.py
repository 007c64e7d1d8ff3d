"""Hands scratch paths to what the preloaded library cannot see: the loader and raw calls."""

import _imp
import copy
import ctypes
import functools
import os
from importlib.machinery import ModuleSpec
from typing import Any

from ...probes.runtime.patching import Function, Patcher
from ...probes.runtime.path_arguments import PATH_ARGUMENTS, translate_paths
from .layout import Layout, files_of, is_within
from .view import descriptor_path


def install(layout: Layout) -> None:
    physical = functools.partial(_physical, [files_of(root) for root in layout.roots])
    translate_paths([each for each in PATH_ARGUMENTS if each.raw_system_calls], physical)

    def loadable(path: Any) -> Any:
        if path and "/" in os.fsdecode(path) and os.access(path, os.R_OK):
            return physical(path, os.O_RDONLY)
        return path

    def load_library(original: Function, /, path: Any, *args: Any) -> Any:
        # A handle on libc itself would find its functions, and not the library's.
        is_libc = path and os.path.basename(os.fsdecode(path)) == "libc.so.6"
        return original(None if is_libc else loadable(path), *args)

    def load_extension(original: Function, /, spec: ModuleSpec, *args: Any) -> Any:
        if (origin := loadable(spec.origin)) != spec.origin:
            spec = copy.copy(spec)
            spec.origin = origin
        return original(spec, *args)

    # In C, a replaced `dlopen` would lose its caller's RUNPATH.
    Patcher().wrap(ctypes, "_dlopen", load_library)
    Patcher().wrap(_imp, "create_dynamic", load_extension)


def _physical(trees: list[str], path: Any, flags: int) -> Any:
    """Open the file through the library, and ask the kernel which one that was."""
    descriptor = os.open(path, flags, 0o666)
    try:
        found = descriptor_path(descriptor)
    finally:
        os.close(descriptor)
    written = flags != os.O_RDONLY
    return found if written or any(is_within(found, tree) for tree in trees) else path
