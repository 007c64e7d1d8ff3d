"""Keeps the graphs of a run whose arithmetic we have altered apart from every other run's.

torch.compile's caches know `F.dropout` by its name. Without this, a run with dropout off would be
given the script's own graph, and a later real run a graph with no dropout.
"""

from types import ModuleType

import torch.compiler.config

from ..runtime.patching import Patcher, when_imported
from . import private


def isolate_compile_cache(patcher: Patcher, tag: str) -> None:
    """Until `undo`, after which whoever trains on must call `torch.compiler.reset`."""
    # It is part of the keys of the AOTAutograd, FX graph, autotuning and PGO caches, remote or not.
    config = torch.compiler.config
    tag = f"{config.cache_key_tag}:autotune-{tag}"
    patcher.on_undo(private.force_config(config, "cache_key_tag", tag))

    def without_precompile(dynamo_config: ModuleType) -> None:
        """That cache knows a function by its source alone."""
        patcher.on_undo(private.force_config(dynamo_config, "caching_precompile", False))

    when_imported("torch._dynamo.config", without_precompile)
