"""Where the work of loading a batch goes, in the rank or in its workers."""

import json
import linecache
import multiprocessing
import os
import re
import shutil
import socket
from itertools import takewhile
from pathlib import Path
from types import FrameType
from typing import Any

from torch import nn
from torch.utils.data import Dataset, get_worker_info

from ..records import LineRecord
from ..runtime import private, seams
from ..runtime.frames import line_of
from ..runtime.patching import Function, Patcher
from .places import Line, charged_frame, module_of, nearest_to_script, origin_of, place_of
from .sampler import LineSampler

# A line, unless only torch's code is running, and the stage of loading.
Key = tuple[Line | None, str | None]

# By the module that runs, or by the script's line where that calls straight into C.
_DECODERS = re.compile(
    r"PIL\.(ImageFile|\w+ImagePlugin)|torchvision\.io|torchcodec|soundfile|imageio|json\.decoder"
)
_READERS = re.compile(
    r"h5py|zarr|fsspec|tarfile|zipfile|gzip|pathlib|numpy\.lib\._?(npyio|format)|pandas\.io"
    r"|torch\.serialization|datasets\.(table|formatting)"
)
_DECODES, _READS = re.compile(r"\bim(read|decode)\("), re.compile(r"\b(open|read\w*|load)\(")


def loading_key(frame: FrameType) -> Key | None:
    """None unless this stack is inside a DataLoader's fetch."""
    frames: list[FrameType] = []
    fetch: FrameType | None = frame
    while fetch is not None and module_of(fetch) != private.FETCH_MODULE:
        frames.append(fetch)
        fetch = fetch.f_back
    if fetch is None:
        return None
    charged = charged_frame(frame, fetch)
    line = charged and (charged.f_code.co_filename, line_of(charged))
    if "collate_fn" in linecache.getline(fetch.f_code.co_filename, line_of(fetch)):
        return line, "collating"
    own = charged and origin_of(charged) == "script"
    inner = list(takewhile(lambda each: each is not charged, frames)) if own else []
    return line, _stage(frames, inner, linecache.getline(*line) if line else "")


def _stage(frames: list[FrameType], inner: list[FrameType], code: str) -> str | None:
    """`frames` begin with the innermost, and `inner` are those that the line has called."""
    modules = list(map(module_of, frames))
    if any(map(_DECODERS.match, modules)) or _DECODES.search(code):
        return "decoding"
    if any(map(_READERS.match, modules)):
        return "reading"
    for frame in reversed(frames):
        if frame.f_code.co_name in ("__call__", "forward"):
            owner = frame.f_locals.get("self")
            composes = isinstance(owner, nn.Sequential | Dataset) or hasattr(owner, "transforms")
            if owner is not None and not composes:
                return type(owner).__name__
    if _READS.search(code):
        return "reading"
    called = [each for each in inner if origin_of(each) == "library"]
    return called[-1].f_code.co_qualname if called else None


class WorkerSamples:
    """A loader's workers sample themselves for as long as their rank keeps a folder for that.

    A file works for workers that were forked long before, and for spawned ones.
    """

    def __init__(self, folder: Path, patcher: Patcher) -> None:
        self._root = folder
        self._sampler: LineSampler[Key] | None = None
        seams.MAP_FETCH.wrap(patcher, self._fetch)
        seams.STREAM_FETCH.wrap(patcher, self._fetch)

    def start(self) -> None:
        self._folder(os.getpid()).mkdir(parents=True, exist_ok=True)

    def collect(self, loop: Line | None, left_out: set[int]) -> list[LineRecord]:
        """The totals of the other workers. `loop` is the line that takes their batches."""
        folder, totals = self._folder(os.getpid()), dict[Key, float]()
        for path in folder.glob("*.json"):
            if int(path.stem) in left_out:
                continue
            for (line, stage), seconds in json.loads(path.read_text()):
                key = nearest_to_script(line and tuple(line), loop), stage
                totals[key] = totals.get(key, 0.0) + seconds
        # In one stroke, since a worker may be about to write there.
        gone = folder.rename(folder.with_suffix(".read"))
        shutil.rmtree(gone, ignore_errors=True)
        return [
            LineRecord(place_of(line), "data", seconds * 1e3, stage)
            for (line, stage), seconds in totals.items()
            if line
        ]

    def _folder(self, rank_pid: int | None) -> Path:
        return self._root / f"samples-{socket.gethostname().replace('.', '-')}-{rank_pid}"

    def _fetch(self, original: Function, fetcher: object, indices: object) -> Any:
        parent = multiprocessing.parent_process()
        if get_worker_info() is None or parent is None:
            return original(fetcher, indices)
        folder = self._folder(parent.pid)
        if not os.path.isdir(folder):
            if self._sampler:
                self._sampler.stop()
                self._sampler = None
            return original(fetcher, indices)
        if self._sampler is None:
            self._sampler = LineSampler(loading_key)
            self._sampler.start()
        batch = original(fetcher, indices)
        path = folder / f"{os.getpid()}.json"
        try:
            path.with_suffix(".part").write_text(
                json.dumps([*self._sampler.seconds.copy().items()])
            )
            path.with_suffix(".part").replace(path)
        except OSError:
            pass  # The rank has read the samples, or the disk is full: the batch matters more.
        return batch
