import itertools

import pytest
import torch

from support.jobs import SCRIPTS


@pytest.fixture
def train(jobs):
    """Runs the trainer to its end, and returns what its first rank saved."""
    numbers = itertools.count()

    def run(*words, ranks=2, path=None, **config):
        path = path or f"saved-{next(numbers)}.pt"
        jobs.train(SCRIPTS / "sharding" / "trainer.py", path, *words, ranks=ranks, config=config)
        return torch.load(path)

    return run
