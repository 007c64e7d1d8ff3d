"""Gives a script that sets no seed the same one in every run. Importable without torch."""

import os
import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..runtime.patching import Patcher, when_imported


def seed_for(*parts: object) -> int:
    """Differs between ranks, as unseeded ranks do: a missing broadcast must stay visible."""
    # Ranks that `mp.spawn` starts have no RANK variable, but each has a name.
    spawner = sys.modules.get("multiprocessing")
    rank = os.environ.get("RANK") or (spawner and spawner.current_process().name)
    # A process on its own starts as rank 0 does, whose weights the other ranks take.
    return zlib.crc32(repr(("0" if rank in (None, "MainProcess") else rank, *parts)).encode())


def seed_by_default() -> None:
    """Seed each generator before the script can reach it, so that the script's own seed wins."""
    random.seed(seed_for("random"))
    when_imported("numpy.random", _seed_numpy)
    when_imported("torch", _seed_torch)


def fix_seeds(patcher: Patcher, by_rank: bool) -> None:
    """A seed that comes from the clock looks like any other, so every generator gets the same."""
    fixed = seed_for("stream") if by_rank else 0

    def seed(original: Callable[..., None], generator: Any, /, *args: Any, **kwargs: Any) -> None:
        frame = sys._getframe(2)
        while frame.f_globals is vars(random) and frame.f_back:
            frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Temporary files need names of their own, and so do our workers' seeds.
        if package in sys.stdlib_module_names or package == "autotune":
            original(generator, *args, **kwargs)
        else:
            original(generator, fixed)

    patcher.wrap(random.Random, "seed", seed)


def _seed_numpy(module: ModuleType) -> None:
    module.seed(seed_for("numpy"))
    # Where `default_rng()` gets its entropy. Loader workers and pinned draws reseed `random`.
    module.bit_generator.randbits = lambda bits: seed_for(random.getrandbits(bits))


def _seed_torch(torch: ModuleType) -> None:
    torch.default_generator.manual_seed(seed_for("torch"))
    torch.cuda.manual_seed_all(seed_for("torch"))  # Queued until CUDA starts.
