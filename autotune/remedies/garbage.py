"""Full garbage collections at the same update on all ranks, instead of on each in turn."""

import gc
import os

ALIGNED_EVERY = 200
# By now the optimizer has its state, and a measurement has not yet begun.
FIRST = 2
_NEVER = 2**30


class AlignedGc:
    """Call `step` on every rank after each optimizer step.

    From the second on, Python makes no full collection of its own, and `step` makes one every
    `every` updates. Young objects are collected as ever. Forked loader workers get Python's own
    settings back, and so does this process with `close`, or at the end of a `with` block.
    """

    def __init__(self, every: int = ALIGNED_EVERY) -> None:
        if every < 1:
            raise ValueError("every must be 1 or more")
        self.updates, self._every = 0, every
        # Python's own, while ours are in force.
        self._thresholds: tuple[int, int, int] | None = None
        self._collect = gc.collect

    @property
    def in_force(self) -> bool:
        return self._thresholds is not None

    def step(self) -> None:
        self.updates += 1
        if self.updates >= FIRST and (self.updates - FIRST) % self._every == 0:
            young, middle, old = self._thresholds = self._thresholds or gc.get_threshold()
            # An incremental collector has no third threshold, and paces itself by the second.
            gc.set_threshold(young, middle if old else _NEVER, _NEVER)
            _IN_FORCE.add(self)
            self.collect()

    def collect(self) -> int:
        """In place of `gc.collect()`, which does not look at what outlived our last collection."""
        gc.unfreeze()
        found = self._collect()
        if self.in_force:
            gc.freeze()
        return found

    def close(self) -> None:
        if self._thresholds:
            gc.set_threshold(*self._thresholds)
            gc.unfreeze()
            self._thresholds = None
            _IN_FORCE.discard(self)

    def __enter__(self) -> "AlignedGc":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()


def _close_all() -> None:
    for each in list(_IN_FORCE):
        each.close()


_IN_FORCE: set[AlignedGc] = set()
os.register_at_fork(after_in_child=_close_all)
