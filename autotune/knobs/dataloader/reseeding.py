"""Gives each loader worker that we add random streams of its own."""

import pickle
import random
import zlib
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch
from torch.utils.data import get_worker_info

# Runs in a worker, with the generators that its dataset holds.
Reseeding = Callable[[Sequence[Any]], None]

_SEEDERS: dict[str, Callable[[int], object]] = {
    "random": random.seed,
    "numpy": np.random.seed,
    "torch": torch.manual_seed,
}


class ByWorker:
    """Without it, a generator that the dataset holds would give the same draws in every worker and
    in every epoch."""

    def __init__(self, added: bool) -> None:
        # Ranks may give their workers the same seeds, where their own streams differ.
        self._streams = _digests(_global_states()) if added else {}

    def __call__(self, generators: Sequence[Any]) -> None:
        info = get_worker_info()
        assert info is not None
        _seed_globals(self._streams, info.seed)
        for generator in generators:
            _reseed(generator, info.seed)


class ForStream:
    """A stream may shuffle its shards and then take its share, so what its ranks and workers drew
    alike they must still draw alike."""

    def __init__(self, starts: int, draws_base_seed: bool) -> None:
        """`starts` counts the earlier times that this stream was given new workers."""
        self._states, self._starts, self._draws_base_seed = (
            _global_states(),
            starts,
            draws_base_seed,
        )

    def __call__(self, generators: Sequence[Any]) -> None:
        info = get_worker_info()
        assert info is not None
        if info.num_workers > 1:
            # It was written for workers, which torch seeds differently.
            _seed_globals(_digests(self._states), info.seed)
        elif self._starts:
            _seed_globals(_digests(self._states), self._starts)
        else:
            random.setstate(self._states["random"])
            np.random.set_state(self._states["numpy"])
            torch.set_rng_state(torch.from_numpy(self._states["torch"]))
            if self._draws_base_seed:
                torch.empty((), dtype=torch.int64).random_()
        for generator in generators if self._starts else ():
            _reseed(generator, self._starts)


def _global_states() -> dict[str, Any]:
    return {
        "random": random.getstate(),
        "numpy": np.random.get_state(),
        "torch": torch.get_rng_state().numpy(),
    }


def _digests(states: dict[str, Any]) -> dict[str, int]:
    return {name: zlib.crc32(pickle.dumps(state)) for name, state in states.items()}


def _seed_globals(digests: dict[str, int], seed: int) -> None:
    for name, digest in digests.items():
        _SEEDERS[name](random.Random(f"{name} {digest} {seed}").getrandbits(32))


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
