"""Declares `script_args`."""

import shlex
from collections.abc import Mapping
from functools import partial
from typing import TYPE_CHECKING, Any

from ...probes.flags.names import canonical
from ..base import Config, Effect, Knob
from ..common.script_flags import is_flag_name, rewrite_flags, was_rewritten
from ..common.traded_flags import TradedFlag

if TYPE_CHECKING:
    from ...probes.runtime.events import Runtime
    from ...probes.runtime.patching import Patcher
    from ...reports.summary import Summary


class ScriptArgs(Knob[Mapping[str, object]]):
    key = "script_args"

    def check(self, value: object) -> None:
        if not (
            isinstance(value, Mapping)
            and all(map(is_flag_name, value))
            and all(isinstance(item, str | int | float) for item in _items(value))
        ):
            raise ValueError(
                "must be a mapping of the script's flags to values, such as `{tile: 4}`"
            )

    def conflict(self, value: Mapping[str, object], config: Config) -> str | None:
        traded = (canonical(TradedFlag.parse(n).name) for n in config.get("accumulation_args", ()))
        if shared := sorted(set(traded) & set(map(canonical, value))):
            return f"`{shared[0]}` is set by `accumulation_steps` too"
        return None

    def effect(self, value: Mapping[str, object], config: Config) -> Effect:
        return "resampled"

    def hand_edit(self, value: Mapping[str, object], config: Config) -> str:
        words = []
        for name, setting in value.items():
            if setting is not False:
                shown = [] if setting is True else _items({name: setting})
                words += [f"--{name.lstrip('-')}", *map(str, shown)]
        return f"# on the script's command line: {shlex.join(words)}"

    def normalise(self, config: dict[str, Any], baseline: "Summary") -> None:
        own = baseline.setup.flags if baseline.setup else {}
        given = config.pop(self.key, {})
        if changed := {name: v for name, v in given.items() if own.get(canonical(name)) != v}:
            config[self.key] = changed

    def prepare(self, value: Mapping[str, object], config: Config, patcher: "Patcher") -> None:
        for name, setting in value.items():
            rewrite_flags(patcher, self.key, [name], lambda _, setting=setting: [setting])

    def install(self, value: Mapping[str, object], config: Config, runtime: "Runtime") -> None:
        from ..common.models import require_by_first_update

        for name in value:
            reason = (
                f"the script has no argparse flag `{name}`, no other parser has one of that type, "
                "nor is it on its command line"
            )
            require_by_first_update(
                runtime, self.key, partial(was_rewritten, self.key, name), reason
            )


def _items(flags: Mapping[str, Any]) -> list[Any]:
    return [item for v in flags.values() for item in (v if isinstance(v, list) else [v])]
