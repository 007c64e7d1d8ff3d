"""The global generators of `random`, NumPy and torch."""

import contextlib
import pickle
import random
from collections.abc import Iterator

import numpy as np
import torch


@contextlib.contextmanager
def draws_aside() -> Iterator[None]:
    """Leave the host's generators as they were."""
    states = random.getstate(), np.random.get_state(), torch.get_rng_state()
    try:
        yield
    finally:
        random.setstate(states[0])
        np.random.set_state(states[1])
        torch.set_rng_state(states[2])


def states_outside_torch() -> dict[str, object]:
    """Comparable, and by a name for messages. Recomputation repeats only torch's draws."""
    return {"`random`": random.getstate(), "NumPy": pickle.dumps(np.random.get_state(legacy=False))}
