"""Gives a script that sets no seed the same one in every run. Importable without torch."""

import os
import pickle
import random
import sys
import zlib
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ..runtime.patching import Patcher, when_imported
from .format import Request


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


def watch_seeds(patcher: Patcher, request: Request) -> set[int]:
    """Gathers digests of the seeds that the script gives a `random.Random`, and may fix them."""
    given: set[int] = set()
    kept = {*(request.kept_seeds or ())}
    # With one seed, ranks that differ by their clocks alone would have the same samples.
    fixed = 0 if request.kept_seeds is None else seed_for("stream")

    def seed(
        original: Callable[..., None], generator: Any, a: Any = None, version: int = 2
    ) -> None:
        frame = sys._getframe(2)
        while frame.f_globals is vars(random) and frame.f_back:
            frame = frame.f_back
        package = str(frame.f_globals.get("__name__")).partition(".")[0]
        # Temporary files need names of their own, and so do our workers' seeds.
        if package not in sys.stdlib_module_names and package != "autotune":
            digest = zlib.crc32(pickle.dumps(a, protocol=4))
            if a is not None:
                given.add(digest)
            if request.fixed_seeds and digest not in kept:
                a = fixed
        original(generator, a, version)

    patcher.wrap(random.Random, "seed", seed)
    return given


def _seed_numpy(module: ModuleType) -> None:
    module.seed(seed_for("numpy"))
    # Where `default_rng()` gets its entropy. Loader workers and pinned draws reseed `random`.
    module.bit_generator.randbits = lambda bits: seed_for(random.getrandbits(bits))


def _seed_torch(torch: ModuleType) -> None:
    torch.default_generator.manual_seed(seed_for("torch"))
    torch.cuda.manual_seed_all(seed_for("torch"))  # Queued until CUDA starts.
