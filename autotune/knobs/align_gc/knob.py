"""Declares `align_gc`."""

import gc
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

from ...errors import Declined
from ...remedies.garbage import ALIGNED_EVERY, FIRST, AlignedGc
from ..base import Config, Knob
from ..common.values import check_switch

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...reports.summary import Summary

_FULL = 2


class AlignGc(Knob[bool]):
    key = "align_gc"
    switches = "step"
    leaves_draws = True
    relieves = ("gc",)

    def check(self, value: object) -> None:
        check_switch(value)

    def hand_edit(self, value: bool, config: Config) -> str:
        if not value:
            return "pass  # Python's own garbage collection"
        return "collect_garbage(update)  # from the by_hand file, on all ranks after each update"

    def hand_code(self, value: bool, config: Config) -> str | None:
        if not value:
            return None
        return f'''
            import gc


            def collect_garbage(update):
                """Call it on every rank after each optimizer step, counting from 1."""
                if update % {ALIGNED_EVERY} == {FIRST}:
                    gc.set_threshold(*gc.get_threshold()[:2], 2**30)  # No automatic full pass.
                    gc.unfreeze()
                    gc.collect()
                    gc.freeze()
        '''

    def warning(self, value: bool, config: Config) -> str | None:
        if value:
            return (
                f"Long-lived objects in reference cycles are freed only every {ALIGNED_EVERY} "
                "updates, or when the script calls gc.collect()."
            )
        return None

    def candidates(self, baseline: "Summary") -> Sequence[bool]:
        return [True] if any(finding.kind == "gc_pause" for finding in baseline.findings) else []

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        if not config.get(self.key):
            config.pop(self.key, None)

    def install(self, value: bool, config: Config, runtime: "Runtime") -> None:
        if value:
            _Collector(runtime)


class _Collector:
    """Does nothing before an update, so launchers and spawned workers keep Python's settings."""

    def __init__(self, runtime: "Runtime") -> None:
        self._aligned = AlignedGc()
        self._asked_at: int | None = None
        runtime.on_update(self._updated)
        runtime.patcher.wrap(gc, "collect", self._asked)
        runtime.patcher.on_undo(self._aligned.close)

    def _updated(self, optimizer: object) -> None:
        if not self._aligned.updates and not gc.isenabled():
            raise Declined(AlignGc.key, "the script has turned automatic collection off itself")
        self._aligned.step()

    def _asked(self, original: Callable[[int], int], generation: int = _FULL) -> int:
        if not self._aligned.in_force or generation != _FULL:
            return original(generation)
        # A call in every step is after that step's garbage. Any other may be meant to free a model.
        in_every_step = self._asked_at == self._aligned.updates - 1
        self._asked_at = self._aligned.updates
        return original(generation) if in_every_step else self._aligned.collect()
