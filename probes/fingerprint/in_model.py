"""When and where the functions that a model calls are replaced."""

import threading
from collections.abc import Callable
from typing import Any

from ..runtime import seams
from ..runtime.events import Runtime
from ..runtime.patching import Function
from . import private


def after_first_optimizer(runtime: Runtime, replace: Callable[[], None]) -> None:
    """TorchScript cannot compile our wrappers, and has looked its functions up by then."""
    waiting = True

    def building(original: Function, /, *args: Any, **kwargs: Any) -> None:
        nonlocal waiting
        original(*args, **kwargs)
        if waiting:
            waiting = False
            replace()

    seams.OPTIMIZER_INIT.wrap(runtime.patcher, building)


def in_model(runtime: Runtime) -> bool:
    if private.in_backward():
        return True  # A checkpoint recomputes, on CUDA in another thread.
    on_thread = threading.get_ident() == runtime.thread
    return on_thread and bool(runtime.stack) and runtime.stack[-1].phase == "forward"
