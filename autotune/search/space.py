"""The values that are worth trying on this script, and the configs that they make."""

import json
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import msgspec

from .. import knobs
from ..config import check_config
from ..errors import Declined, UsageError
from ..knobs import KNOBS
from ..reports.search import DeclinedValue
from ..reports.summary import Summary
from ..reports.verification import Effect
from .consent import Consent, Tier
from .options import Options
from .trial_runner import Config

# The value of some dimensions. A dimension is a config key, or one of the script's own flags.
Choice = dict[str, Any]

# A change is tried while it could still win this share of the step.
WORTHWHILE = 0.03
# And one that costs a launch, this share: more, if it could only be offered.
REAL_CHANCE, _CHANCE_OF_AN_OFFER = 0.15, 0.2
# What a config must be worth. That pays for its verification, so a further key needs less.
MIN_GAIN, SMALL_GAIN = 1.03, 1.015

_FLAG = "--"
_NOT_A_DIMENSION = ("script_args", "accumulation_args")


class Dimensions(msgspec.Struct):
    values: dict[str, list[Any]]
    declined: list[DeclinedValue]


def dimensions_of(baseline: Summary, options: Options) -> Dimensions:
    found = Dimensions({}, [])
    for name, values in options.tune.items():
        found.values[name if name in KNOBS else _FLAG + name] = list(values)
    for key, knob in KNOBS.items():
        if key in options.tune or (options.knobs is not None and key not in options.knobs):
            continue
        try:
            offered = list(knob.candidates(baseline))
        except Declined as declined:
            if options.knobs is not None or knob.searched_by_default:
                found.declined.append(DeclinedValue(key=key, value=None, reason=declined.reason))
            continue
        if key == "accumulation_steps" and options.accumulation_args:
            offered = [*_coarser_steps(baseline), *offered]
        proposed = [each.config[key] for each in baseline.findings if key in each.config]
        found.values[key] = []
        for value in _distinct([*proposed, *offered]):
            if options.knobs is not None or not (why := knob.held_back(value, baseline)):
                found.values[key].append(value)
            elif value in proposed or knob.gain(value, baseline) >= WORTHWHILE:
                reason = f"{why}. `--knobs {key}` tries it anyway"
                found.declined.append(DeclinedValue(key=key, value=value, reason=reason))
    consent = Consent(options, baseline)
    space = Space(found, baseline, options, consent)
    for key, values in found.values.items():
        for value in list(values):
            if effect := consent.ruled_out(space.alone(key, value)):
                values.remove(value)
                found.declined.append(_ruled_out(key, value, effect))
    found.values = {key: values for key, values in found.values.items() if values}
    return found


def ruled_out_values(config: Config, consent: Consent) -> list[DeclinedValue]:
    """Those that `--exact` does not take, by what verification has shown of them."""
    effect = consent.ruled_out(config)
    effects = consent.effects(config).items()
    return [_ruled_out(key, config[key], own) for key, own in effects if own == effect]


def _ruled_out(key: str, value: Any, effect: Effect) -> DeclinedValue:
    return DeclinedValue(key=key, value=value, reason=f"{effect}, and --exact")


