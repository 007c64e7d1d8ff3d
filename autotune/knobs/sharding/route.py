"""Stops ranks that take different ways through a model, before FSDP pairs the wrong collectives.

DDP lets a rank skip a block, or call one more often than the others do. The ranks compare each
stage of a pass only where it leaves the last such pass, so a model that repeats itself pays
nothing.
"""

from .lockstep import Lockstep

_ADVICE = ". FSDP needs all ranks to use the same parameters in the same order, and zero1 does not"


class Route:
    """One forward or backward pass. `last` are the stages of the one before, on every rank."""

    def __init__(self, lockstep: Lockstep, last: list[str]) -> None:
        self._lockstep, self._last = lockstep, last
        self._known = True
        self._stages: list[str] = []

    def reach(self, stage: str) -> None:
        position = len(self._stages)
        self._known &= self._last[position : position + 1] == [stage]
        self._stages.append(stage)
        if not self._known:
            self._lockstep.agree(stage, _ADVICE)
        # By this count, a rank that has left the known way learns that this one has not.
        self._lockstep.entered_collective()

    def end(self) -> None:
        self.reach("is through its model")
        self._last[:] = self._stages
