"""Gets the library in native/ into a job's processes, and tells it where the layer lies."""

import os
import sys
from collections.abc import Callable, Mapping

from .layout import SYSTEM_FOLDERS, Layout, files_of

LIBRARY = os.path.join(os.path.dirname(os.path.abspath(__file__)), "native", "liboverlay.abi3.so")
VARIABLE = "AUTOTUNE_SCRATCH_OVERLAY"
HOW_TO_BUILD = "install a C compiler and reinstall autotune, on Linux"


def find_library() -> str | None:
    # The loader has no way to quote a colon.
    return LIBRARY if os.path.isfile(LIBRARY) and ":" not in LIBRARY else None


def loader_variables(library: str, environment: Mapping[str, str]) -> dict[str, str]:
    """What to change in `environment`, so that the library is loaded after the user's own."""
    return {
        name: ":".join(filter(None, (environment.get(name), item)))
        for name, item in _loader_items(library).items()
        if item not in environment.get(name, "")
    }


def encode(layout: Layout) -> str:
    """The layout as native/layout.c reads it."""
    assert layout.library is not None
    items = _loader_items(layout.library)
    settings = [("s", layout.state), ("j", layout.temp), ("u", layout.user_temp)]
    settings += [("p" if name == "LD_PRELOAD" else "l", item) for name, item in items.items()]
    for mount, root in layout.mounts.items():
        settings += [("m", mount), ("t", files_of(root))]
    settings += [("r", root) for root in layout.roots]
    settings += [("a", path) for path in (*layout.allowed, *layout.roots, *SYSTEM_FOLDERS)]
    return "".join(f"{kind}{len(os.fsencode(text))}:{text}" for kind, text in settings)


def switch() -> Callable[[bytes | None], None] | None:
    """If the library is in this process, what gives it an encoded layout or switches it off."""
    import ctypes

    function = getattr(ctypes.CDLL(None), "autotune_use_layout", None)
    if function:
        function.argtypes, function.restype = [ctypes.c_char_p], None
    return function


def restart_with(library: str) -> None:
    """Start this interpreter anew with the library, unless that has been tried already."""
    missing = loader_variables(library, os.environ)
    if missing and sys.orig_argv and os.path.isfile(library):
        os.execve(sys.executable, sys.orig_argv, {**os.environ, **missing})


def _loader_items(library: str) -> dict[str, str]:
    if " " not in library:
        return {"LD_PRELOAD": library}
    # LD_PRELOAD is split at spaces, but the search path is not.
    folder, name = os.path.split(library)
    return {"LD_PRELOAD": name, "LD_LIBRARY_PATH": folder}
