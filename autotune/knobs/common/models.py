"""Finds the script's models as it calls them, without leaving anything on them."""

import threading
from collections.abc import Callable
from typing import Any
from weakref import ref

import torch
import torch.distributed as dist
from torch import nn
from torch.compiler import is_compiling
from torch.nn.parallel import DistributedDataParallel
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from ...probes.runtime.events import Call, Runtime, has_closure
from ...probes.runtime.patching import Function
from ...probes.runtime.private import never_compiled, skip_frames
from ...probes.runtime.tensors import is_symbolic
from . import private
from .fallback import decline


def require_by_first_update(
    runtime: Runtime, key: str, honoured: Callable[[], object], reason: str
) -> None:
    """Decline before the weights first change or, with a closure, as soon as that has run."""
    done = False

    def check(optimizer: object) -> None:
        nonlocal done
        if not done and not honoured():
            decline(key, reason)
        done = True

    def stepping(call: Call) -> None:
        if not done and may_check(call):
            check(call.subject)

    if runtime.has_updated:
        # After a switch, a second optimizer may step before anything else has run.
        runtime.on_update(check)
    else:
        runtime.subscribe(["optimizer"], stepping, lambda c: stepping(c) if c.returned else None)


def may_check(call: Call) -> bool:
    """Whether this is an optimizer's step, and its passes have run: a closure's come inside it."""
    return call.label == "step" and (call.returned or not has_closure(call.args, call.kwargs))


class Replicas:
    """The DDP wrappers inside an outermost module: usually itself, or what it compiles."""

    def __init__(self) -> None:
        self._found: Any = WeakIdKeyDictionary()

    def within(self, root: nn.Module) -> list[DistributedDataParallel]:
        if root not in self._found:
            wrappers = (m for m in root.modules() if isinstance(m, DistributedDataParallel))
            self._found[root] = [ref(wrapper) for wrapper in wrappers]
        return [model for reference in self._found[root] if (model := reference()) is not None]


def around_models(runtime: Runtime, around: Function, inside_ddp: bool = False) -> None:
    """Send each outermost training call of a model through `around(call, model, *args, **kwargs)`.

    A model is a module with parameters. With `inside_ddp`, DDP's wrapper does not count as one.
    """
    state = threading.local()
    models: Any = WeakIdKeyDictionary()

    @never_compiled
    def is_model(module: nn.Module) -> bool:
        if private.in_backward():
            # A checkpoint must recompute as it computed, and calls inner modules to do so.
            return module in models
        if threading.get_ident() != runtime.thread or torch.utils.data.get_worker_info():
            return False
        if any(outer.phase == "data" for outer in runtime.stack):
            return False
        if inside_ddp and isinstance(private.uncompiled(module), DistributedDataParallel):
            return False
        first = None if module in models else next(module.parameters(), None)
        if first is not None and not is_symbolic(first):
            models[module] = True
        return module in models

    def calling(original: Function, module: nn.Module, /, *args: Any, **kw: Any) -> Any:
        if is_compiling() or getattr(state, "inside", False) or not torch.is_grad_enabled():
            return original(module, *args, **kw)
        if not is_model(module):
            return original(module, *args, **kw)
        state.inside = True
        try:
            return around(original, module, *args, **kw)
        finally:
            state.inside = False

    wrapper = runtime.patcher.wrap(nn.Module, "__call__", calling)
    for function in (wrapper, calling, around):
        skip_frames(function.__code__)


def around_groups(runtime: Runtime, default: Function, other: Function) -> None:
    """Wrap the making of the default process group, and of any other."""
    if dist.is_available():
        also = [dist, dist.device_mesh]
        runtime.patcher.wrap(dist.distributed_c10d, "init_process_group", default, also)
        runtime.patcher.wrap(dist.distributed_c10d, "new_group", other, also)


def before_each_step(runtime: Runtime, callback: Callable[[Optimizer], None]) -> None:
    """Unlike the runtime's event, this also sees an optimizer that steps inside another."""
    hook = never_compiled(lambda optimizer, args, kwargs: callback(optimizer))
    runtime.patcher.on_undo(register_optimizer_step_pre_hook(hook).remove)
