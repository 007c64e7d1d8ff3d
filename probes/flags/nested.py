"""The values in a config: dicts, namespaces, dataclasses, OmegaConf and the user's classes."""

import argparse
import dataclasses
import re
import sys
from collections.abc import Iterator
from functools import partial
from types import SimpleNamespace
from typing import Any

from ..runtime.frames import is_installed
from .flag import Flag

_KEY = re.compile(r"[A-Za-z][\w-]*")
_DEEPEST = 5
# A larger dict is data, such as a vocabulary.
_MOST_KEYS = 500


def flags_in(config: object, path: str = "", depth: int = _DEEPEST) -> Iterator[Flag]:
    derived = _read_after_init(config)
    for key, value in _items(config):
        if not isinstance(key, str) or not _KEY.fullmatch(key) or key in derived:
            continue
        if issubclass(type(value), int | float | str):
            yield Flag(path + key, value, partial(_assign, config, key))
        elif depth:
            yield from flags_in(value, f"{path}{key}.", depth - 1)


def _items(config: Any) -> list[tuple[object, object]]:
    """Runs none of the script's code, such as a property or a resolver."""
    kind = type(config)
    if issubclass(kind, dict):
        return list(dict.items(config)) if dict.__len__(config) <= _MOST_KEYS else []
    if _is_omegaconf(config):
        api = sys.modules["omegaconf"].OmegaConf
        keys = [key for key in config if not api.is_interpolation(config, key)]
        return [(key, config[key]) for key in keys if not api.is_missing(config, key)]
    if dataclasses.is_dataclass(kind) and not kind.__dictoffset__:
        return [(each.name, getattr(config, each.name, None)) for each in dataclasses.fields(kind)]
    if issubclass(kind, argparse.Namespace | SimpleNamespace):
        return list(vars(config).items())
    if kind is type and _is_users(config):
        return list(vars(config).items())
    if kind.__dictoffset__ and (dataclasses.is_dataclass(kind) or _is_users(kind)):
        own = (vars(each) for each in reversed(kind.__mro__) if _is_users(each))
        return list({key: v for each in (*own, vars(config)) for key, v in each.items()}.items())
    return []


def _assign(config: Any, key: str, value: object) -> None:
    if isinstance(config, dict):
        config[key] = value
    elif _is_omegaconf(config):
        with sys.modules["omegaconf"].read_write(config):
            config[key] = value
    elif isinstance(config, type):
        setattr(config, key, value)
    else:
        object.__setattr__(config, key, value)  # A dataclass may be frozen.


def _read_after_init(config: object) -> tuple[str, ...]:
    """What a dataclass has worked out from a field would not follow a later change to it."""
    if not dataclasses.is_dataclass(type(config)):
        return ()
    code = getattr(getattr(type(config), "__post_init__", None), "__code__", None)
    return code.co_names if code else ()


def _is_omegaconf(config: object) -> bool:
    return type(config) is getattr(sys.modules.get("omegaconf"), "DictConfig", None)


def _is_users(kind: type) -> bool:
    return is_users_module(getattr(sys.modules.get(kind.__module__), "__dict__", {}))


def is_users_module(namespace: dict[str, Any]) -> bool:
    name, file = str(namespace.get("__name__")), namespace.get("__file__")
    if name in ("__main__", "__mp_main__"):
        return True
    is_ours = name.partition(".")[0] in ("autotune", "torch")
    return isinstance(file, str) and not is_ours and not is_installed(file)
