"""Reads and checks a config: flat YAML or JSON, one key per knob."""

import difflib
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import yaml

from .errors import Declined, UsageError
from .knobs import KNOBS, used_by

SCHEMA = 1


class _Loader(yaml.SafeLoader):
    def construct_mapping(self, node: yaml.MappingNode, deep: bool = False) -> dict[Any, Any]:
        # YAML would silently keep the last of two values.
        keys = [key.value for key, _ in node.value]
        for index, (key, _) in enumerate(node.value):
            if key.value in keys[:index]:
                problem = f"`{key.value}` is set twice"
                raise yaml.MarkedYAMLError(problem=problem, problem_mark=key.start_mark)
        return super().construct_mapping(node, deep)


# JSON writes 1e-05, which YAML 1.1 takes for text.
_Loader.add_implicit_resolver(
    "tag:yaml.org,2002:float", re.compile(r"^[-+]?\d+(\.\d*)?[eE][-+]?\d+$"), list("-+0123456789")
)


def load_config(path: str | os.PathLike[str]) -> dict[str, Any]:
    try:
        content = Path(path).read_bytes()
    except OSError as error:
        raise UsageError(f"cannot read the config {path}: {error.strerror}") from None
    if content.lstrip(b"\xef\xbb\xbf \r\n").startswith(b"{"):
        content = content.replace(b"\t", b" ")  # JSON may be indented with tabs; YAML may not.
    try:
        document = yaml.load(content, _Loader)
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
    except yaml.YAMLError:
        return text


def check_config(document: object) -> dict[str, Any]:
    """Return the config without its `schema`, or raise `UsageError`."""
    if not isinstance(document, Mapping):
        raise UsageError("a config is a mapping of keys to values, such as `num_workers: 4`")
    config = dict(document)
    schema = config.pop("schema", SCHEMA)
    if schema != SCHEMA:
        raise UsageError(f"it has schema {schema!r}, and this autotune reads schema {SCHEMA}")
    for key, value in config.items():
        check_key(key)
        try:
            KNOBS[key].check(value)
        except ValueError as error:
            raise UsageError(f"`{key}` {error}, not {value!r}") from None
    for knob in used_by(config):
        if reason := knob.conflict(config[knob.key], config):
            raise Declined(knob.key, reason)
    return config


def check_key(key: object) -> None:
    if key not in KNOBS:
        close = difflib.get_close_matches(str(key), KNOBS, n=1)
        hint = f"Did you mean `{close[0]}`?" if close else f"The keys are {', '.join(KNOBS)}."
        raise UsageError(f"unknown key `{key}`. {hint}")
