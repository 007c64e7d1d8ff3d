"""A thread that looks at another thread's stack, a few hundred times a second."""

import sys
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Hashable
from types import FrameType
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

_INTERVAL_S = 0.002
# With Python's own 5 ms, a sample would wait for the next operator, and be charged to that.
_SWITCH_INTERVAL_S = 1e-4


class LineSampler(threading.Thread, Generic[Key]):
    """Samples the thread that builds it. `classify` names a stack, or gives None to skip it."""

    def __init__(self, classify: Callable[[FrameType], Key | None]) -> None:
        super().__init__(name="autotune-lines", daemon=True)
        # What this thread has used, which a watchdog must not take for the script's work.
        self.cpu_s = 0.0
        self.seconds: defaultdict[Key, float] = defaultdict(float)
        # The part of each for which the sampled thread had a core.
        self.busy_seconds: defaultdict[Key, float] = defaultdict(float)
        # Time since the last sample that belongs to no stack.
        self.excluded_s = 0.0
        self._classify, self._target_id = classify, threading.get_ident()
        self._stopped = threading.Event()

    def stop(self) -> None:
        self._stopped.set()
        self.join()

    def take(self) -> tuple[dict[Key, float], dict[Key, float]]:
        """`seconds` and `busy_seconds`, which start again. Read them once it has stopped."""
        taken = self.seconds, self.busy_seconds
        self.seconds, self.busy_seconds = defaultdict(float), defaultdict(float)
        return taken

    def run(self) -> None:
        interval = sys.getswitchinterval()
        sys.setswitchinterval(min(interval, _SWITCH_INTERVAL_S))
        try:
            last, last_busy = time.perf_counter(), self._busy_s()
            while not self._stopped.wait(_INTERVAL_S):
                key = self._key()
                now, busy = time.perf_counter(), self._busy_s()
                seconds, self.excluded_s = max(now - last - self.excluded_s, 0.0), 0.0
                if key is not None:
                    self.seconds[key] += seconds
                    self.busy_seconds[key] += min(busy - last_busy, seconds)
                last, last_busy, self.cpu_s = now, busy, time.thread_time()
        finally:
            sys.setswitchinterval(interval)

    def _key(self) -> Key | None:
        # A frame that is kept would free its tensors on this thread.
        frame = sys._current_frames().get(self._target_id)
        return frame and self._classify(frame)

    def _busy_s(self) -> float:
        if sys.platform == "darwin":
            return time.process_time()
        return time.clock_gettime(time.pthread_getcpuclockid(self._target_id))
