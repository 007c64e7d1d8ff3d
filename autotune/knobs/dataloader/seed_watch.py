"""Notices a dataset that seeds a global generator in one batch, and draws from it in another.

That generator is then state of the dataset's, of which each worker has a copy of its own.
"""

import contextlib
import random
from collections.abc import Iterator
from functools import partial
from typing import Any

import numpy as np
import torch

from ...probes.runtime.generators import states_outside_torch
from ...probes.runtime.patching import Function, Patcher

# In the order of `_states`: the modules that export them, and the seeding and restoring functions.
_GENERATORS = (
    ((random,), "seed", "setstate"),
    ((np.random,), "seed", "set_state"),
    ((torch.random, torch), "manual_seed", "set_rng_state"),
)


class SeedWatch:
    """`seeded` and `drawn` have a bit for each generator, so that workers can share them."""

    def __init__(self) -> None:
        # Those that a batch has left seeded, and that one has drawn from without any seed.
        self.seeded = self.drawn = 0
        self._seeded_now = 0
        # In this batch, by bit.
        self._last_seeds: dict[int, str] = {}

    @contextlib.contextmanager
    def loading(self) -> Iterator[None]:
        """Around one batch. What the script seeds between batches is no part of the dataset."""
        patcher, before, self._seeded_now = Patcher(), _states(), 0
        self._last_seeds.clear()
        for place, (modules, seed, restore) in enumerate(_GENERATORS):
            # Each apart, since importing torch.compile replaces `torch.manual_seed` alone.
            for module in modules:
                patcher.wrap(module, seed, partial(self._seeding, place))
                patcher.wrap(module, restore, partial(self._restoring, 1 << place))
        try:
            yield
        finally:
            patcher.undo()
        states = enumerate(zip(before, _states(), strict=True))
        moved = sum(1 << place for place, (old, new) in states if old != new)
        self.seeded |= self._seeded_now
        self.drawn |= moved & ~sum(self._last_seeds)

    def _seeding(self, place: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        bit, seed = 1 << place, next(iter((*args, *kwargs.values())), None)
        before = _states()[place] if self._last_seeds.get(bit) == repr(seed) else None
        self._last_seeds[bit] = repr(seed)
        result = original(*args, **kwargs)
        # The same seed again only repeats the last draws, as for an image and then its mask.
        rewinds = before is not None and before != _states()[place]
        if seed is None or rewinds:
            self._seeded_now &= ~bit
        else:
            self._seeded_now |= bit
        return result

    def _restoring(self, bit: int, original: Function, /, *args: Any, **kwargs: Any) -> Any:
        self._seeded_now &= ~bit
        return original(*args, **kwargs)


def _states() -> list[object]:
    return [*states_outside_torch().values(), torch.get_rng_state().numpy().tobytes()]
