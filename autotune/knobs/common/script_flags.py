"""Changes the script's own flags: in `sys.argv`, in a parser's result, or in its variables."""

import argparse
import json
import os
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, Literal, NamedTuple

from ...errors import Declined
from ...probes.flags.command_line import command_line_flags
from ...probes.flags.flag import Flag
from ...probes.flags.names import canonical
from ...probes.flags.parsers import on_parsed
from ...probes.flags.variables import on_variables
from ...probes.runtime.patching import Patcher
from ...probes.status import REWRITTEN_VARIABLE

Source = Literal["command line", "parser", "variable"]
Rewrite = Callable[..., Sequence[Any] | None]


class Change(NamedTuple):
    """A flag's values, as they would stand on the command line."""

    own: str
    new: str
    source: Source


def is_flag_name(name: object) -> bool:
    return isinstance(name, str) and bool(canonical(name)) and not {" ", "=", ","} & set(name)


def rewrite_flags(patcher: Patcher, key: str, names: Sequence[str], change: Rewrite) -> None:
    """Give these flags the values `change(*theirs)`, which may be applied more than once."""
    on_parsed(patcher, partial(_rewrite, key, names, change, "parser"))
    try:
        # Only those that are there: adding a flag could break any process that we run in.
        _rewrite(key, names, change, "command line", command_line_flags())
    except Declined:
        return  # Raised while Python starts, it would be printed and then ignored.


def rewrite_variables(patcher: Patcher, key: str, names: Sequence[str], change: Rewrite) -> None:
    """For flags that `rewrite_flags` does not reach. The caller must check that it took effect."""
    done = False

    def found(flags: list[Flag]) -> None:
        nonlocal done
        earlier = rewritten(key, names[0])
        # Once only, since the script may go on to divide a variable among the ranks.
        if not done and (earlier is None or earlier.source == "variable"):
            done = _rewrite(key, names, change, "variable", flags)

    wanted = set(map(canonical, names))
    on_variables(patcher, lambda name: canonical(name) in wanted, found)


def rewritten(key: str, name: str) -> Change | None:
    change = _noted().get(f"{key}={canonical(name)}")
    return Change(*change) if change else None


def was_rewritten(key: str, name: str) -> bool:
    return rewritten(key, name) is not None


def _rewrite(
    key: str, names: Sequence[str], change: Rewrite, source: Source, among: list[Flag]
) -> bool:
    named = (next((flag for flag in among if flag.answers_to(name)), None) for name in names)
    flags = [flag for flag in named if flag]
    values = change(*(flag.value for flag in flags)) if len(flags) == len(names) else None
    if values is None or not all(map(partial(_takes, source), flags, values)):
        return False
    noted = _noted()
    for name, flag, value in zip(names, flags, values, strict=True):
        flag.assign(_converted(key, flag.action, value) if flag.action else value)
        # Only the first to rewrite a flag has seen the script's own value.
        own = earlier.own if (earlier := rewritten(key, name)) else str(flag.value)
        noted[f"{key}={canonical(name)}"] = Change(own, str(value), source)
    os.environ[REWRITTEN_VARIABLE] = json.dumps(noted)
    return True


def _takes(source: Source, flag: Flag, value: Any) -> bool:
    """Only argparse tells us how it would convert a value."""
    if source == "command line":
        return not isinstance(value, list | bool)
    return bool(flag.action) or type(value) is type(flag.value)


def _noted() -> Any:
    return json.loads(os.environ.get(REWRITTEN_VARIABLE, "{}"))


def _converted(key: str, action: argparse.Action, value: Any) -> Any:
    """The value as the parser would have made it from the command line."""
    if action.nargs == 0:
        if not isinstance(value, int):
            raise Declined(key, f"the script's `{action.dest}` is a switch: use true or false")
        return value
    several = action.nargs not in (None, "?")
    if isinstance(value, list) and not several:
        raise Declined(key, f"the script's `{action.dest}` takes a single value")
    items = [_typed(key, action, item) for item in (value if isinstance(value, list) else [value])]
    return items if several else items[0]


def _typed(key: str, action: argparse.Action, value: Any) -> Any:
    # `type=bool` would read "False" as true.
    convert = action.type if callable(action.type) else str
    try:
        typed = value if convert is bool and isinstance(value, bool) else convert(str(value))
        if action.choices is not None and typed not in action.choices:
            raise ValueError(f"its choices are {', '.join(map(str, action.choices))}")
    except (argparse.ArgumentTypeError, TypeError, ValueError) as error:
        reason = f"the script's `{action.dest}` does not take {value!r}: {error}"
        raise Declined(key, reason) from None
    return typed
