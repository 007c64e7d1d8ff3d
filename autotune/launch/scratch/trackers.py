"""Switches experiment trackers off, also where the script's arguments would switch them on."""

import functools
from types import ModuleType
from typing import Any

from ...probes.runtime.patching import Function, Patcher, when_imported
from .layout import Layout

SWITCHES = {
    "WANDB_MODE": "disabled",
    "WANDB_ERROR_REPORTING": "false",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "COMET_START_ONLINE": "0",
    "COMET_DISABLE_AUTO_LOGGING": "1",
    "COMET_AUTO_LOG_DISABLE": "1",
}


def mlflow_store(layout: Layout) -> str:
    """MLflow has no switch, so it logs to a folder that is thrown away."""
    return f"file://{layout.state}/mlflow"


def install(layout: Layout) -> None:
    when_imported("wandb", _wandb)
    for registry, name in (
        ("mlflow.tracking._tracking_service.registry", "TrackingStoreRegistry"),
        ("mlflow.tracking._model_registry.registry", "ModelRegistryStoreRegistry"),
    ):
        when_imported(registry, functools.partial(_mlflow, mlflow_store(layout), name))


def _wandb(module: ModuleType) -> None:
    def init(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        return original(*args, **{**kwargs, "mode": "disabled"})

    if hasattr(module, "init"):  # Without the library, its folder of logs imports under this name.
        Patcher().wrap(module, "init", init)


def _mlflow(store: str, registry: str, module: ModuleType) -> None:
    def get_store(original: Function, owner: object, /, *args: Any, **kwargs: Any) -> Any:
        return original(owner, store)

    if hasattr(module, registry):
        Patcher().wrap(getattr(module, registry), "get_store", get_store)
