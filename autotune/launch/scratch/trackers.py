"""Keeps experiment trackers off when the script's own arguments would override the environment."""

from types import ModuleType
from typing import Any

from autotune.probes.runtime.patching import Patcher, when_imported

from .calls import Call
from .layout import Layout


def install(layout: Layout) -> None:
    when_imported("wandb", _wandb)


def _wandb(module: ModuleType) -> None:
    def init(original: Call, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    if hasattr(module, "init"):  # Without the library, its folder of logs imports under this name.
        Patcher().wrap(module, "init", init)
