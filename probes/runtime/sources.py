"""The patches that turn calls into torch into the runtime's events: one function per phase."""

import contextlib
import inspect
import sys
import weakref
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from threading import get_ident
from types import FrameType, ModuleType
from typing import Any

import torch
import torch.distributed as dist
from torch.compiler import is_compiling
from torch.optim.optimizer import (
    register_optimizer_step_post_hook,
    register_optimizer_step_pre_hook,
)
from torch.utils.data import DataLoader

from ..records import Phase
from . import private, seams
from .events import Call, Runtime
from .patching import Function, when_imported
from .tensors import is_symbolic

_COLLECTIVES = (
    *("all_reduce", "reduce", "broadcast", "barrier", "monitored_barrier", "gather", "scatter"),
    *("all_gather", "all_gather_into_tensor", "all_gather_single"),
    *("reduce_scatter", "reduce_scatter_tensor", "reduce_scatter_single"),
    *("all_to_all", "all_to_all_single", "send", "recv"),
    *("all_gather_object", "gather_object", "broadcast_object_list", "scatter_object_list"),
)

_SEQUENCES = (list, tuple)

Subject = Callable[[tuple[Any, ...], dict[str, Any]], Any]


def _observe(
    runtime: Runtime,
    owner: object,
    name: str,
    phase: Phase,
    label: str,
    subject: Subject | None = None,
    also: Sequence[object] = (),
) -> None:
    _wrap(runtime, owner, name, _observer(runtime, phase, label, subject), also)


def _observer(runtime: Runtime, phase: Phase, label: str, subject: Subject | None) -> seams.Build:
    stack = runtime.stack

    def build(original: Function) -> Function:
        def observed(*args: Any, **kwargs: Any) -> Any:
            if is_compiling() or get_ident() != runtime.thread:
                return original(*args, **kwargs)
            if stack and stack[-1].phase == phase:
                return original(*args, **kwargs)
            call = Call(phase, label, subject and subject(args, kwargs), args, kwargs)
            return runtime.run(call, original)

        return observed

    if subject:
        private.skip_frames(subject.__code__, callees_too=True)
    return build


def _wrap(
    runtime: Runtime,
    owner: object,
    name: str,
    build: Callable[[Function], Function],
    also: Sequence[object] = (),
) -> None:
    """These are in every step. One that outlives the runtime has no subscriber left to tell."""
    private.skip_frames(runtime.patcher.wrap_directly(owner, name, build, also).__code__)


