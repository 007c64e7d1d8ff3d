"""Changes the values of the script's own flags: as argparse returns them, or else in `sys.argv`."""

import argparse
import json
import os
import sys
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any, NamedTuple

from ..errors import Declined
from .bystanders import is_bystander

if TYPE_CHECKING:
    from ..probes.runtime.patching import Patcher

# In the environment, since a script may parse its flags and then spawn the processes that train.
_REWRITTEN = "AUTOTUNE_REWRITTEN_FLAGS"


class Change(NamedTuple):
    """A flag's values, as they would stand on the command line."""

    own: str
    new: str


def canonical(name: str) -> str:
    return name.lstrip("-").replace("-", "_")


def is_flag_name(name: object) -> bool:
    return isinstance(name, str) and bool(canonical(name)) and not {" ", "=", ","} & set(name)


def rewrite_flags(
    patcher: "Patcher", key: str, names: Sequence[str], change: Callable[..., Sequence[Any]]
) -> None:
    """Give these flags the values `change(*theirs)`, which may be applied more than once."""
    if is_bystander():
        return

    def parsing(original: Callable[..., Any], parser: Any, /, *args: Any, **kwargs: Any) -> Any:
        namespace, rest = original(parser, *args, **kwargs)
        actions = [found for name in names if (found := _action(parser, name))]
        if len(actions) == len(names) and not _is_launcher(parser):
            own = [getattr(namespace, action.dest, None) for action in actions]
            values = change(*own)
            for action, value in zip(actions, values, strict=True):
                setattr(namespace, action.dest, _converted(key, action, value))
            _note(key, names, own, values)
        return namespace, rest

    patcher.wrap(argparse.ArgumentParser, "parse_known_args", parsing)
    _rewrite_command_line(key, names, change)


def rewritten(key: str, name: str) -> Change | None:
    change = _noted().get(f"{key}={canonical(name)}")
    return Change(*change) if change else None


def was_rewritten(key: str, name: str) -> bool:
    return rewritten(key, name) is not None


def _noted() -> Any:
    return json.loads(os.environ.get(_REWRITTEN, "{}"))


def _note(key: str, names: Sequence[str], own: Sequence[Any], new: Sequence[Any]) -> None:
    changes = zip(names, own, new, strict=True)
    noted = {f"{key}={canonical(name)}": [str(old), str(now)] for name, old, now in changes}
    # Only the first to rewrite a flag has seen the script's own value.
    os.environ[_REWRITTEN] = json.dumps(noted | _noted())


def _action(parser: argparse.ArgumentParser, name: str) -> argparse.Action | None:
    for action in parser._actions:
        if canonical(name) in map(canonical, (action.dest, *action.option_strings)):
            return action
    return None


def _is_launcher(parser: argparse.ArgumentParser) -> bool:
    """A launcher's flags may have the same names as those of the script that it starts."""
    return any(action.dest in ("training_script", "user_script") for action in parser._actions)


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


def _rewrite_command_line(
    key: str, names: Sequence[str], change: Callable[..., Sequence[Any]]
) -> None:
    """For click, Hydra and the like. Adding a flag could break any process that we run in."""
    places = [place for name in names if (place := _place(name))]
    if len(places) < len(names):
        return
    own = [sys.argv[index].removeprefix(prefix) for index, prefix in places]
    try:
        values = change(*own)
    except Declined:
        return  # Raised while Python starts, it would be printed and then ignored.
    if not any(isinstance(value, list | bool) for value in values):
        for (index, prefix), value in zip(places, values, strict=True):
            sys.argv[index] = f"{prefix}{value}"
        _note(key, names, own, values)


def _place(name: str) -> tuple[int, str] | None:
    """The index of the last word that holds this flag's value, and what precedes it in the word."""
    words = getattr(sys, "argv", [])
    for index in range(len(words) - 1, 0, -1):
        flag, equals, _ = words[index].partition("=")
        if canonical(flag) != canonical(name):
            continue
        if equals:
            return index, flag + equals
        following = words[index + 1 : index + 2]
        if flag.startswith("-") and following and not following[0].startswith("--"):
            return index + 1, ""
    return None
