"""Finds the script's lines on which the training thread spends the time between phases."""

import sys
import threading
from collections import Counter
from time import perf_counter, thread_time
from types import FrameType

from .frameworks import framework_of
from .runtime.events import Call, Runtime
from .runtime.frames import is_installed, line_of, place_and_code

_INTERVAL_S = 0.002
_LINES_KEPT = 5


class LineSampler(threading.Thread):
    def __init__(self, runtime: Runtime) -> None:
        super().__init__(name="autotune-lines", daemon=True)
        # What this thread has used, which a watchdog must not take for the script's work.
        self.cpu_s = 0.0
        self._runtime = runtime
        self._seconds: Counter[tuple[str, int]] = Counter()
        self._stopped = threading.Event()
        self._computing_loss = False

    def start(self) -> None:
        self._runtime.subscribe(["data", "forward", "backward", "optimizer"], ended=self._ended)
        super().start()

    def stop(self) -> None:
        self._stopped.set()

    def shares(self) -> dict[str, float]:
        if self.is_alive():
            self.join()
        total = self._seconds.total()
        return {
            place_and_code(file, line): spent / total
            for (file, line), spent in self._seconds.most_common(_LINES_KEPT)
        }

    def _ended(self, call: Call) -> None:
        self._computing_loss = call.phase == "forward"

    def run(self) -> None:
        last = perf_counter()
        while not self._stopped.wait(_INTERVAL_S):
            now = perf_counter()
            between_phases = not self._runtime.stack and not self._computing_loss
            # A frame that is kept would free its tensors on this thread, unseen by the profiler.
            if between_phases and (line := _line(sys._current_frames().get(self._runtime.thread))):
                self._seconds[line] += now - last  # type: ignore[assignment]
            last, self.cpu_s = now, thread_time()


def _line(frame: FrameType | None) -> tuple[str, int] | None:
    """The innermost line of the script or its framework, or none while the probes are at work."""
    innermost = None
    while frame is not None:
        file, module = frame.f_code.co_filename, frame.f_globals.get("__name__", "")
        if module.startswith(f"{__package__}."):
            return None
        own = not is_installed(file) and not module.startswith("autotune.")
        if own or framework_of(module):
            return file, line_of(frame)
        innermost = innermost or (file, line_of(frame))
        frame = frame.f_back
    return innermost
