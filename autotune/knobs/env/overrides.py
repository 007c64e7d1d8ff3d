"""Tells the user where `env` replaces a setting of the script's own."""

import sys


def in_loader_worker() -> bool:
    """A worker's threads are the script's own business."""
    worker = getattr(sys.modules.get("torch.utils.data"), "get_worker_info", None)
    return bool(worker and worker())


_said: set[str] = set()


def say_overridden(setting: str, wanted: object) -> None:
    if setting not in _said:
        _said.add(setting)
        print(f"autotune: `env` replaces the script's {setting} with {wanted}", file=sys.stderr)
