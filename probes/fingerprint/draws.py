"""Takes chance out of a run, so that a config that only changes random draws can be held to exact.

Dropout is turned off, and a sample's augmentation depends on its index alone: not on the worker
that loads it, nor on its batch. The loop's own draws are left to `loop_draws` or, without a loader,
to `sampling`.
"""

import contextlib
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch
from torch.nn import functional

from ..runtime import cuda, seams
from ..runtime.events import Call, Runtime
from ..runtime.generators import draws_aside, seed_host
from ..runtime.patching import Function
from . import model_noise, private, sampling
from .compile_cache import isolate_compile_cache
from .dropout_sites import DropoutSites
from .format import ATTENTION, Draws
from .loop_draws import LoopDraws
from .samples import index_digest
from .seeding import seed_for

_DROPOUTS = (
    *("dropout", "dropout1d", "dropout2d", "dropout3d"),
    *("alpha_dropout", "feature_alpha_dropout"),
)
_DROPOUT_P_POSITION = 4


@dataclass
class Removed:
    """The chance that has been taken out of the model so far, outside compiled graphs."""

    dropout_rates: set[float] = field(default_factory=set)
    model_noise: bool = False


def pin(runtime: Runtime, draws: Draws, sites: DropoutSites | None) -> Removed:
    isolate_compile_cache(runtime.patcher, draws)
    removed = Removed()
    rates = removed.dropout_rates

    def note(function: str, rate: float, values: torch.Tensor) -> None:
        if not torch.compiler.is_compiling() and rate:
            rates.add(float(rate))
            if sites and not private.in_backward():  # There it is a recomputation.
                sites.add(function, float(rate), values)

    def dropout_in(function: str) -> Function:
        def dropout(
            original: object,
            /,
            input: Any,
            p: float = 0.5,
            training: bool = True,
            inplace: bool = False,
        ) -> Any:
            note(function, p if training else 0.0, input)
            return input

        return dropout

    def attention(original: Function, /, *args: Any, **kwargs: Any) -> Any:
        rate = kwargs.pop("dropout_p", 0.0)
        if len(args) > _DROPOUT_P_POSITION:
            rate = args[_DROPOUT_P_POSITION]
            args = (*args[:_DROPOUT_P_POSITION], 0.0, *args[_DROPOUT_P_POSITION + 1 :])
        output = original(*args, **kwargs)
        note(ATTENTION, rate, output)
        return output

    def recurrent(original: Callable[..., None], layer: Any, /, *args: Any, **kwargs: Any) -> None:
        original(layer, *args, **kwargs)
        if layer.dropout:
            rates.add(float(layer.dropout))
        runtime.patcher.on_undo(partial(setattr, layer, "dropout", layer.dropout))
        layer.dropout = 0.0

    for name in _DROPOUTS:
        runtime.patcher.wrap(functional, name, dropout_in(name))
    runtime.patcher.wrap(functional, ATTENTION, attention)
    seams.MAP_FETCH.wrap(runtime.patcher, _fetch)
    runtime.patcher.wrap(torch.nn.RNNBase, "__init__", recurrent)
    # First, since `sampling` takes its patches off again when it sees a loader.
    if draws != "pinned":
        model_noise.fix(runtime, partial(setattr, removed, "model_noise", True))
    sampling.pin(runtime)
    return removed


def pin_loop(runtime: Runtime, draws: Draws) -> None:
    """Call it once the knobs are installed."""
    LoopDraws(runtime, salt="redrawn" if draws == "redrawn" else "")
    if draws == "redrawn":
        _redraw_without_loader(runtime)


def _redraw_without_loader(runtime: Runtime) -> None:
    """Give the model's draws another seed. Those outside it are likely to pick the samples."""
    seeds = (seed_for("redrawn", count) for count in itertools.count())
    scope = contextlib.ExitStack()
    has_loader = False

    def fetched(call: Call) -> None:
        nonlocal has_loader
        has_loader = True

    def forward(call: Call) -> None:
        if not (has_loader or cuda.is_capturing()):
            scope.enter_context(draws_aside())
            seed_host(seed := next(seeds))
            torch.cuda.manual_seed_all(seed)

    runtime.subscribe(["data"], ended=fetched)
    runtime.subscribe(["forward"], forward, lambda call: scope.close())


class _SeededByIndex:
    def __init__(self, dataset: Any) -> None:
        self._dataset = dataset

    def __getitem__(self, index: Any) -> Any:
        seed_host(index_digest(index) % (1 << 32))
        return self._dataset[index]

    def __getitems__(self, indices: list[Any]) -> Any:
        batched = getattr(self._dataset, "__getitems__", None)
        if batched is None or isinstance(self._dataset, torch.utils.data.Subset):
            return [self[index] for index in indices]
        seed_host(index_digest(list(map(index_digest, indices))))
        return batched(indices)


def _fetch(original: Function, fetcher: Any, indices: Any) -> Any:
    dataset, fetcher.dataset = fetcher.dataset, _SeededByIndex(fetcher.dataset)
    try:
        with draws_aside():
            return original(fetcher, indices)
    finally:
        fetcher.dataset = dataset
