"""Keeps tokens and passwords out of reports, which people share."""

import os
import re
from collections.abc import Sequence

HIDDEN = "<hidden>"
_SECRET_NAME = re.compile(
    r"(^|[-_.+])(token|secret|password|passwd|credentials?|(api|access|private|secret)[-_]?key)$",
    re.I,
)
# Variables are matched more widely than flags: SECRET_KEY, PGPASSWORD, GITHUB_TOKEN_2.
_SECRET_VARIABLE = re.compile(r"TOKEN(?![A-Z])|SECRET|PASSW(OR)?D|CREDENTIALS?$|(API|_)KEY$", re.I)
_URL_PASSWORD = re.compile(r"(://[^/:@\s]*:)[^/@\s]+(?=@)")
_SHORTEST_SECRET = 8


def without_secrets(text: str) -> str:
    """Hide passwords in URLs, and the values of this environment's secret variables."""
    for name, value in os.environ.items():
        if len(value) >= _SHORTEST_SECRET and _SECRET_VARIABLE.search(name):
            text = text.replace(value, HIDDEN)
    return _URL_PASSWORD.sub(rf"\1{HIDDEN}", text)


def redacted(words: Sequence[str]) -> list[str]:
    """A command line with those hidden, and the values of flags such as `--hub-token`."""
    shown = []
    for previous, word in zip(["", *words], words, strict=False):
        name, equals, _ = word.partition("=")
        follows_flag = previous.startswith("-") and not word.startswith("-")
        if follows_flag and _SECRET_NAME.search(previous):
            shown.append(HIDDEN)
        elif equals and _SECRET_NAME.search(name):
            shown.append(f"{name}={HIDDEN}")
        else:
            shown.append(without_secrets(word))
    return shown
