"""Gives a script that sets no seed the same one in every run. Importable without torch."""

import os
import random
import sys
import zlib
from types import ModuleType

from ..runtime.patching import when_imported


def seed_for(*parts: object) -> int:
    """Differs between ranks, as unseeded ranks do: a missing broadcast must stay visible."""
    # Ranks that `mp.spawn` starts have no RANK variable, but each has a name.
    spawner = sys.modules.get("multiprocessing")
    rank = os.environ.get("RANK") or (spawner and spawner.current_process().name)
    return zlib.crc32(repr((rank or "MainProcess", *parts)).encode())


def seed_by_default() -> None:
    """Seed each generator before the script can reach it, so that the script's own seed wins."""
    random.seed(seed_for("random"))
    when_imported("numpy.random", _seed_numpy)
    when_imported("torch", _seed_torch)


def _seed_numpy(module: ModuleType) -> None:
    module.seed(seed_for("numpy"))
    # Where `default_rng()` gets its entropy. Loader workers and pinned draws reseed `random`.
    module.bit_generator.randbits = lambda bits: seed_for(random.getrandbits(bits))


def _seed_torch(torch: ModuleType) -> None:
    torch.default_generator.manual_seed(seed_for("torch"))
    torch.cuda.manual_seed_all(seed_for("torch"))  # Queued until CUDA starts.
