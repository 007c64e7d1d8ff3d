"""Reads and writes the result documents. What is written here has its secrets hidden."""

from pathlib import Path
from typing import TypeVar

import msgspec

from .redaction import redacted

Document = TypeVar("Document")


class _Versioned(msgspec.Struct):
    schema: int


def to_json(document: object) -> str:
    return msgspec.json.format(msgspec.json.encode(redacted(document))).decode()


def write(path: Path, document: object) -> None:
    write_text(path, to_json(document) + "\n")


def write_private(path: Path, document: object) -> None:
    """With its secrets, for this user alone."""
    partial = path.with_name(f".{path.name}.partial")
    partial.touch(mode=0o600)
    partial.chmod(0o600)
    partial.write_bytes(msgspec.json.encode(document))
    partial.replace(path)


def write_text(path: Path, text: str) -> None:
    """A reader in another process never sees half of it."""
    partial = path.with_name(f".{path.name}.partial")
    partial.write_text(text, encoding="utf-8")
    partial.replace(path)


def read(path: Path, kind: type[Document], schema: int) -> Document:
    """Raise ValueError, naming the file, unless it is a `kind` of version `schema`."""
    try:
        content = path.read_bytes()
        found = msgspec.json.decode(content, type=_Versioned).schema
        if found != schema:
            raise ValueError(f"it has schema {found}, and this autotune reads schema {schema}")
        return msgspec.json.decode(content, type=kind)
    except (OSError, ValueError, msgspec.MsgspecError) as error:
        raise ValueError(f"cannot read {path}: {error}") from error
