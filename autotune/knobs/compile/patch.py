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

_KEY = "compile"


def compile_models(runtime: Runtime) -> None:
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
            fall_back(_KEY, _failure(error), f"for {type(running[-1]).__name__}")
        known[running[-1]] = None
        with private.eager_where_compiling_fails():
            return original(*args, **kwargs)

    @never_compiled
    def runner_of(model: nn.Module) -> Function | None:
        if model not in known:
            prepare()
            known[model] = None if any(map(is_compiled, model.modules())) else compiled_call()
        runner: Function | None = known[model]
        return runner

    def calling(call: Function, model: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        if (runner := runner_of(model)) is None:
            return call(model, *args, **kwargs)
        running.append(model)
        try:
            return runner(call, (model, *args), kwargs)
        except private.compile_error() as error:
            raise Declined(_KEY, _failure(error)) from error
        finally:
            running.pop()

    around_models(runtime, calling, inside_ddp=True)
    reason = (
        "torch.compile found no graph: it is turned off, or the script calls no torch.nn.Module"
    )
    require_by_first_update(runtime, _KEY, lambda: compilations()[0], reason)


def stay_eager(runtime: Runtime) -> None:
    def compiling(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        # The script still gets its wrapper, and with it the same keys in its checkpoints.
        torch.compiler.set_stance("force_eager")
        return original(*args, **kwargs)

    runtime.patcher.wrap(torch, "compile", compiling)


def _failure(error: Exception) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"torch.compile failed: {first_line}"
