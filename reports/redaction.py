"""Keeps secrets out of documents, which people share.

Documents hold real values while they are in memory. Every writer passes them through `redacted`,
so whatever is added to one is covered.
"""

import contextlib
import dataclasses
import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

from msgspec import Struct, structs

from .exposure import Exposure, exposure, is_secret_name, is_shape, looks_random
from .masking import HIDDEN, Masker

Document = TypeVar("Document")

# The config keys whose values the user makes up.
_FREE_KEYS = ("script_args", "env")
_CODE_FIELDS, _ERROR_FIELDS = ("edit", "source", "code"), ("detail", "reason", "output")
_SETTINGS_FIELDS = ("config", "reference", "value")
# Replacing a shorter value would garble any text.
_SHORTEST, _SHORTEST_VARIABLE = 4, 6

_IDENTIFIER = re.compile(r"[a-z_]*")
_URL = re.compile(rf"""\b[A-Za-z][\w+.-]{{0,30}}://(?:{HIDDEN}|[^\s'"`<>])*[^\s'"`<.,:;)\]}}]""")
_ERROR = re.compile(r"Error\b|Exception\b|Traceback|failed:|cannot apply")
_NAMED = re.compile(
    r"""(?<![\w-])(?:(?P<flag>--[\w-]+|Bearer|Basic) +|(?P<name>[\w-]+)['"]?(?: ?= ?|: ?))"""
    r"""(?=(?P<value>'[^'\n]*'|"[^"\n]*"|(?:Bearer |Basic )?[^\s,;&'"`)}\]]+))"""
)
# A sentence that names a line may quote it, between backticks.
_PLACE = re.compile(r"\.py:\d")
# After `train.py:12`, and under a frame of a traceback.
_SOURCE_LINE = re.compile(r"""(\.py:\d+ |File "[^"\n]*", line \d+.*\n(?= {4}))(.*)""")
_LITERAL = re.compile(
    r"""(?:(?P<name>\w+)['"]?\]? ?(?P<link>[=:(]) ?)?(?<!\w)[rbfRBF]{0,2}"""
    r"""(?P<quote>['"])(?P<text>(?:\\.|(?!(?P=quote)).)*)(?:(?P=quote)|$)"""
    r"|(?:^|\s)# ?(?P<comment>.*)",
    re.MULTILINE,
)

# What this process has handed to jobs, by the level that hides it.
_given: dict[Exposure, set[str]] = {Exposure.UNKNOWN: set(), Exposure.SECRET: set()}


def remember(command: Sequence[str], config: Mapping[str, Any]) -> None:
    """A job may quote what it is given, in an error that ends up in any document."""
    for level, values in _given.items():
        masker = Masker(level)
        masker.command(command)
        values |= masker.hidden
    masker = Masker(Exposure.SECRET)
    for key in _FREE_KEYS:
        masker.setting(key, config.get(key))
    _given[Exposure.SECRET] |= masker.hidden


def redacted(document: Document, level: Exposure = Exposure.UNKNOWN) -> Document:
    """A copy to share."""
    # A search, its plan, or what it recommends.
    redactor = _Redactor(level, choices=hasattr(document, "trials") or hasattr(document, "needs"))
    # Values first, since the text may quote any of them.
    with_values = redactor.values(document)
    copy: Document = redactor.texts(with_values)
    return copy


def for_terminal(document: Document) -> Document:
    """Only what looks secret is hidden, so that ordinary commands and edits can be pasted."""
    return redacted(document, Exposure.SECRET)


def redacted_text(document: Document) -> Document:
    """With its settings as they are, for a document that is read back to go on from."""
    copy: Document = _Redactor(Exposure.UNKNOWN).texts(document, kept=_SETTINGS_FIELDS)
    return copy


def shown_command(words: Sequence[str]) -> str:
    """For the terminal."""
    return shlex.join(for_terminal({"command": list(words)})["command"])


def without_secrets(text: str) -> str:
    """For an error message on the terminal."""
    return _Redactor(Exposure.SECRET).text(text, "detail")


