"""Changes how the script's DistributedDataParallel is built."""

from collections.abc import Callable
from typing import Any

from ...probes.runtime import seams
from ...probes.runtime.events import Runtime
from ..common.models import require_by_first_update
from ..common.values import NO_DDP


def pass_argument(runtime: Runtime, name: str, value: Any) -> None:
    built = False

    def building(original: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
        nonlocal built
        arguments = seams.DDP_SIGNATURE.bind(*args, **kwargs).arguments
        arguments[name] = value
        if name == "bucket_cap_mb":
            arguments.pop("bucket_cap_mb_list", None)  # It would take precedence.
        original(arguments.pop("self"), arguments.pop("module"), **arguments)
        built = True

    seams.DDP_INIT.wrap(runtime.patcher, building)
    require_by_first_update(runtime, name, lambda: built, NO_DDP)
