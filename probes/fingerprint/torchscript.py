"""When torch's functions may be replaced: TorchScript cannot compile a call to our wrappers."""

from collections.abc import Callable
from typing import Any

from ..runtime import seams
from ..runtime.events import Runtime
from ..runtime.patching import Function


def after_first_optimizer(runtime: Runtime, replace: Callable[[], None]) -> None:
    """TorchScript has looked its functions up by the time that one is built."""
    waiting = True

    def building(original: Function, /, *args: Any, **kwargs: Any) -> None:
        nonlocal waiting
        original(*args, **kwargs)
        if waiting:
            waiting = False
            replace()

    seams.OPTIMIZER_INIT.wrap(runtime.patcher, building)
