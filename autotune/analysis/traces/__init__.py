"""Reads torch.profiler traces, live or imported, into the records that the analysis works on."""

from .decode import TraceError
from .job_files import read_job
from .model import Call, DeviceUse, Trace
from .reader import read_trace

__all__ = ["Call", "DeviceUse", "Trace", "TraceError", "read_job", "read_trace"]
