"""Sends `torch.save` through the checkpoint remedies, and sees their writes through to the end."""

import atexit
import contextlib
import io
import os
import signal
import sys
import threading
from types import FrameType
from typing import Any

import torch
import torch.distributed as dist
from torch.utils.serialization import config as serialization_config

from ...probes.runtime.events import Call, Runtime
from ...probes.runtime.patching import Function
from ...probes.runtime.ranks import distributed
from ...remedies import private
from ...remedies.checkpoints.files import CheckpointWriter, Output, Replacement, replacement_for
from ...remedies.checkpoints.savers import AsyncSaver, CheckpointFailed, fill
from ...remedies.deflated_archive import is_deflated
from ..common.fallback import fall_back
from . import file_guard, pending_saves

ASYNC, COMPRESS = "async_checkpoint", "compress_checkpoint"
_IN_PLACE = (
    "cannot be replaced by a rename (it is a pipe, has hard links, is open or is somebody else's)"
)
_FATAL = (signal.SIGTERM, signal.SIGHUP, signal.SIGUSR1, signal.SIGUSR2)


class Saving:
    def __init__(self, runtime: Runtime, background: bool, compress: bool) -> None:
        self._keys = [ASYNC] * background + [COMPRESS] * compress
        self._compress = compress
        self._background = _Background(runtime, compress) if background else None
        self._told: set[tuple[str, str]] = set()
        self._used = False
        self._leader: int | None = None
        patcher = runtime.patcher
        patcher.wrap(torch.serialization, "save", self._saving, also=[torch])
        patcher.wrap(torch.serialization, private.OPEN_ARCHIVE, _opening_archive)
        if compress:
            patcher.wrap(torch.serialization, "load", _loading, also=[torch])
        runtime.subscribe(["checkpoint"], self._checkpoint)
        runtime.on_update(self._updated)
        atexit.register(self._at_exit)

    def _saving(self, original: Function, /, obj: object, f: Any, *args: Any, **kw: Any) -> None:
        self._save(original, obj, f, *args, **kw)
        if self._background and (isinstance(f, str | os.PathLike) or _is_real_file(f)):
            self._background.saved()

    def _save(self, original: Function, /, obj: object, f: Any, *args: Any, **kw: Any) -> None:
        if isinstance(f, str | os.PathLike):
            writer = self._draft_for(f)
        elif _is_real_file(f):
            self._tell([ASYNC], "a save to a file that the script has opened itself has to wait")
            writer = (
                CheckpointWriter(Output(f), True)
                if self._compress and not private.skips_data()
                else None
            )
        else:
            original(obj, f, *args, **kw)  # Pickling a tensor comes here too.
            return
        self._used = True
        if writer is None:
            if self._background:
                self._background.saver.join()
            original(obj, f, *args, **kw)
            if isinstance(f, str | os.PathLike) and not self._fallen_back:
                self._tell(self._keys, f"{f} is saved as usual, since it {_IN_PLACE}")
        else:
            fill(writer, lambda: original(obj, writer, *args, **kw))
            if not writer.is_archive:
                self._tell([COMPRESS], "the script asks for the old format, which has no such form")
            self._finish(writer)

    @property
    def _fallen_back(self) -> bool:
        return self._background is not None and self._background.fallen_back

    def _draft_for(self, path: str | os.PathLike[str]) -> CheckpointWriter | None:
        if self._background and not self._fallen_back:
            return self._background.begin(path)
        output = replacement_for(path) if self._compress and not private.skips_data() else None
        return CheckpointWriter(output, compress=True) if output else None

    def _finish(self, writer: CheckpointWriter) -> None:
        if self._background and not self._fallen_back and isinstance(writer.output, Replacement):
            if writer.overflowed:
                self._tell([ASYNC], "there is too little free memory for a copy, so the save waits")
            self._background.submit(writer)
        else:
            writer.finish()

    def _checkpoint(self, call: Call) -> None:
        if call.label != "torch.save":
            self._tell(self._keys, f"only torch.save is changed, and not {call.label}")

    def _updated(self, optimizer: object) -> None:
        if not (distributed() and dist.get_rank()):
            self._leader = os.getpid()

    def _at_exit(self) -> None:
        if self._leader == os.getpid() and not self._used:
            self._tell(self._keys, "no effect on rank 0, which never gave torch.save a file")

    def _tell(self, keys: list[str], text: str) -> None:
        for key in keys:
            if key in self._keys and (key, text[-40:]) not in self._told:
                self._told.add((key, text[-40:]))
                print(f"autotune: `{key}`: {text}.", file=sys.stderr)


