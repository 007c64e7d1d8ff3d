"""Checks, as the script runs, that its two flags did what their names promise."""

from collections.abc import Sequence
from functools import partial

from torch import nn

from ..errors import Declined
from ..probes.runtime.events import Call, Runtime
from ..probes.runtime.ranks import Peers
from ..probes.runtime.tensors import leading_size
from . import private
from .accumulation import BATCH_NORM, AccumulationArgs, AccumulationSteps
from .models import require_by_first_update
from .script_flags import rewritten, was_rewritten

_KEY = AccumulationSteps.key


class Trading:
    def __init__(self, steps: int, flags: Sequence[str], runtime: Runtime) -> None:
        self._steps, (self._batch_flag, accumulation_flag) = steps, flags
        self._passes = 0
        self._rows: int | None = None
        self._checked = False
        runtime.subscribe(["forward"], self._forward)
        runtime.subscribe(["backward"], self._backward)
        runtime.on_update(self._updated)
        require = partial(require_by_first_update, runtime)
        require(
            AccumulationArgs.key,
            partial(was_rewritten, _KEY, self._batch_flag),
            f"`{self._batch_flag}` and `{accumulation_flag}` are neither both argparse flags of "
            f"the script, nor both on its command line with a product that divides by {steps}",
        )
        require(
            _KEY,
            lambda: self._passes % steps == 0,
            f"with `{accumulation_flag}` at {steps}, the first update does not have {steps} "
            "micro-batches",
        )
        require(
            _KEY,
            lambda: not self._script_divides_batch(),
            f"the script divides `{self._batch_flag}` among its micro-batches, so the global batch "
            f"would change. Set `{accumulation_flag}` alone, in `script_args`",
        )

    def _forward(self, call: Call) -> None:
        if self._checked or not (change := rewritten(_KEY, self._batch_flag)):
            return
        self._rows = self._rows or leading_size((call.args[1:], call.kwargs))
        if change.own != change.new and any(map(_takes_batch_statistics, call.subject.modules())):
            raise Declined(_KEY, BATCH_NORM)

    def _backward(self, call: Call) -> None:
        self._passes += 1

    def _updated(self, optimizer: object) -> None:
        self._checked = True

    def _script_divides_batch(self) -> bool:
        change = rewritten(_KEY, self._batch_flag)
        if not change or not self._rows or change.own == change.new:
            return False
        # The flag may count one rank's samples, or those of all ranks.
        meanings = (int(change.new), int(change.new) // Peers(_KEY).world_size)
        return self._rows not in meanings and self._rows * self._steps in meanings


def _takes_batch_statistics(module: nn.Module) -> bool:
    if not isinstance(module, private.BatchNorm):
        return False
    return module.training or not module.track_running_stats