def redact_files(paths: Iterable[Path]) -> None:
    """Take the secrets that a job was given out of its output, and leave all else."""
    secrets = _Redactor(Exposure.SECRET).known_secrets()
    if not secrets:
        return
    pattern = re.compile(os.fsencode(_any_of(secrets).pattern))
    for path in paths:
        partial = path.with_name(f".{path.name}.partial")
        with contextlib.suppress(OSError), path.open("rb") as file:
            if any(map(pattern.search, file)):
                file.seek(0)
                with partial.open("wb") as copy:
                    copy.writelines(pattern.sub(HIDDEN.encode(), line) for line in file)
                partial.replace(path)


class _Redactor:
    def __init__(self, level: Exposure, choices: bool = False) -> None:
        """`choices`: the configs come from `--tune`, and a report must tell their values apart."""
        self._masker, self._secrets = Masker(level), Masker(Exposure.SECRET)
        self._configs = self._secrets if choices else self._masker
        self._shared = level is Exposure.UNKNOWN
        self._patterns: list[re.Pattern[str]] = []
        for name, value in os.environ.items():
            if len(value) >= _SHORTEST_VARIABLE and (is_secret_name(name) or "@" in value):
                self._secrets.value(name, value)

    def known_secrets(self) -> set[str]:
        return self._secrets.hidden | _given[Exposure.SECRET]

    def values(self, node: Any, field: str = "") -> Any:
        if field == "findings":
            return node  # Their configs are of our own making, and must apply as they stand.
        if field == "command" and isinstance(node, list):
            self._secrets.command(node)
            return self._masker.command(node)
        if field in _FREE_KEYS or field.startswith("--"):
            self._secrets.setting(field, node)
            return self._configs.setting(field, node)
        if field == "flags" and isinstance(node, dict):
            # Left out, since readers expect whole numbers.
            self._secrets.setting(field, node)
            return {k: v for k, v in node.items() if self._masker.setting(k, v) == v}
        if isinstance(node, Struct) and {"key", "value"} <= set(node.__struct_fields__):
            pair = structs.asdict(node)
            return structs.replace(node, value=self.values(pair["value"], pair["key"]))
        return _mapped(node, field, self.values)

    def texts(self, node: Any, field: str = "", kept: Sequence[str] = ()) -> Any:
        if field in kept:
            return node
        if field == "command" and isinstance(node, list):
            # A secret variable's value may stand where any word would be shown.
            secrets = _any_of(self.known_secrets())
            return [secrets.sub(HIDDEN, word) for word in node]
        if isinstance(node, str):
            return self.text(node, field)
        if isinstance(node, dict):
            node = self._with_keys(node)
        return _mapped(node, field, lambda child, name: self.texts(child, name, kept))

    def text(self, text: str, field: str = "") -> str:
        # One of our own terms, such as a finding's kind, which readers must still recognise.
        if _IDENTIFIER.fullmatch(text):
            return text
        if not self._patterns:
            doubtful = self._masker.hidden | _given[Exposure.UNKNOWN] if self._shared else set()
            # A plain word or number may be one of our own sentence's, unless it is set off.
            plain = {each for each in doubtful if _IDENTIFIER.fullmatch(each) or each.isdigit()}
            quoted = f"(?:(?<=[=\"'])|(?<=: ))(?:{_any_of(plain).pattern})"
            in_prose = re.compile(f"{_any_of(doubtful - plain).pattern}|{quoted}")
            self._patterns = [_any_of(self.known_secrets()), _any_of(doubtful), in_prose]
        secrets, unknown, in_prose = self._patterns
        if field == "tuned_on":
            # `run` compares it with its own hardware, which a script's arguments may name too.
            return secrets.sub(HIDDEN, text)
        text = _URL.sub(lambda url: self._masker.url(url[0]), secrets.sub(HIDDEN, text))
        if field in _CODE_FIELDS:
            return self._code(text, ours=field == "edit")
        if _PLACE.search(text):
            text = re.sub("`(.*?)`", lambda quoted: f"`{self._code(quoted[1])}`", text)
        text = _SOURCE_LINE.sub(lambda line: line[1] + self._code(line[2]), text)
        if field in _ERROR_FIELDS or _ERROR.search(text):
            text = _without_named(text)
            if self._shared:
                text = re.sub(r"[\w+/.~-]{16,}", _unless_random, unknown.sub(HIDDEN, text))
        return in_prose.sub(HIDDEN, text)

    def _with_keys(self, table: dict[Any, Any]) -> dict[Any, Any]:
        """Keys may be source lines, and two must not become one."""
        copy = {}
        for key, value in table.items():
            shown = self.text(key) if isinstance(key, str) else key
            while shown in copy:
                shown += " "
            copy[shown] = value
        return copy

    def _code(self, code: str, ours: bool = False) -> str:
        """`ours`: its comments are not the script's."""

        def literal(match: re.Match[str]) -> str:
            if ours and not match["quote"]:
                return re.sub("`(.*?)`", lambda quoted: f"`{self._code(quoted[1])}`", match[0])
            if is_shape(match["comment"] or ""):
                return match[0]
            part = "text" if match["quote"] else "comment"
            text, start = match[part], match.start()
            is_key = code[:start].endswith("[") or code[match.end() :].startswith(":")
            name = "column" if is_key and not match["name"] else match["name"] or ""
            if match["link"] == "(" and not is_secret_name(name):
                name = ""  # A function's name does not say what its first argument is.
            if is_key and code[match.end() :].startswith(":"):
                keys.append(text)
            elif keys and code[:start].rstrip().endswith(":"):
                name = keys.pop()
            shown = self._masker.value(name, text)
            return code[start : match.start(part)] + shown + code[match.end(part) : match.end()]

        keys: list[str] = []
        numbers = r"\b(\w+)( ?= ?)(\d{4,})\b"
        code = re.sub(numbers, lambda m: m[1] + m[2] + self._secrets.value(m[1], m[3]), code)
        return _LITERAL.sub(literal, code)


