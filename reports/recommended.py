"""`recommended.yaml` and `offered.yaml`: configs that explain themselves."""

import shlex
import textwrap
from typing import Any

import yaml
from msgspec.structs import replace

from .redaction import redacted
from .search import Recommendation, SearchResult
from .search_outline import consent_warnings, describe_change, describe_outcome
from .units import format_count, one_line, printable

WIDTH = 94


def recommended_yaml(result: SearchResult, recommendation: Recommendation) -> str:
    """The comments hold no secret. The settings are the real ones, for `run` to apply."""
    # As a part of the result, so that the same is hidden as in the views.
    shared = redacted(replace(result, recommended=recommendation))
    return config_file(shared, shared.recommended, recommendation.config)


def config_file(
    result: SearchResult, recommendation: Recommendation, config: dict[str, Any]
) -> str:
    """Hides nothing: `result` and `recommendation` must have been redacted."""
    ranks = format_count(result.world_size, "rank")
    lines = _comment(f"Found by autotune search, on {ranks}, for\n{shlex.join(result.command)}")
    lines.append("#")
    for warning in consent_warnings(recommendation):
        lines += [*_comment(warning), "#"]
    if recommendation.config:
        lines += _details(describe_outcome(result, recommendation))
    else:
        lines += _comment("No change is recommended: this config keeps the script's own settings.")
    lines.append("schema: 1")
    changes = {change.key: describe_change(change) for change in recommendation.changes}
    for key, value in config.items():
        lines += ["", *_details(changes.get(key, [])), config_yaml({key: value})]
    if result.tuned_on:
        lines += ["", tuned_on_comment(result.tuned_on)]
    return "\n".join(lines) + "\n"


def tuned_on_comment(tuned_on: str) -> str:
    """Never wrapped, since `run` reads it."""
    return f"# {one_line(tuned_on).removeprefix('# ')}"


def config_yaml(config: dict[str, Any]) -> str:
    return yaml.safe_dump(config, sort_keys=False, default_flow_style=False).rstrip("\n")


def _details(details: list[tuple[str, str]]) -> list[str]:
    return [line for label, text in details for line in _comment(f"{label}: {text}")]


def _comment(text: str) -> list[str]:
    """Prose is wrapped. Text of several lines may be code, and keeps them."""
    lines = printable(text).split("\n")
    if len(lines) == 1:
        lines = textwrap.wrap(lines[0], WIDTH, break_long_words=False, break_on_hyphens=False)
    return [f"#{'   ' if index else ' '}{line}".rstrip() for index, line in enumerate(lines)]
