"""Spreads work over forked processes, at a fraction of what starting a process pool costs."""

import os
import pickle
import signal
from collections.abc import Callable
from contextlib import ExitStack
from typing import BinaryIO, TypeVar

T = TypeVar("T")


def in_processes(work: Callable[[int], T], count: int) -> list[T]:
    """`work(0)` here and the others each in a fork. Raises OSError if a fork gives no result."""
    with ExitStack() as stack:
        pipes = [_fork(work, index, stack) for index in range(1, count)]
        results = [work(0)]
        try:
            return results + [pickle.load(pipe) for pipe in pipes]
        except (EOFError, pickle.UnpicklingError):
            raise ChildProcessError("a forked process gave no result") from None


def _fork(work: Callable[[int], object], index: int, stack: ExitStack) -> BinaryIO:
    reading, writing = os.pipe()
    results = stack.enter_context(os.fdopen(reading, "rb"))
    with os.fdopen(writing, "wb") as pipe:
        if (pid := os.fork()) == 0:
            try:
                # With no reader left here, writing fails once the parent is gone.
                results.close()
                pickle.dump(work(index), pipe, pickle.HIGHEST_PROTOCOL)
                pipe.flush()
            finally:
                os._exit(0)
    stack.callback(_end, pid)
    return results


def _end(pid: int) -> None:
    os.kill(pid, signal.SIGKILL)
    os.waitpid(pid, 0)
