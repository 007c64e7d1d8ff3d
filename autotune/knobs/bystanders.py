"""Tells a rank from another program that the training script runs, such as an evaluation."""

import json
import os
import sys
from collections.abc import Callable
from typing import TYPE_CHECKING, Any

from ..errors import Declined

if TYPE_CHECKING:
    from ..probes.runtime.events import Runtime

# Set by a process that has built an optimizer, which no launcher does, for its descendants.
_TRAINER = "AUTOTUNE_TRAINER"


def is_bystander() -> bool:
    """Call it as Python starts, before the script can change `sys.argv`."""
    trainer = _trainer()
    if trainer and not _runs(trainer["names"]):
        _note(bystander=True)
    return bool(_trainer().get("bystander"))


def takes_flags(key: str, runtime: "Runtime") -> bool:
    """Return whether this process has the key applied, and arrange for its children to know."""
    import torch

    if _trainer().get("bystander"):
        if not _trainer().get("updated"):
            runtime.subscribe(["backward"], lambda call: _decline(key))
        return False
    updated = False

    def building(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        main = sys.modules["__main__"]
        names = [
            os.path.realpath(getattr(main, "__file__", None) or sys.argv[0]),
            getattr(main.__spec__, "name", "").removesuffix(".__main__"),
        ]
        _note(names=names)
        original(*args, **kwargs)

    def updating(optimizer: object) -> None:
        nonlocal updated
        if not updated and _trainer():
            updated = True
            _note(updated=True)

    runtime.patcher.wrap(torch.optim.Optimizer, "__init__", building)
    runtime.on_update(updating)
    return True


def _runs(names: list[str]) -> bool:
    """Whether this is the trainer's own script again, as under Lightning or `mp.spawn`."""
    program = sys.orig_argv[-len(sys.argv)]
    if sys.argv[0] == "-c":
        return program.startswith("from multiprocessing.")
    if sys.argv[0] == "-m":
        return program.removeprefix("-m").removesuffix(".__main__") in names
    return os.path.realpath(sys.argv[0]) in names


def _trainer() -> Any:
    return json.loads(os.environ.get(_TRAINER, "{}"))


def _note(**facts: object) -> None:
    os.environ[_TRAINER] = json.dumps(_trainer() | facts)


def _decline(key: str) -> None:
    raise Declined(
        key,
        f"{sys.argv[0]} trains, and so may the script that started it, which has built an "
        "optimizer. It is not clear whose flags are meant",
    )
