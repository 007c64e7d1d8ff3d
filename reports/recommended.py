"""`recommended.yaml`: a config that explains itself."""

import shlex
import textwrap

import yaml

from .search import Recommendation, SearchResult
from .search_outline import LOSSY_WARNING, describe_change, describe_outcome
from .units import format_count, one_line, printable

WIDTH = 96


def recommended_yaml(result: SearchResult, recommendation: Recommendation) -> str:
    lines = [
        *_comment(f"Found by autotune search, on {format_count(result.world_size, 'rank')}, for"),
        *(f"#   {line}" for line in printable(shlex.join(result.command)).split("\n")),
        "#",
    ]
    if recommendation.effect == "lossy":
        lines += [*_comment(LOSSY_WARNING), "#"]
    if recommendation.config:
        lines += _details(describe_outcome(result, recommendation))
    else:
        lines += _comment("No change is recommended: this config keeps the script's own settings.")
    lines.append("schema: 1")
    changes = {change.key: describe_change(change) for change in recommendation.changes}
    for key, value in recommendation.config.items():
        entry = yaml.safe_dump({key: value}, sort_keys=False, default_flow_style=False)
        lines += ["", *_details(changes.get(key, [])), entry.rstrip("\n")]
    return "\n".join(lines) + "\n"


def _details(details: list[tuple[str, str]]) -> list[str]:
    return [line for label, text in details for line in _comment(f"{label}: {text}")]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        one_line(text),
        WIDTH,
        initial_indent="# ",
        subsequent_indent="#   ",
        break_long_words=False,
        break_on_hyphens=False,
    )
