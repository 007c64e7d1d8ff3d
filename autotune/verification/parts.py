"""The other configs that checking one may call for."""

import itertools
from collections.abc import Iterable
from typing import Any, get_args

from .. import knobs
from ..config import check_config
from ..errors import UsageError
from ..knobs.base import Config, Effect
from ..knobs.dataloader.constants import KEYS as LOADER_KEYS

# Single changes that may let a script fit, each before those that change more.
_SAVERS: tuple[Config, ...] = (
    *({"sharding": stage} for stage in ("zero1", "zero2", "zero3")),
    {"activation_checkpointing": True},
    *({"accumulation_steps": parts} for parts in (2, 4, 8)),
)


def lossy_part(config: Config) -> dict[str, Any]:
    lossy = (k.key for k in knobs.used_by(config) if k.effect(config[k.key], config) == "lossy")
    return {key: config[key] for key in lossy}


def lowers_precision(config: Config) -> bool:
    return "precision" in lossy_part(config)


def recounts(config: Config, reference: Config) -> bool:
    """Whether the config trades the script's batch flags otherwise than the reference does."""
    ours, theirs = (
        {k.key: c[k.key] for k in knobs.used_by(c) if k.effect(c[k.key], c) == "recounted"}
        for c in (config, reference)
    )
    return ours != theirs


def without_lossy_keys(config: Config) -> dict[str, Any]:
    return _valid_part(config, [key for key in config if key not in lossy_part(config)])


def data_part(config: Config) -> dict[str, Any]:
    """The keys that may decide what a loader's epoch holds."""
    keys = (*LOADER_KEYS, "script_args", "accumulation_steps", "accumulation_args")
    return _valid_part(config, [key for key in keys if key in config])


def without_loader_keys(config: Config) -> dict[str, Any]:
    return {key: value for key, value in config.items() if key not in LOADER_KEYS}


def regrouping_part(config: Config) -> dict[str, Any]:
    """The keys that may change which samples share a loss, and so how much each counts."""
    keys = ("script_args", "accumulation_steps", "accumulation_args", "balance")
    return _valid_part(config, [key for key in keys if key in config])


def hidden_by_pinning(config: Config, ranks_alike: bool) -> dict[str, Any]:
    """The keys that claim to keep the random draws, and whose faults pinned draws may hide."""
    keys = [key for key in ("activation_checkpointing", "sharding") if key in config]
    # Where all ranks have the same gradient, it makes no difference when or whether they sync it.
    keys += [knob.key for knob in knobs.used_by(config) if ranks_alike and knob.leaves_draws]
    return _valid_part(config, keys)


def stand_ins(config: Config) -> list[dict[str, Any]]:
    """References for a script that does not fit: the mildest and smallest first.

    They are parts of `config` and single keys, but never the whole, which would prove nothing.
    """
    # A key that relieves nothing by itself says how another one acts, or is the script's own.
    keys = [k.key for k in knobs.used_by(config) if "memory" in k.relieves or not k.relieves]
    sizes = range(1, len(config))
    parts = [_valid_part(config, c) for size in sizes for c in itertools.combinations(keys, size)]
    found: list[dict[str, Any]] = []
    for each in (*parts, *(_valid_part(saver, saver) for saver in _SAVERS)):
        if each and each != config and each not in found:
            found.append(each)
    return sorted(found, key=lambda c: (get_args(Effect).index(knobs.effect_of(c)), len(c)))


def _valid_part(config: Config, keys: Iterable[str]) -> dict[str, Any]:
    """Empty if these keys cannot stand alone."""
    try:
        return check_config({key: config[key] for key in keys})
    except UsageError:
        return {}
