"""Sizes as people type them."""

import re

_SIZE = re.compile(r"(\d+(?:\.\d*)?)\s*(?:([kmgt])(i?)b?|b)?", re.IGNORECASE)
# A number with no unit that is smaller than this was meant to have one.
_SMALLEST_BARE_BYTES = 1 << 16


def bytes_in(text: str) -> int | None:
    """`70GiB` and `70G` count in powers of 1024, and `70GB` in powers of 1000."""
    if not (match := _SIZE.fullmatch(text.strip())):
        return None
    number, prefix, binary = match.groups()
    base = 1000 if not binary and text.strip().lower().endswith("b") else 1024
    size = int(float(number) * base ** (" kmgt".index(prefix.lower()) if prefix else 0))
    return size if size >= (1 if prefix else _SMALLEST_BARE_BYTES) else None
