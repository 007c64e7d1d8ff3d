"""The global generators of `random`, NumPy and torch."""

import contextlib
import pickle
import random
from collections.abc import Iterator
from typing import Any

import numpy as np
import torch

HostStates = tuple[Any, Any, torch.Tensor]


def host_states() -> HostStates:
    return random.getstate(), np.random.get_state(), torch.get_rng_state()


def set_host_states(states: HostStates) -> None:
    random.setstate(states[0])
    np.random.set_state(states[1])
    torch.set_rng_state(states[2])


def seed_host(seed: int) -> None:
    random.seed(seed)
    np.random.seed(seed)
    torch.default_generator.manual_seed(seed)


@contextlib.contextmanager
def draws_aside() -> Iterator[None]:
    """Leave the host's generators as they were."""
    states = host_states()
    try:
        yield
    finally:
        set_host_states(states)


def states_outside_torch() -> dict[str, object]:
    """Comparable, and by a name for messages. Recomputation repeats only torch's draws."""
    return {"`random`": random.getstate(), "NumPy": pickle.dumps(np.random.get_state(legacy=False))}
