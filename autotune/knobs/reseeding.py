"""Gives each loader worker that we add random streams of its own."""

import pickle
import random
import zlib
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

from ..remedies.dataset_state import generators_in

_SEEDERS: dict[str, Callable[[int], object]] = {
    "random": random.seed,
    "numpy": np.random.seed,
    "torch": torch.manual_seed,
}


class Reseeding:
    """A `worker_init_fn`. Without it, a generator that the dataset holds would give the same
    draws in every worker and in every epoch."""

    def __init__(self, collate: object, then: Callable[[int], None] | None, added: bool) -> None:
        self._collate, self._then = collate, then
        # Ranks may give their workers the same seeds, where their own streams differ.
        self._streams = _global_streams() if added else {}

    def __call__(self, worker: int) -> None:
        info = get_worker_info()
        assert info is not None
        for name, state in self._streams.items():
            _SEEDERS[name](random.Random(f"{name} {state} {info.seed}").getrandbits(32))
        for generator in generators_in((info.dataset, self._collate)):
            _reseed(generator, info.seed)
        if self._then:
            self._then(worker)


def _global_streams() -> dict[str, int]:
    """A digest of each one's state. Nothing is drawn."""
    states = {
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().tolist(),
    }
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


def _reseed(generator: Any, seed: int) -> None:
    # Mixed with a draw of its own, so that generators that differed between ranks still do.
    if isinstance(generator, torch.Generator):
        own = torch.rand((), generator=generator, device=generator.device).item()
    else:
        own = generator.random()
    mixed = random.Random(f"{own} {seed}").getrandbits(32)
    if isinstance(generator, torch.Generator):
        generator.manual_seed(mixed)
    elif isinstance(generator, np.random.Generator):
        generator.bit_generator.state = type(generator.bit_generator)(mixed).state
    else:
        generator.seed(mixed)
