"""The archive that `torch.save` writes, but with deflated members.

`torch.load(mmap=True)` takes a member's bytes for numbers, deflated or not. So storages are
deflated only together with one that is written last and shrinks by more than all that follows it:
mapped, that one runs off the end of the file, and torch raises.
"""

import ctypes
import os
import pickletools
import struct
import zipfile
import zlib
from collections.abc import Iterator
from typing import Any

import torch

Data = str | bytes | torch.UntypedStorage

_CHUNK_BYTES = 1 << 20
_MOST_WAITING_BYTES = 64 << 20
_ALIGNMENT = 64
_LOCAL_HEADER_BYTES, _ZIP64_BYTES = 30, 20
# The most that a member takes in the zip's directory, and the number that are not storages.
_ENTRY_BYTES, _OTHER_ENTRIES = 100, 6


class DeflatedArchive:
    def __init__(self, output: Any) -> None:
        self._output = output
        self._zip = zipfile.ZipFile(output, "w")
        self._directory_bytes = _ENTRY_BYTES * _OTHER_ENTRIES
        self._last: tuple[str, Data] | None = None
        # Storages that came before the last was found.
        self._waiting: list[tuple[str, Data]] = []
        self._waiting_bytes = 0
        self._add("version", "3\n")

    def write_record(self, name: str, data: Data, size: int) -> None:
        if name == ".format_version":
            return  # It promises that members lie at offsets which can be worked out.
        if name == "data.pkl":
            assert isinstance(data, bytes)
            storages = sum(step[0].name.endswith("PERSID") for step in pickletools.genops(data))
            self._directory_bytes += _ENTRY_BYTES * storages
        if self._last or not name.startswith("data/"):
            self._add(name, data)
        elif _shrinks_by(data, size, self._directory_bytes):
            self._last = name, data
        elif self._waiting_bytes + size <= _MOST_WAITING_BYTES:
            self._waiting.append((name, data))
            self._waiting_bytes += size
        else:
            self._add(name, data)

    def write_end_of_file(self) -> None:
        for record in filter(None, (*self._waiting, self._last)):
            self._add(*record)
        self._zip.close()

    def _add(self, name: str, data: Data) -> None:
        entry, is_storage = zipfile.ZipInfo(f"archive/{name}"), name.startswith("data/")
        large = len(bytes_of(data)) >= 1 << 30
        if self._last or not is_storage:
            entry.compress_type = zipfile.ZIP_DEFLATED
        else:
            header = _LOCAL_HEADER_BYTES + len(entry.filename) + 4 + _ZIP64_BYTES * large
            padding = -(self._output.tell() + header) % _ALIGNMENT
            entry.extra = b"FB" + struct.pack("<H", padding) + b"Z" * padding
        with self._zip.open(entry, "w", force_zip64=large) as member:
            if is_storage and self._last:
                vars(member)["_compressor"] = _compressor()
            for chunk in _chunks(data):
                member.write(chunk)
        entry.extra = b""  # The directory needs no padding.


def _compressor() -> Any:
    # Floats hold no repeats to search for: without that they get as small, and much sooner.
    return zlib.compressobj(1, zlib.DEFLATED, -zlib.MAX_WBITS, 9, zlib.Z_RLE)


def _shrinks_by(data: Data, size: int, wanted: int) -> bool:
    saved = -size // 1000  # What cannot be compressed grows a little.
    for chunk in _chunks(data) if size > wanted else ():
        compressor = _compressor()
        saved += len(chunk) - len(compressor.compress(chunk) + compressor.flush())
        if saved > 1.25 * wanted:
            return True
    return False


def _chunks(data: Data) -> Iterator[memoryview]:
    view = bytes_of(data)
    return (view[start : start + _CHUNK_BYTES] for start in range(0, len(view), _CHUNK_BYTES))


def bytes_of(data: Data) -> memoryview:
    """No copy, so `data` must outlive it. NumPy's view would forbid resizing the storage."""
    if isinstance(data, str | bytes):
        return memoryview(data.encode() if isinstance(data, str) else data)
    if not data.nbytes():
        return memoryview(b"")
    return memoryview((ctypes.c_ubyte * data.nbytes()).from_address(data.data_ptr())).cast("B")


def is_deflated(path: str | os.PathLike[str]) -> bool:
    try:
        with zipfile.ZipFile(path) as archive:
            members = [each for each in archive.infolist() if "/data/" in each.filename]
    except (OSError, zipfile.BadZipFile):
        return False
    return any(each.compress_type != zipfile.ZIP_STORED for each in members)
