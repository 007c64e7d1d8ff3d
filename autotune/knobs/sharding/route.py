"""Stops ranks that take different ways through a model, before they pair the wrong collectives.

DDP lets a rank skip a block, or call one more often than the others do. The ranks compare each
stage of a pass only where it leaves the last such pass, so a model that repeats itself pays
nothing.
"""

from .lockstep import Lockstep

_ADVICE = ". All ranks must use the same parameters in the same order, except with zero1"


class Route:
    """One forward or backward pass. `last` are the stages of the one before, on every rank."""

    def __init__(self, lockstep: Lockstep, last: list[str]) -> None:
        self._lockstep, self._last = lockstep, last
        self._known = True
        self._stages: list[str] = []

    def reach(self, stage: str) -> None:
        if not self._is_known(stage):
            self._lockstep.agree(stage, _ADVICE)
        # By this count, a rank that has left the known way learns that this one has not.
        self._lockstep.entered_collective()

    def largest(self, stage: str, number: int) -> int:
        """A stage at which the ranks always meet, for the largest of their numbers."""
        self._is_known(stage)
        largest = self._lockstep.agree(stage, _ADVICE, number)
        self._lockstep.entered_collective()
        return largest

    def end(self) -> None:
        self.reach("is through its model")
        self._last[:] = self._stages

    def _is_known(self, stage: str) -> bool:
        position = len(self._stages)
        self._known &= self._last[position : position + 1] == [stage]
        self._stages.append(stage)
        return self._known