class Space:
    def __init__(
        self, dimensions: Dimensions, baseline: Summary, options: Options, consent: Consent
    ) -> None:
        self._consent = consent
        self.values = dimensions.values
        self.declined = list(dimensions.declined)
        self.tuned = {name if name in KNOBS else _FLAG + name for name in options.tune}
        self.named = set(options.knobs or ())
        self._baseline, self._flags = baseline, options.accumulation_args
        # False for a script that ends too soon to time a second config.
        self.switches = True

    def allowed(self, name: str) -> list[Any]:
        banned = [each.value for each in self.declined if each.key == name]
        return [value for value in self.values.get(name, []) if value not in banned]

    def config(self, choice: Choice) -> Config | None:
        """None if it holds a declined value, or keys that conflict."""
        banned = [(each.key, each.value) for each in self.declined]
        config: Config = {}
        for name, value in choice.items():
            if name.startswith(_FLAG):
                config.setdefault("script_args", {})[name.removeprefix(_FLAG)] = value
            else:
                config[name] = value
        if "accumulation_steps" in config:
            if any(key == "accumulation_args" for key, _ in banned):
                config["accumulation_args"] = []
            elif self._flags:
                config["accumulation_args"] = self._flags
        for knob in KNOBS.values():
            knob.normalise(config, self._baseline)
        # What a stand-in for the baseline set looks like the script's own, and is not.
        stand_in = self._baseline.environment.config
        config |= {key: value for key, value in stand_in.items() if choice.get(key) == value}
        if "accumulation_steps" in config and "accumulation_args" in stand_in:
            config.setdefault("accumulation_args", [])
        if any(item in banned for item in choice_of(config).items()):
            return None
        try:
            check_config(config)
        except UsageError:
            return None
        return {key: config[key] for key in KNOBS if key in config}

    def without(self, config: Config, name: str) -> Config | None:
        """Keys that depend on this dimension go with it."""
        return self.config({key: value for key, value in choice_of(config).items() if key != name})

    def dependants(self, config: Config, name: str) -> set[str]:
        without = self.without(config, name)
        return set() if without is None else {*choice_of(config)} - {name, *choice_of(without)}

    def fixed_part(self, config: Config) -> Config:
        """The keys that a launch must start with, and keep."""
        live = knobs.switchable(config, self._baseline) if self.switches else {}
        if self._baseline.environment.config:
            # The script does not fit without some of these, even for a step.
            saving = ("accumulation_args", *(key for key in KNOBS if saves_memory(key)))
            live = {key: value for key, value in live.items() if key not in saving}
        return {key: value for key, value in config.items() if key not in live}

    def shares_launch(self, fixed: Config) -> Callable[[Config], bool]:
        """Tells the configs that a launch with these fixed keys can switch to."""
        return lambda config: self.fixed_part(config) == fixed

    def is_live(self, config: Config) -> bool:
        """Whether a job with the script's own settings can switch to it."""
        return not self.fixed_part(config)

    def needs_launch(self, name: str, value: Any) -> bool:
        return not self.is_live(self.alone(name, value))

    def least_chance(self, name: str, value: Any) -> float:
        """For a launch of its own."""
        return _CHANCE_OF_AN_OFFER if self.tier(name, value) is Tier.OFFERED else REAL_CHANCE

    def alone(self, name: str, value: Any) -> Config:
        """The config that changes nothing else."""
        return self.config({name: value}) or ({name: value} if name in KNOBS else {})

    def tier(self, name: str, value: Any) -> Tier:
        return self._consent.tier(self.alone(name, value))

    def nearest(self, name: str, wanted: Any) -> Any:
        """Our value for one that a finding asks for: no less than that, if there is one."""
        values = self.allowed(name)
        if wanted in values or not values or type(wanted) not in (int, float):
            return wanted if wanted in values else None
        return min((value for value in values if value >= wanted), default=max(values))


def choice_of(config: Mapping[str, Any]) -> Choice:
    flags = {_FLAG + name: value for name, value in config.get("script_args", {}).items()}
    return {**{k: v for k, v in config.items() if k not in _NOT_A_DIMENSION}, **flags}


def is_lossy(name: str, value: Any) -> bool:
    return name in KNOBS and knobs.effect_of({name: value}) == "lossy"


def saves_memory(name: str) -> bool:
    return name in KNOBS and "memory" in KNOBS[name].relieves


def identity(value: object) -> str:
    return json.dumps(value, sort_keys=True)


def _coarser_steps(baseline: Summary) -> list[int]:
    """A knob offers these only for flags that it recognises by their names."""
    own = baseline.setup.micro_batches if baseline.setup else 1
    return [steps for steps in (1, own // 2) if 0 < steps < own and own % steps == 0]


def _distinct(values: list[Any]) -> Iterator[Any]:
    return (value for index, value in enumerate(values) if value not in values[:index])
