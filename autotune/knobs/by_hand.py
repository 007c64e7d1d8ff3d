"""A config's changes in plain PyTorch, for those who would rather edit their script."""

import json
import re
import textwrap
from collections.abc import Iterable
from typing import TYPE_CHECKING

from . import used_by
from .base import AnyKnob, Config

if TYPE_CHECKING:
    from ..reports.summary import Summary

_HEADER = '''"""The changes of this config, as code for your script.

Import from this file, or copy the lines. They leave out the checks that `autotune run` keeps on.
"""'''
_WIDTH = 98


def by_hand(
    config: Config, frameworks: Iterable[str] = (), baseline: "Summary | None" = None
) -> str:
    """The text of a Python module. A comment gives a setting in its framework's words."""
    # Keys that are arguments of one call have the same code, and share a section.
    sections: dict[str, list[AnyKnob]] = {}
    for knob in used_by(config):
        value = config[knob.key]
        edit = knob.hand_edit_on(value, config, baseline) if baseline else None
        code = edit or knob.hand_code(value, config)
        if code is None:
            code = "\n".join(_comment(knob.hand_edit(value, config).removeprefix("# ")))
        sections.setdefault(textwrap.dedent(code).strip(), []).append(knob)
    imports: set[str] = set()
    # Only the outermost's arguments are in the script: Trainer builds Accelerate's itself.
    blocks, framework = [], next(iter(frameworks), None)
    for code, knobs in sections.items():
        lines = code.splitlines()
        own = {line for line in lines if line.startswith(("import ", "from "))}
        imports |= own
        body = "\n".join(line for line in lines if line not in own).strip()
        body = re.sub(r"\n{4,}", "\n\n\n", body)
        blocks.append("\n".join([*_heading(knobs, config, framework), body]).strip())
    top = "\n\n".join(filter(None, [_HEADER, *_import_groups(imports)]))
    return (
        "\n\n\n".join([top, *(blocks or ["# The config keeps the script's own settings."])]) + "\n"
    )


def _heading(knobs: list[AnyKnob], config: Config, framework: str | None) -> list[str]:
    lines = []
    for knob in knobs:
        value = config[knob.key]
        lines.append(f"# {knob.key}: {json.dumps(value)}")
        if framework and (setting := knob.in_framework(value, config, framework)):
            lines.append(f"#   With {framework}, instead: {' '.join(setting.splitlines())}")
    return lines


def _import_groups(imports: set[str]) -> list[str]:
    ordered = sorted(imports, key=lambda line: (line.startswith("from "), line))
    of_torch = [line for line in ordered if line.split()[1].partition(".")[0] == "torch"]
    return ["\n".join(line for line in ordered if line not in of_torch), "\n".join(of_torch)]


def _comment(text: str) -> list[str]:
    return textwrap.wrap(
        " ".join(text.split()),
        _WIDTH,
        initial_indent="# ",
        subsequent_indent="# ",
        break_long_words=False,
        break_on_hyphens=False,
    )