def _self(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    return args[0]


def _data(runtime: Runtime) -> None:
    loaders: weakref.WeakKeyDictionary[object, Callable[[], object]] = weakref.WeakKeyDictionary()

    def remember(original: Function, iterator: object, loader: DataLoader[Any]) -> None:
        # After `for batch in DataLoader(...)` nothing else holds the loader. But a persistent
        # iterator belongs to its loader, and there a strong reference would leak both.
        loaders[iterator] = weakref.ref(loader) if loader.persistent_workers else lambda: loader
        original(iterator, loader)

    def loader_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        # The iterator stands in for a loader that is gone, or that was started before us.
        reference = loaders.get(args[0])
        loader = reference() if reference else None
        return args[0] if loader is None else loader

    starting = _observer(runtime, "data", "iter", _self)

    def start(original: Function, iterator: object, /, *args: Any, **kwargs: Any) -> None:
        def started(loader: object) -> object:
            original(iterator, *args, **kwargs)
            return iterator

        loader = next((a for a in (*args, *kwargs.values()) if isinstance(a, DataLoader)), None)
        (started if loader is None else starting(started))(loader)

    seams.ITERATOR_INIT.wrap(runtime.patcher, remember)
    seams.LOADER_ITER.wrap_directly(runtime.patcher, starting)
    seams.wrap_iterator_starts(runtime.patcher, start)
    fetching = _observer(runtime, "data", "next", loader_of)
    seams.ITERATOR_NEXT.wrap_directly(runtime.patcher, fetching)


def _forward(runtime: Runtime) -> None:
    # Module hooks would be copied and pickled with the model, and end up in its checkpoints.
    def outermost(original: Function, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if is_compiling() or get_ident() != runtime.thread:
            return original(*args, **kwargs)
        if not runtime.has_updated and is_symbolic((args[1:], kwargs)):
            return original(*args, **kwargs)
        phase: Phase = "forward" if torch.is_grad_enabled() else "inference"
        return runtime.run(Call(phase, "", args[0], args, kwargs), original)

    private.skip_frames(outermost.__code__)
    private.skip_frames(is_symbolic.__code__, callees_too=True)
    build = partial(private.module_call, runtime, outermost)
    wrapper = runtime.module_patcher.wrap_directly(torch.nn.Module, "__call__", build)
    private.skip_frames(wrapper.__code__)
    runtime.patcher.on_undo(runtime.module_patcher.undo)


@contextlib.contextmanager
def beneath_forward_events(runtime: Runtime) -> Iterator[None]:
    """Wrappers of `Module.__call__` that come or go in here lie inside a forward pass's events.

    Outside them, one that compiles the call would hide it, and none could be taken out cleanly.
    """
    runtime.subscribe(["forward"])
    runtime.module_patcher.undo()
    try:
        yield
    finally:
        _forward(runtime)


def _backward(runtime: Runtime) -> None:
    def queue(gradient: torch.Tensor) -> None:
        # Queued as the pass starts, so it runs before the callback in which DDP waits.
        private.after_backward(runtime.gradients_ready)

    def build(original: Function) -> Function:
        def backward(*args: Any, **kwargs: Any) -> Any:
            if is_compiling():
                return original(*args, **kwargs)
            inner = bool(runtime.stack) and _inside(runtime, "backward")
            if not (private.in_backward() if inner else get_ident() == runtime.thread):
                return original(*args, **kwargs)
            losses = args[0] if args else kwargs.get("tensors")
            if not runtime.has_updated and is_symbolic(losses):
                return original(*args, **kwargs)
            loss: Any = losses[0] if isinstance(losses, _SEQUENCES) and losses else losses
            hooked = runtime.wants_gradients_ready and isinstance(loss, torch.Tensor)
            hooks = private.hooks_of(loss) if hooked and loss.requires_grad else {}
            hooks[queue] = queue
            try:
                run = runtime.run_inner if inner else runtime.run
                return run(Call("backward", "", losses, args, kwargs), original)
            finally:
                hooks.pop(queue, None)

        return backward

    for function in (queue, private.hooks_of, private.in_backward):
        private.skip_frames(function.__code__, callees_too=True)
    _wrap(runtime, torch.autograd, "backward", build)


def _inside(runtime: Runtime, phase: Phase) -> bool:
    return any(outer.phase == phase for outer in runtime.stack)


private.skip_frames(_inside.__code__, callees_too=True)


def _optimizer(runtime: Runtime) -> None:
    # ZeRO, and a subclass that calls super().step(), fire the hooks inside another step.
    open_steps: list[tuple[FrameType, Call | None]] = []

    def before(optimizer: Any, args: Any, kwargs: Any) -> None:
        if is_compiling():
            return
        frame = sys._getframe(1)
        while open_steps and not _encloses(open_steps[-1][0], frame):
            if failed := open_steps.pop()[1]:
                runtime.end(failed)
        call = None
        nested = runtime.stack and any(outer.label == "step" for outer in runtime.stack)
        if not nested and not private.only_creates_state(optimizer, frame):
            runtime.thread = get_ident()
            call = Call("optimizer", "step", optimizer, args, kwargs)
        open_steps.append((frame, call))
        if call:
            runtime.begin(call)

    def after(optimizer: Any, args: Any, kwargs: Any) -> None:
        if not is_compiling() and open_steps and (call := open_steps.pop()[1]):
            call.returned = True
            runtime.end(call)

    for hook in (before, after):
        private.skip_frames(hook.__code__, callees_too=True)
    # torch.compile would trace the hooks away. It breaks its graph around a step in any case.
    private.skip_frames(private.step_hooks_code())
    runtime.patcher.on_undo(register_optimizer_step_pre_hook(before).remove)
    runtime.patcher.on_undo(register_optimizer_step_post_hook(after).remove)

    def scaled(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[1] if len(args) > 1 else kwargs.get("optimizer")

    # After an overflow the scaler skips the optimizer, but the step has still been taken.
    _observe(runtime, torch.amp.GradScaler, "step", "optimizer", "step", scaled)
    _observe(runtime, torch.amp.GradScaler, "unscale_", "optimizer", "unscale", scaled)
    zeroing = _observer(runtime, "optimizer", "zero_grad", _self)
    seams.OPTIMIZER_ZERO_GRAD.wrap_directly(runtime.patcher, zeroing)
    utils = torch.nn.utils
    for name in ("clip_grad_norm_", "clip_grad_value_"):
        _observe(runtime, utils.clip_grad, name, "optimizer", "clip", also=[utils])


def _encloses(outer: FrameType, frame: FrameType | None) -> bool:
    while frame is not None and frame is not outer:
        frame = frame.f_back
    return frame is not None


def _comm(runtime: Runtime) -> None:
    if not dist.is_available():
        return
    for name in _COLLECTIVES:
        if hasattr(dist.distributed_c10d, name):
            _collective(runtime, name)
    _observe(runtime, dist.Work, "wait", "comm", "wait")
    syncing = _observer(runtime, "comm", "ddp_buffers", lambda args, kwargs: args[0].process_group)
    seams.DDP_SYNC_BUFFERS.wrap_directly(runtime.patcher, syncing)


def _collective(runtime: Runtime, name: str) -> None:
    position = list(inspect.signature(getattr(dist.distributed_c10d, name)).parameters).index(
        "group"
    )

    def group(args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        return args[position] if len(args) > position else kwargs.get("group")

    _observe(runtime, dist.distributed_c10d, name, "comm", name, group, also=[dist])


def _checkpoint(runtime: Runtime) -> None:
    _observe(runtime, torch.serialization, "save", "checkpoint", "torch.save", also=[torch])

    def observe(*names: str) -> Callable[[ModuleType], None]:
        def patch(module: ModuleType) -> None:
            for name in names:
                _observe(runtime, module, name, "checkpoint", f"{module.__name__}.{name}")

        return patch

    when_imported("torch.distributed.checkpoint", observe("save", "async_save"))
    when_imported("safetensors.torch", observe("save_file"))


_SOURCES: dict[Phase, Callable[[Runtime], None]] = {
    "data": _data,
    "forward": _forward,
    "inference": _forward,
    "backward": _backward,
    "optimizer": _optimizer,
    "comm": _comm,
    "checkpoint": _checkpoint,
}


def new_runtime() -> Runtime:
    """A runtime whose events come from torch."""
    return Runtime(_SOURCES)
