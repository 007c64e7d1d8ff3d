"""Hides values inside a command line, a shell string, a URL or a nested setting."""

import contextlib
import json
import re
from collections.abc import Sequence
from typing import Any
from urllib.parse import unquote

from .exposure import (
    Exposure,
    exposure,
    is_ordinary,
    is_secret_name,
    looks_random,
    speaks_of_secret,
)

HIDDEN = "<hidden>"

_FLAG = re.compile(r"--([A-Za-z][\w.-]*)?|-[A-Za-z]|-[a-z_-]+")
_ASSIGNMENT = re.compile(r"([-+~]*[A-Za-z_][\w./@-]*)=(?!=*$)(.*)", re.DOTALL)
_URL = re.compile(
    r"(?P<scheme>[A-Za-z][\w+.:-]*://)(?:(?P<user>[^/]*|[^/]*:(?!\d+/).*)@)?"
    r"(?P<host>[^/?#]*)(?P<path>[^?#]*)(?P<query>.*)"
)
_QUOTED = r"""'[^']*'|"(?:\\.|[^"\\])*\""""
_PART = re.compile(rf"""{HIDDEN}|{_QUOTED}|\$\{{\w+\}}|(?:{HIDDEN}|[^\s'"{{}}\[\](),;&|<>])+""")
_COMPOUND = re.compile(r"""[\s'"{}\[\](),;&|]""")
# What tells a command or a table from a phrase, whose short words must not show either.
_STRUCTURE = re.compile(r"""\s--?[A-Za-z]|\w=|\.(py|sh)\b|^[{\[(]|://""")


class Masker:
    """Hides what is at least as exposed as `level`, and notes what it has hidden."""

    def __init__(self, level: Exposure) -> None:
        self.level = level
        self.hidden: set[str] = set()

    def command(self, words: Sequence[str]) -> list[str]:
        shown, name, first = [], "", False
        for position, word in enumerate(words):
            if _is_flag(word):
                # After `--` comes a program.
                name, first = word if word != "--" else "module", True
                shown.append(word)
                continue
            own_name = word.startswith("-") and _ASSIGNMENT.fullmatch(word)
            if own_name or (not first and (is_ordinary(word) or _ASSIGNMENT.fullmatch(word))):
                name = ""
            shown.append(self.value(name if position else "module", word))
            first = False
        return shown

    def setting(self, name: str, value: Any) -> Any:
        """A value from a config or from JSON. All that is under a secret name is secret."""
        if isinstance(value, dict):
            secret = is_secret_name(name)
            return {key: self.setting(name if secret else str(key), v) for key, v in value.items()}
        if isinstance(value, list):
            return [self.setting(name, item) for item in value]
        shown = self.value(name, str(value))
        return value if shown == str(value) else shown

    def value(self, name: str, value: str) -> str:
        if value == HIDDEN:
            return value
        exposed = exposure(name, value)
        # Any part of a webhook's address may be what lets its caller in.
        if is_secret_name(name) or (speaks_of_secret(name) and _URL.fullmatch(value)):
            if exposed:
                exposed = Exposure.SECRET
                # An error may quote only the password out of it.
                self._inside("", value)
            return self._judged(value, exposed)
        return self._inside(name, value) or self._judged(value, exposed)

    def url(self, url: str) -> str:
        parts = _URL.fullmatch(url)
        if parts is None:
            return self._judged(url, Exposure.SECRET)
        user = parts["user"]
        if user and user != "git":
            self.hidden.add(user.partition(":")[2])
            user = self._judged(user, Exposure.SECRET)
        path = re.sub(r"[^/]+", lambda part: self._segment(part[0]), parts["path"])
        query = re.sub(
            r"(?:([\w.-]+)=)?([^?#&;]+)",
            lambda pair: pair[0].removesuffix(pair[2]) + self.value(pair[1] or "", pair[2]),
            parts["query"],
        )
        return f"{parts['scheme']}{user + '@' if user else ''}{parts['host']}{path}{query}"

    def _inside(self, name: str, value: str) -> str | None:
        """None unless the value has parts, which are judged one by one."""
        pair = _ASSIGNMENT.fullmatch(value)
        if pair and not looks_random(pair[1]):
            starts_command = re.search(r"\s", pair[2]) and _STRUCTURE.search(pair[2])
            if not starts_command:
                return f"{pair[1]}={self.value(pair[1], pair[2])}"
        if _URL.fullmatch(value) and not re.search(r"\s|,\w+://", value):
            return self.url(value)
        login = re.fullmatch(rf"([^\s:/]+:\S+|{HIDDEN})@([\w.-]+\S*)", value)
        if login and "://" not in value:
            return self.url(f"any://{login[0]}").removeprefix("any://")
        if value.startswith(("{", "[")):
            with contextlib.suppress(ValueError, RecursionError):
                parsed = json.loads(value)
                shown = self.setting(name, parsed)
                return value if shown == parsed else json.dumps(shown)
        if not _COMPOUND.search(value) or exposure("", value) is Exposure.HARMLESS:
            return None
        if re.search(r"\s", value) and not _STRUCTURE.search(value):
            # Its parts are judged in any case, since an error may quote one alone.
            parts = Masker(Exposure.SECRET)
            shown = parts._compound("", value)
            self.hidden |= parts.hidden
            return shown if self.level is Exposure.SECRET else None
        return self._compound(name, value)

    def _compound(self, outer: str, text: str) -> str:
        """A shell string, a list, or a table in any syntax. A name holds until the next one."""
        shown, end, name, first = [], 0, outer, False
        for match in _PART.finditer(text):
            gap, part, end = text[end : match.start()], match[0], match.end()
            if re.search(r"[;|\n]|&&", gap) or (not first and gap.isspace() and is_ordinary(part)):
                name = ""
            quote = part[0] if part[0] in "'\"" else ""
            word = part[1:-1] if quote else part
            keyed = quote and text[end:].lstrip().startswith(":")
            labelled = re.fullmatch(r"[-+]*[\w.-]+[:=]", part)
            if _is_flag(part) or ((keyed or labelled) and not looks_random(word)):
                name, first = word, True
            elif part != ":":
                if key := re.fullmatch(r"(:?)(?:([A-Za-z_][\w-]*):(?!//))?(.+)", word, re.DOTALL):
                    named = key[2] and is_secret_name(key[2]) and not quote
                    start = key.start(3) if named else key.end(1)
                    name = key[2] if named else name
                    if (not first and _ASSIGNMENT.fullmatch(word)) or word.startswith("--"):
                        name = ""
                    part = f"{quote}{word[:start]}{self.value(name, word[start:])}{quote}"
                first = False
            shown += [gap, part]
        return "".join([*shown, text[end:]])

    def _segment(self, segment: str) -> str:
        if looks_random(segment):
            return self._judged(segment, Exposure.SECRET)
        plain = segment.islower() or "." in segment
        return self._judged(segment, exposure("path" if plain else "", segment))

    def _judged(self, value: str, exposed: Exposure) -> str:
        if exposed < self.level or value == HIDDEN:
            return value
        # As each may be quoted.
        self.hidden |= {value, unquote(value), repr(value)[1:-1], json.dumps(value)[1:-1]}
        return HIDDEN


def _is_flag(word: str) -> bool:
    return bool(_FLAG.fullmatch(word)) and not looks_random(word)
