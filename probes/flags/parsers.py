"""Hands over a parser's result, with its defaults and config files, before the script sees it."""

import argparse
import functools
import inspect
from collections.abc import Callable, Iterable
from functools import partial
from types import ModuleType
from typing import Any

from ..runtime.patching import Function, Patcher, when_imported
from .flag import Flag
from .nested import flags_in

Listener = Callable[[list[Flag]], object]


def on_parsed(patcher: Patcher, listener: Listener) -> None:
    """What the listener assigns to a flag is what the script gets."""
    hooks = list(_HOOKS)
    patcher.on_undo(hooks.clear)

    def imported(hook: tuple[str, str, Function], module: ModuleType) -> None:
        _, path, around = hook
        class_name, _, name = path.rpartition(".")
        owner = getattr(module, class_name, None) if class_name else module
        # Some of these are private. Without one, its flags are found on the command line alone.
        if hook in hooks and hasattr(owner, name):
            patcher.wrap(owner, name, partial(around, listener))

    for hook in _HOOKS:
        when_imported(hook[0], partial(imported, hook))


def _argparse(listener: Listener, original: Function, parser: Any, /, *args: Any, **kw: Any) -> Any:
    parsed = original(parser, *args, **kw)
    actions: dict[str, list[argparse.Action]] = {}
    for action in parser._actions:
        actions.setdefault(action.dest, []).append(action)
    # A launcher's flags may have the same names as those of the script that it starts.
    if actions.keys() & {"training_script", "user_script"}:
        return parsed
    flags, namespace = [], parsed[0]
    for name in dict.fromkeys([*actions, *getattr(namespace, "__dict__", {})]):
        flag = Flag(name, getattr(namespace, name, None), partial(setattr, namespace, name))
        for action in actions.get(name, []):
            options = tuple(action.option_strings)
            flags.append(flag._replace(prefix=_prefix(options), aliases=options, action=action))
        if name not in actions:
            flags.append(flag)
    listener(flags)
    return parsed


def _jsonargparse(
    listener: Listener, original: Function, parser: Any, /, *args: Any, **kw: Any
) -> Any:
    config = original(parser, *args, **kw)
    # A subcommand's parser has not seen the config files that its parent has.
    if getattr(parser, "parent_parser", None) is None:
        subcommand = getattr(config, "subcommand", None)
        section = getattr(config, subcommand, config) if isinstance(subcommand, str) else config
        listener(_spelled("--{}=", flags_in(section)))
    return config


def _hydra(listener: Listener, original: Function, /, *args: Any, **kw: Any) -> Any:
    config = original(*args, **kw)
    flags = (flag for flag in flags_in(config) if not flag.name.startswith("hydra."))
    listener(_spelled("{}=", flags))
    return config


def _click(listener: Listener, original: Function, command: Any, ctx: Any, args: Any) -> Any:
    rest = original(command, ctx, args)
    options = {each.name: tuple(each.opts) for each in command.params}
    flags = [flag._replace(aliases=options.get(flag.name, ())) for flag in flags_in(ctx.params)]
    listener([flag._replace(prefix=_prefix(flag.aliases)) for flag in flags])
    return rest


def _fire(listener: Listener, original: Function, function: Any, /, *rest: Any, **kw: Any) -> Any:
    parse = original(function, *rest, **kw)

    def parsing(words: list[str]) -> Any:
        (args, kwargs), *others = parse(words)
        return _arguments(listener, function, args, kwargs), *others

    return parsing


def _tyro(listener: Listener, original: Function, /, *args: Any, **kw: Any) -> Any:
    def dashed(flags: list[Flag]) -> None:
        listener([each._replace(prefix=f"--{each.name.replace('_', '-')} ") for each in flags])

    if not args or not inspect.isfunction(function := args[0]):
        config = original(*args, **kw)
        dashed(list(flags_in(config)))
        return config

    @functools.wraps(function)
    def calling(*given: Any, **named: Any) -> Any:
        given, named = _arguments(dashed, function, given, named)
        return function(*given, **named)

    return original(calling, *args[1:], **kw)


def _arguments(listener: Listener, function: Any, args: Any, kwargs: Any) -> tuple[Any, Any]:
    """For a parser whose flags are a function's parameters: what to call that with."""
    try:
        bound = inspect.signature(function).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return args, kwargs
    bound.apply_defaults()
    listener(_spelled("--{}=", flags_in(bound.arguments)))
    return bound.args, bound.kwargs


def _spelled(form: str, flags: Iterable[Flag]) -> list[Flag]:
    return [flag._replace(prefix=form.format(flag.name)) for flag in flags]


def _prefix(options: tuple[str, ...]) -> str | None:
    longest = max(options, key=len, default="")
    return f"{longest} " if longest.startswith("-") else None


# HfArgumentParser and simple_parsing go through argparse, and LightningCLI through jsonargparse.
_HOOKS: tuple[tuple[str, str, Function], ...] = (
    ("argparse", "ArgumentParser.parse_known_args", _argparse),
    ("jsonargparse", "ArgumentParser.parse_args", _jsonargparse),
    ("hydra._internal.config_loader_impl", "ConfigLoaderImpl.load_configuration", _hydra),
    ("click.core", "Command.parse_args", _click),
    ("typer._click.core", "Command.parse_args", _click),
    ("fire.core", "_MakeParseFn", _fire),
    ("tyro", "cli", _tyro),
)
