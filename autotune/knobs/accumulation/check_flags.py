"""Checks, as the script runs, that its two flags did what their names promise."""

from collections import Counter
from collections.abc import Sequence
from functools import partial

from torch import nn

from ...errors import Declined
from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.ranks import Peers
from ...probes.runtime.tensors import leading_size
from ..common import private
from ..common.models import require_by_first_update
from ..common.script_flags import rewritten, was_rewritten
from ..common.traded_flags import TradedFlag
from .constants import ARGS_KEY, BATCH_NORM, STEPS_KEY


class Trading:
    def __init__(self, steps: int, flags: Sequence[TradedFlag], runtime: Runtime) -> None:
        self._steps, self._batch = steps, flags[0]
        self._batch_flag, accumulation_flag = (flag.name for flag in flags)
        self._passes = 0
        # The backward passes since `zero_grad`, and the most that there have been.
        self._piled = self._most_piled = 0
        # For each model and each loader.
        self._calls: Counter[int] = Counter()
        self._batches: Counter[int] = Counter()
        self._rows: int | None = None
        # Of all that loaders hand out and models take, since either may not put samples first.
        self._sizes: set[int | None] = set()
        self._checked = False
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], self._backward)
        runtime.subscribe(["data"], ended=self._fetched)
        runtime.subscribe(["optimizer"], self._optimizer)
        runtime.on_update(self._updated)
        count = steps * (flags[1].in_this_job().ranks or 1)
        hint = f". If it counts over N ranks, write `{accumulation_flag}/N`" * (not flags[1].ranks)
        require = partial(require_by_first_update, runtime)
        require(
            ARGS_KEY,
            partial(was_rewritten, STEPS_KEY, self._batch_flag),
            f"`{self._batch_flag}` and `{accumulation_flag}` are neither both flags of the "
            "script's parser, nor both variables that it has yet to use, nor both on its command "
            f"line with a product that divides by {steps}",
        )
        require(
            STEPS_KEY,
            lambda: self._passes % steps == 0 and self._most_micro_batches() <= steps,
            f"with `{accumulation_flag}` at {count}, the first update does not have {steps} "
            f"micro-batches on each rank, so the global batch would change{hint}",
        )
        require(
            STEPS_KEY,
            lambda: not self._script_divides_batch(),
            f"the script divides `{self._batch_flag}` among its micro-batches, so the global batch "
            f"would change. Set `{accumulation_flag}` alone, in `script_args`",
        )
        require(
            STEPS_KEY,
            self._batch_follows_flag,
            f"the micro-batches do not have the size that `{self._batch_flag}` now asks for, so "
            "the global batch would change",
        )

    def _forward(self, call: Call) -> None:
        if self._checked or not (change := rewritten(STEPS_KEY, self._batch_flag)):
            return
        self._calls[id(call.subject)] += 1
        rows = leading_size((call.args[1:], call.kwargs))
        self._rows = self._rows or rows
        self._sizes.add(rows)
        if change.own != change.new and any(map(_takes_batch_statistics, call.subject.modules())):
            raise Declined(STEPS_KEY, BATCH_NORM)

    def _backward(self, call: Call) -> None:
        self._passes += 1
        self._piled += 1
        self._most_piled = max(self._most_piled, self._piled)

    def _fetched(self, call: Call) -> None:
        if not self._checked and call.label == "next" and call.returned:
            self._batches[id(call.subject)] += 1
            self._sizes |= {leading_size(call.result), getattr(call.subject, "batch_size", None)}

    def _optimizer(self, call: Call) -> None:
        if call.label == "zero_grad":
            self._piled = 0

    def _most_micro_batches(self) -> int:
        """Each takes a pass, a call and a batch. Several losses or a closure repeat only some."""
        counts = (max(each.values()) for each in (self._calls, self._batches) if each)
        return min([self._most_piled, *counts])

    def _updated(self, optimizer: object) -> None:
        self._checked = True

    def _script_divides_batch(self) -> bool:
        change = rewritten(STEPS_KEY, self._batch_flag)
        if not change or not self._rows or change.own == change.new:
            return False
        # The flag may count one rank's samples, or those of all ranks.
        meanings = (int(change.new), int(change.new) // Peers(STEPS_KEY).world_size)
        return self._rows not in meanings and self._rows * self._steps in meanings

    def _batch_follows_flag(self) -> bool:
        change = rewritten(STEPS_KEY, self._batch_flag)
        if not change or change.own == change.new:
            return True
        own, new, ranks = int(change.own), int(change.new), Peers(STEPS_KEY).world_size
        if self._batch.ranks or change.source == "variable":
            return new / (ranks if self._batch.ranks else 1) in self._sizes
        # A config that does not say so may still name a flag that counts all ranks' samples.
        if {new, new / ranks} & self._sizes:
            return True
        return not {own, own / ranks, new // ranks} & self._sizes


def _takes_batch_statistics(module: nn.Module) -> bool:
    if not isinstance(module, private.BatchNorm):
        return False
    return module.training or not module.track_running_stats
