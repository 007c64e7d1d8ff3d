"""Checkpoints that are written atomically, in the background, or compressed.

    with AsyncSaver() as saver:
        for step in ...:
            saver.save(state, "last.pt")

Stock `torch.load` opens all that these write.
"""

import atexit
import os
import sys
import threading
import time
from collections.abc import Callable
from typing import IO, Self

import torch

from ...probes.runtime.ranks import flush_output
from .. import private
from ..node import POLL_S, WRITER, CheckpointFailed, free_memory_bytes
from .files import CheckpointWriter, Output, Replacement, replacement_for

__all__ = ["AsyncSaver", "CheckpointFailed", "save_compressed"]

Path = str | os.PathLike[str]

# A model, its optimizer and a little else, saved one after the other, do not wait for each other.
_MOST_PENDING = 3


def save_compressed(obj: object, file: Path | IO[bytes]) -> None:
    """`torch.save` with deflated members. Never load the file with `mmap=True`."""
    if not isinstance(file, str | os.PathLike):
        output = Output(file)
    elif replacement := replacement_for(file):
        output = replacement
    else:
        with open(file, "wb") as opened:
            save_compressed(obj, opened)
        return
    writer = CheckpointWriter(output, compress=True)
    fill(writer, lambda: private.serialize(obj, writer))
    writer.finish()


def fill(writer: CheckpointWriter, serialize: Callable[[], object]) -> None:
    try:
        serialize()
    except BaseException:
        writer.discard()
        raise


class _Write:
    def __init__(self, path: str) -> None:
        self.path = path
        self.error: BaseException | None = None
        self.done = False

    def join(self) -> None:
        # No lock, since a signal handler may wait or save while its own thread is waiting.
        while not self.done:
            time.sleep(POLL_S)


class AsyncSaver:
    """Copies a checkpoint, and writes the copy while training goes on. Files appear in order.

    Call `wait` before anybody reads, moves or deletes a checkpoint, an older one too. A write that
    failed raises `CheckpointFailed` from the next `save`, `check` or `wait`, or fails the exit.

    `memory_limit` bounds one copy, in bytes: by default, to half of this rank's share of the free
    memory. A larger checkpoint is written before `save` returns.
    """

    def __init__(self, *, compress: bool = False, memory_limit: int | None = None) -> None:
        self._compress, self._memory_limit = compress, memory_limit
        self._writes: list[_Write] = []
        atexit.register(self._at_exit)
        os.register_at_fork(after_in_child=self._writes.clear)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        self.wait()

    @property
    def busy(self) -> bool:
        return not all(write.done for write in self._writes)

    def save(self, obj: object, path: Path) -> None:
        """Like `torch.save`. The script may change `obj` as soon as this returns."""
        if writer := self.begin(path):
            fill(writer, lambda: private.serialize(obj, writer))
            self.submit(writer)
        else:
            self.join()
            (save_compressed if self._compress else torch.save)(obj, path)
        self.check()

    def failure(self) -> CheckpointFailed | None:
        """What `check` would raise, which stays for later."""
        failed = (CheckpointFailed(each.path, each.error) for each in self._writes if each.error)
        return next(failed, None)

    def check(self) -> None:
        """Raise `CheckpointFailed`, once, if a write has failed so far."""
        if any(write.error for write in self._writes):
            self.wait()

    def wait(self) -> None:
        """Return when all is on the disk, or raise `CheckpointFailed`."""
        failed = [write for write in self.join() if write.error]
        self._writes[:] = [write for write in self._writes if not write.done]
        if failed:
            raise CheckpointFailed(failed[0].path, failed[0].error) from failed[0].error

    def join(self) -> list[_Write]:
        """Wait, but keep any failure for later."""
        writes = list(self._writes)
        for write in writes:
            write.join()
        return writes

    def begin(self, path: Path) -> CheckpointWriter | None:
        """What to serialize into and then `submit`, or None if `path` must be written in place."""
        self._writes[:] = [write for write in self._writes if not write.done or write.error]
        real = os.path.realpath(path)
        for age, write in enumerate(reversed(list(self._writes)), 1):
            if write.path == real or age >= _MOST_PENDING:
                write.join()
        if private.skips_data() or not (output := replacement_for(path)):
            return None
        room = self._memory_limit
        if room is None:
            room = free_memory_bytes() // 2 // int(os.environ.get("LOCAL_WORLD_SIZE") or 1)
        return CheckpointWriter(output, self._compress, room)

    def submit(
        self,
        writer: CheckpointWriter,
        ended: Callable[[BaseException | None], object] = lambda error: None,
    ) -> None:
        assert isinstance(writer.output, Replacement)
        earlier, write = list(self._writes), _Write(writer.output.path)

        def run() -> None:
            try:
                for each in earlier:
                    each.join()
                writer.finish()
            except BaseException as error:
                write.error = error
                print(f"autotune: {CheckpointFailed(write.path, error)}", file=sys.stderr)
            finally:
                try:
                    ended(write.error)
                finally:
                    write.done = True

        try:
            threading.Thread(target=run, name=WRITER, daemon=False).start()
        except RuntimeError:  # Python is shutting down.
            run()
        self._writes.append(write)
        if writer.overflowed or not threading.main_thread().is_alive():
            write.join()

    def succeeded(self) -> bool:
        """Wait, and say whether all was written. For the way out, where nothing can be raised."""
        return not any(write.error for write in self.join())

    def _at_exit(self) -> None:
        if not self.succeeded():
            flush_output()
            os._exit(1)  # An exit handler has no other way to set the status.