class _Background:
    """Waits for the writes wherever `FileGuard` cannot: for other nodes, and on the way out."""

    def __init__(self, runtime: Runtime, compress: bool) -> None:
        self.saver = AsyncSaver(compress=compress)
        # After a failed write, saves wait and raise as the script expects.
        self.fallen_back = False
        self._just_saved = False
        self._handler = self._signalled
        runtime.on_update(self._updated)
        runtime.subscribe(["comm"], self._communicating)
        runtime.subscribe(["forward"], self._forward)
        runtime.patcher.wrap(os, "_exit", self._exiting)
        for owner, name in ((os, "kill"), (os, "killpg"), (os, "abort"), (signal, "raise_signal")):
            runtime.patcher.wrap(owner, name, self._killing)
        os.register_at_fork(after_in_child=self._release_signals)

    def begin(self, path: str | os.PathLike[str]) -> CheckpointWriter | None:
        with file_guard.unguarded():
            file_guard.wait_for_others(path)
            return self.saver.begin(path)

    def submit(self, writer: CheckpointWriter) -> None:
        assert isinstance(writer.output, Replacement)
        self._catch_signals()
        self._just_saved = True
        try:
            notice = pending_saves.Notice(writer.output.path, writer.output.partial)
        except OSError:  # Nobody would know to wait for it.
            self.saver.submit(writer)
            self.saver.join()
            return
        with file_guard.unguarded():
            self.saver.submit(writer, notice.ended)
        # A signal handler has interrupted a guarded call, so what it does next is not guarded.
        if file_guard.is_unguarded():
            self.saver.join()

    def saved(self) -> None:
        if self.fallen_back:
            # There is a newer checkpoint now, so nothing relies on the lost one.
            with contextlib.suppress(CheckpointFailed):
                self.saver.wait()
            pending_saves.forget_failures()

    def _updated(self, optimizer: object) -> None:
        if not self.fallen_back and (failure := self.saver.failure()):
            self.saver.join()
            fall_back(ASYNC, str(failure))
            self.fallen_back = True
        if not self.saver.busy:
            self._release_signals()

    def _forward(self, call: Call) -> None:
        self._just_saved = False

    def _communicating(self, call: Call) -> None:
        meets = self._just_saved or "barrier" in call.label or "object" in call.label
        if meets and call.label != "ddp_buffers" and not _on_one_node():
            self.saver.join()
            if not self.fallen_back:
                self.saver.check()  # The other nodes cannot see that the file is missing.

    def _exiting(self, original: Function, /, status: int) -> None:
        succeeded = self.saver.succeeded()
        pending_saves.forget_failures()
        original(status or int(not succeeded))

    def _killing(self, original: Function, /, *args: Any) -> None:
        if args[1:] != (0,):
            self.saver.join()
        original(*args)

    def _catch_signals(self) -> None:
        if threading.current_thread() is threading.main_thread():
            for number in _FATAL:
                if signal.getsignal(number) is signal.SIG_DFL:
                    signal.signal(number, self._handler)

    def _release_signals(self) -> None:
        """Python runs no handler while it is stuck in a collective, so ours must not stay."""
        for number in _FATAL:
            if signal.getsignal(number) is self._handler:
                with contextlib.suppress(ValueError):
                    signal.signal(number, signal.SIG_DFL)

    def _signalled(self, number: int, frame: FrameType | None) -> None:
        # The script's own handler may call the one that it has replaced.
        if signal.getsignal(number) is self._handler:
            self.saver.join()
            signal.signal(number, signal.SIG_DFL)
            signal.raise_signal(number)


def _on_one_node() -> bool:
    return not distributed() or os.environ.get("LOCAL_WORLD_SIZE") == str(dist.get_world_size())


def _is_real_file(file: Any) -> bool:
    file = getattr(file, "file", file)  # That of `NamedTemporaryFile`.
    return isinstance(getattr(file, "raw", file), io.FileIO)


def _opening_archive(original: Function, file: Any) -> Any:
    return contextlib.nullcontext(file) if isinstance(file, CheckpointWriter) else original(file)


def _loading(original: Function, /, f: Any, *args: Any, **kwargs: Any) -> Any:
    mapped = serialization_config.load.mmap if kwargs.get("mmap") is None else kwargs["mmap"]
    if mapped and isinstance(f, str | os.PathLike) and is_deflated(f):
        kwargs["mmap"] = False
    return original(f, *args, **kwargs)
