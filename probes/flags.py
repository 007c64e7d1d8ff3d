"""The whole-number flags that the script parsed: among them its batch size and accumulation."""

import argparse
from collections.abc import Callable
from typing import Any

from .runtime.patching import Patcher


def watch_flags(patcher: Patcher) -> dict[str, int]:
    """Return a mapping, by argparse's `dest`, that fills as the script parses its arguments."""
    flags: dict[str, int] = {}

    def parsing(original: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        parsed = original(*args, **kwargs)
        values = getattr(parsed[0], "__dict__", {})
        flags.update({name: value for name, value in values.items() if type(value) is int})
        return parsed

    patcher.wrap(argparse.ArgumentParser, "parse_known_args", parsing)
    return flags
