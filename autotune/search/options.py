"""What the user asks of a search."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from ..config import check_config, check_key, parse_value, spelled_right
from ..errors import UsageError
from ..knobs import KNOBS
from ..knobs.common.script_flags import is_flag_name
from ..reports.verification import NEED_CONSENT, Effect
from ..sizes import bytes_in


@dataclass
class Options:
    trials: int = 20
    trial_timeout_s: float | None = None
    seed: int = 0
    steps: int | None = None
    warmup: int | None = None
    memory_limit_bytes: int | None = None
    # None for every key that applies.
    knobs: list[str] | None = None
    exact: bool = False
    accept: list[Effect] = field(default_factory=list)
    # The values to try, by config key or by the name of the script's own flag.
    tune: dict[str, list[Any]] = field(default_factory=dict)
    accumulation_args: list[str] | None = None
    allow_write: list[Path] = field(default_factory=list)


def parse_size(text: str) -> int:
    if size := bytes_in(text):
        return size
    raise UsageError(f"--memory-limit must be a size with a unit, such as 70GiB, not {text!r}")


def parse_knobs(text: str) -> list[str]:
    keys = [spelled_right(key) for key in _items(text)]
    if not keys:
        raise UsageError("--knobs must name config keys, such as num_workers,precision")
    for key in keys:
        try:
            check_key(key)
        except UsageError as error:
            raise UsageError(f"--knobs: {error}") from None
    return keys


def parse_accept(text: str) -> list[Effect]:
    named = _items(text.lower())
    if not named or not {*named} <= {*NEED_CONSENT}:
        raise UsageError(f"--accept must name some of {','.join(NEED_CONSENT)}, not {text!r}")
    return [effect for effect in NEED_CONSENT if effect in named]


def parse_tune(entries: Sequence[str]) -> dict[str, list[Any]]:
    tuned: dict[str, list[Any]] = {}
    for entry in entries:
        name, _, text = entry.partition("=")
        name, values = name.strip().lstrip("-"), [parse_value(item) for item in _items(text)]
        if not values or not is_flag_name(name):
            raise UsageError(f"--tune must be NAME=A,B,C, such as num_workers=2,4, not {entry!r}")
        try:
            if spelled_right(name) in KNOBS:
                name = spelled_right(name)
                values = [check_config({name: value})[name] for value in values]
            else:
                # YAML's other words for true and false are text to a script.
                values = [
                    item if item.lower() in ("on", "off", "yes", "no") else value
                    for item, value in zip(_items(text), values, strict=True)
                ]
                for value in values:
                    check_config({"script_args": {name: value}})
        except UsageError as error:
            raise UsageError(f"--tune: {error}") from None
        if name in tuned:
            raise UsageError(f"--tune names `{name}` twice")
        tuned[name] = [value for index, value in enumerate(values) if value not in values[:index]]
    return tuned


def parse_accumulation_args(text: str) -> list[str]:
    flags = [flag.lstrip("-") for flag in _items(text)]
    if len(flags) != 2 or flags[0] == flags[1] or not all(map(is_flag_name, flags)):
        raise UsageError(
            "--accumulation-args must be the script's batch flag and its accumulation flag, "
            f"such as batch-size,accumulate, not {text!r}"
        )
    return flags


def _items(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]
