"""The flags in `sys.argv`, whoever parses them: `--key value`, `--key=value` and `key=value`."""

import re
import sys
from functools import partial

from .flag import Flag
from .names import canonical

_NAME = re.compile(r"(-{0,2}|\+{1,2})[A-Za-z_][\w.-]*")


def command_line_flags() -> list[Flag]:
    """Their values are text. Of a flag that is given twice, the last counts."""
    words, found = getattr(sys, "argv", []), {}
    for index, word in enumerate(words[1:], 1):
        flag, equals, value = word.partition("=")
        if not _NAME.fullmatch(flag):
            continue
        name, following = canonical(flag), words[index + 1 : index + 2]
        if equals:
            found[name] = Flag(name, value, partial(_assign, index, f"{flag}="), f"{flag}=")
        elif flag.startswith("-") and following and not following[0].startswith("--"):
            found[name] = Flag(name, following[0], partial(_assign, index + 1, ""), f"{flag} ")
    return list(found.values())


def _assign(index: int, prefix: str, value: object) -> None:
    sys.argv[index] = f"{prefix}{value}"
