"""Reads and checks a config: flat YAML or JSON, one key per knob."""

import codecs
import difflib
import os
import re
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

import yaml

from .errors import Declined, UsageError
from .knobs import KNOBS, used_by
from .reports.masking import HIDDEN

SCHEMA = 1


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would silently keep the last of two values.
        seen = set()
        for key, _ in node.value:
            if str(key.value) in seen:
                problem = f"`{key.value}` is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
            seen.add(str(key.value))
        return super().construct_mapping(node, deep)

    def construct_decimal(self, node: yaml.ScalarNode) -> int | str:
        """YAML 1.1 would read 010 as 8, and 1:30 as 90."""
        digits = str(node.value).replace("_", "")
        return int(digits) if digits.lstrip("+-").isdecimal() else str(node.value)


_Loader.add_constructor("tag:yaml.org,2002:int", _Loader.construct_decimal)
# JSON writes 1e-05, which YAML 1.1 takes for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    wide = content.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    text = content.decode("utf-16" if wide else "utf-8-sig", errors="replace")
    try:
        # Editors leave tabs, and text copied from a page has no-break spaces. YAML takes neither.
        document = yaml.load(text.replace("\t", "  ").replace("\xa0", " "), _Loader)
    except yaml.MarkedYAMLError as error:
        line = f", line {error.problem_mark.line + 1}" if error.problem_mark else ""
        raise UsageError(f"{path}{line}: {error.problem}") from None
    except (yaml.YAMLError, RecursionError, ValueError) as error:
        raise UsageError(f"{path} is not a YAML or JSON file: {error}") from None
    try:
        return check_config({} if document is None else document)
    except UsageError as error:
        raise UsageError(f"{path}: {error}") from None


def parse_value(text: str) -> Any:
    """Read a value from the command line as it would be read from a file."""
    try:
        return yaml.load(text, _Loader)
    except (yaml.YAMLError, RecursionError, ValueError):
        return text


def check_config(document: object) -> dict[str, Any]:
    """Return the config without its `schema`, or raise `UsageError`."""
    if not isinstance(document, Mapping):
        raise UsageError("a config is a mapping of keys to values, such as `num_workers: 4`")
    config: dict[str, Any] = {}
    for written, value in document.items():
        if (key := spelled_right(written)) in config:
            raise UsageError(f"`{key}` is set twice")
        config[key] = value
    schema = config.pop("schema", SCHEMA)
    if SCHEMA not in _readings(schema):
        raise UsageError(f"it has schema {schema!r}, and this autotune reads schema {SCHEMA}")
    for key, value in config.items():
        check_key(key)
        if HIDDEN in str(value):
            raise UsageError(f"`{key}` has {HIDDEN} from a report: put the real value there")
        config[key] = _checked(key, value)
    for knob in used_by(config):
        if reason := knob.conflict(config[knob.key], config):
            raise Declined(knob.key, reason)
    return config


def spelled_right(key: object) -> str:
    return str(key).strip().lower().replace("-", "_")


def _checked(key: str, value: Any) -> Any:
    problem = None
    for reading in _readings(value):
        try:
            KNOBS[key].check(reading)
        except ValueError as error:
            problem = problem or error
        else:
            return reading
    raise UsageError(f"`{key}` {problem}, not {'empty' if value is None else repr(value)}")


def _readings(value: Any) -> Iterator[Any]:
    """The value as it is, and then what it means without its quotes, capitals or `.0`."""
    yield value
    if isinstance(value, str):
        yield value.strip().lower()
        value = parse_value(value.strip().lower())
        if isinstance(value, int | float):
            yield value
    if isinstance(value, float) and value.is_integer():
        yield int(value)


def check_key(key: object) -> None:
    if key not in KNOBS:
        close = difflib.get_close_matches(str(key), KNOBS, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(KNOBS)}."
        raise UsageError(f"unknown key `{key}`. {hint}")
