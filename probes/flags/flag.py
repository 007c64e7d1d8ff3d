"""One setting of the script, wherever it is held."""

import argparse
from collections.abc import Callable
from typing import Any, NamedTuple

from .names import canonical


class Flag(NamedTuple):
    # With dots between the levels of a nested config.
    name: str
    value: Any
    assign: Callable[[Any], object]
    # What precedes the value on a command line, such as "--batch-size " or "data.batch=".
    prefix: str | None = None
    aliases: tuple[str, ...] = ()
    action: argparse.Action | None = None

    def answers_to(self, name: str) -> bool:
        return canonical(name) in map(canonical, (self.name, *self.aliases))
