"""Compiles each training call of a model, and leaves the model object as it is.

So checkpoints keep their keys, copies are ordinary, and an evaluation on one rank compiles nothing.
"""

import functools
from typing import Any

import torch
from torch import nn
from torch.utils.weak import WeakIdKeyDictionary

from ...errors import Declined
from ...probes.runtime.events import Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.private import compilations, is_compiled, never_compiled
from ...remedies.compiled import compiled_call
from ..common import private
from ..common.fallback import fall_back
from ..common.models import around_models, require_by_first_update
from .constants import GRAPH_MODES, KEY
from .graphs import Replays

_HIDDEN = "the model returns tensors inside an object, where a CUDA graph would overwrite them"


def compile_models(runtime: Runtime, mode: str | None) -> None:
    replays = Replays(runtime) if mode in GRAPH_MODES else None
    known: Any = WeakIdKeyDictionary()
    running: list[nn.Module] = []

    @functools.cache
    def prepare() -> None:
        private.compile_backward_with_forward()
        runtime.patcher.wrap(private.frame_compiler(), "__call__", compiling)

    def compiling(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        """A frame that fails runs eagerly, since the pass may have changed buffers already."""
        try:
            return original(*args, **kwargs)
        except private.compile_error() as error:
            if not running:
                raise  # The script's own torch.compile.
            fall_back(KEY, _failure(error), f"for {type(running[-1]).__name__}")
        known[running[-1]] = None
        with private.eager_where_compiling_fails():
            return original(*args, **kwargs)

    @never_compiled
    def runner_of(model: nn.Module) -> Function | None:
        if model not in known:
            prepare()
            known[model] = new_runner(model)
        runner: Function | None = known[model]
        return runner

    def new_runner(model: nn.Module) -> Function | None:
        own = any(map(is_compiled, model.modules()))
        if mode is None:
            return None if own else compiled_call(None)
        if own:
            obstacle: str | None = "the script compiles it itself, in a mode of its own"
        else:
            obstacle = replays.obstacle(model) if replays else None
        if obstacle:
            fall_back(KEY, obstacle, f"for {type(model).__name__}")
        return None if obstacle else compiled_call(mode)

    def calling(call: Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (runner := runner_of(model)) is None:
            return call(model, *args, **kwargs)
        if replays:
            replays.before(model)
        running.append(model)
        try:
            output = runner(call, (model, *args), kwargs)
        except private.compile_error() as error:
            raise Declined(KEY, _failure(error)) from error
        finally:
            running.pop()
        if replays:
            output, is_whole = replays.copy_of(output)
            if not is_whole:
                known[model] = None
                fall_back(KEY, _HIDDEN)
        return output

    around_models(runtime, calling, inside_ddp=True)
    reason = (
        "torch.compile found no graph: it is turned off, or the script calls no torch.nn.Module"
    )
    require_by_first_update(runtime, KEY, lambda: compilations()[0], reason)


def stay_eager(runtime: Runtime) -> None:
    def compiling(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # The script still gets its wrapper, and with it the same keys in its checkpoints.
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)

    runtime.patcher.wrap(torch, "compile", compiling)


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.compile failed: {first_line}"
