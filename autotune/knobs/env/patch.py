"""Sees to it that torch and its back ends get the variables of `env`, whatever the script does."""

import os
import socket
import sys
from collections.abc import Callable, Mapping
from typing import Any

import torch
import torch.distributed as dist

from ...errors import Declined
from ...probes.network import backends_of
from ...probes.runtime.events import Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.ranks import distributed
from ..common.models import around_groups, require_by_first_update
from .constants import KEY
from .overrides import in_loader_worker, say_overridden
from .variables import library_of


def hold_threads(runtime: Runtime, threads: int) -> None:
    # Torch may have read the variable already: in a forked rank, or before `autotune.apply`.
    torch.set_num_threads(threads)

    def setting(original: Callable[[int], None], count: int) -> None:
        # Torch gives its loader workers and its pinning thread one thread each.
        caller = sys._getframe(2).f_globals.get("__name__", "")
        if count != threads and not (caller.startswith("torch.") or in_loader_worker()):
            say_overridden(f"torch.set_num_threads({count})", threads)
            count = threads
        original(count)

    runtime.patcher.wrap(torch, "set_num_threads", setting)
    # A name that the script imported before `autotune.apply` is beyond the patch.
    reason = "the script sets torch's number of threads in a way that cannot be replaced"
    require_by_first_update(runtime, KEY, lambda: torch.get_num_threads() == threads, reason)


def hold_variables(runtime: Runtime, wanted: Mapping[str, str]) -> None:
    readers = {name: library for name in wanted if (library := library_of(name))}
    in_use: set[str] = set()

    def joining(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        os.environ.update(wanted)  # The script may have deleted one, or used `os.putenv`.
        _check_interfaces(wanted)
        group = original(*args, **kwargs)
        if isinstance(group, dist.ProcessGroup):
            in_use.update(backends_of(group).values())
        elif group is not None:
            # This rank is no member, and others may be.
            in_use.add(str(kwargs.get("backend")))
        return group

    def require(name: str, library: str) -> None:
        def is_read() -> bool:
            return library in in_use or (distributed() and library in backends_of(None).values())

        unread = f"nothing reads {name}, since the script has no {library} process group"
        require_by_first_update(runtime, KEY, is_read, unread)
        removed = f"the script removes {name} from its environment"
        require_by_first_update(runtime, KEY, lambda: name in os.environ, removed)

    if readers:
        around_groups(runtime, joining, joining)
    for name, library in readers.items():
        require(name, library)


def _check_interfaces(wanted: Mapping[str, str]) -> None:
    present = [name for _, name in socket.if_nameindex()]

    def exists(name: str, exactly: bool) -> bool:
        name = name.partition(":")[0]  # The rest is an alias or a port.
        return any(own == name if exactly else own.startswith(name) for own in present)

    missing = []
    # Gloo needs all of its interfaces, and NCCL any one.
    if gloo := wanted.get("GLOO_SOCKET_IFNAME"):
        missing += [name for name in gloo.split(",") if not exists(name, exactly=True)]
    if (nccl := wanted.get("NCCL_SOCKET_IFNAME")) and not nccl.startswith("^"):
        listed = nccl.removeprefix("=").split(",")
        missing += [] if any(exists(name, nccl.startswith("=")) for name in listed) else listed
    if missing:
        host = socket.gethostname()
        raise Declined(KEY, f"{host} has no interface {missing[0]}, only {', '.join(present)}")
