"""The clocks that time a step. On CUDA the host runs ahead, so the device's clock rules."""

from time import perf_counter
from typing import Any, Protocol

import torch

# The host's time in seconds. On a device, with an event there.
Mark = float | tuple[float, Any]


def seconds_of(mark: Mark) -> float:
    return mark[0] if isinstance(mark, tuple) else mark


class Clock(Protocol):
    def mark(self) -> Mark: ...

    def device_ms(self, start: Mark, end: Mark) -> float | None:
        """May wait for the device, so it is called only after the timed steps."""


class HostClock:
    mark = staticmethod(perf_counter)

    def device_ms(self, start: Mark, end: Mark) -> float | None:
        return None


class CudaClock:
    """Events on the compute stream. The gap between two includes the time that the stream idles."""

    def __init__(self, device: torch.device) -> None:
        self._stream = torch.cuda.current_stream(device)

    def mark(self) -> Mark:
        if torch.cuda.is_current_stream_capturing():
            return perf_counter()
        event = torch.cuda.Event(enable_timing=True)
        event.record(self._stream)
        return perf_counter(), event

    def device_ms(self, start: Mark, end: Mark) -> float | None:
        if not (isinstance(start, tuple) and isinstance(end, tuple)):
            return None
        start[1].synchronize()
        end[1].synchronize()
        return max(0.0, float(start[1].elapsed_time(end[1])))


def clock_for(device: torch.device) -> Clock:
    return CudaClock(device) if device.type == "cuda" else HostClock()