def _mapped(node: Any, field: str, change: Any) -> Any:
    """A copy with `change(child, name)` for each child. A list's items go by its own name."""
    if isinstance(node, Struct):
        fields = structs.asdict(node).items()
        return structs.replace(node, **{name: change(child, name) for name, child in fields})
    if dataclasses.is_dataclass(node) and not isinstance(node, type):
        names = (each.name for each in dataclasses.fields(node))
        return dataclasses.replace(node, **{n: change(getattr(node, n), n) for n in names})
    if isinstance(node, dict):
        return {key: change(child, str(key)) for key, child in node.items()}
    if isinstance(node, list | tuple):
        return type(node)(each if type(each) is float else change(each, field) for each in node)
    return node


def _any_of(values: Iterable[str]) -> re.Pattern[str]:
    """A short value counts only as a word of its own."""
    ordered = sorted((each for each in values if len(each) >= _SHORTEST), key=len, reverse=True)
    word = r"(?<![^\W_])(?<!\d\.){}(?![^\W_])"
    choices = (("{}" if len(each) >= 12 else word).format(re.escape(each)) for each in ordered)
    return re.compile("|".join(choices) or "(?!)")


def _without_named(text: str) -> str:
    """Such as `password=...`, `'token': ...` and `Bearer ...`."""
    shown, end = [], 0
    for match in _NAMED.finditer(text):
        name, value = match["flag"] or match["name"], match["value"].strip("'\"")
        # As in "its forward pass: ..." and "unexpected key: ...".
        prose = name in ("pass", "key", "keys") and _IDENTIFIER.fullmatch(match["value"])
        if match.start() >= end and not prose and is_secret_name(name) and exposure(name, value):
            shown += [text[end : match.end()], match["value"].replace(value, HIDDEN)]
            end = match.end("value")
    return "".join([*shown, text[end:]])


def _unless_random(word: re.Match[str]) -> str:
    random = looks_random(word[0], shortest=12) and exposure("", word[0]) is Exposure.SECRET
    return HIDDEN if random else word[0]
