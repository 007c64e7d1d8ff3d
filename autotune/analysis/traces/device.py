"""The GPU's timeline: who launched its work, and why it was idle in between."""

from itertools import compress

import numpy as np
from msgspec import Struct

from .events import Events, spanned
from .host import Host
from .intervals import Array, Intervals, distinct
from .model import DeviceUse
from .names import Work

# A gap shorter than this is the cost of a launch, not a wait for input.
_FEED_GAP_MS = 1.0


class Device(Struct):
    index: int
    work: Array
    # For each piece of work, when the host asked for it.
    launched: Array

    def reached(self, times: Array) -> Array:
        """When the device got to each of these host times, as a CUDA event would report it."""
        counted = self.work["kind"] != Work.COMM
        order = np.argsort(self.launched[counted], kind="stable")
        done = np.maximum.accumulate(np.append(-np.inf, self.work["end"][counted][order]))
        return np.asarray(
            np.maximum(times, done[np.searchsorted(self.launched[counted][order], times)])
        )

    def running(self, *kinds: Work) -> Intervals:
        return spanned(self.work[np.isin(self.work["kind"], kinds)])


def read_device(events: Events, notes: list[str]) -> Device | None:
    work = events.work
    if not len(work):
        if len(events.launches):
            notes.append("The trace holds GPU calls but no GPU work: times are the host's.")
        return None
    indexes = distinct(work["device"])
    busy = [(work["end"] - work["start"])[work["device"] == index].sum() for index in indexes]
    index = int(indexes[np.argmax(busy)])
    if len(indexes) > 1:
        notes.append(f"The process used {len(indexes)} GPUs: figures are for the busiest.")
        ours = work["device"] == index
        # These marks and the communication kernels in `work` match one to one.
        marks = compress(events.marks["comm_kernel"], ours[work["kind"] == Work.COMM])
        work, events.marks["comm_kernel"] = work[ours], list(marks)
    return Device(index, work, _launch_times(work, events.launches))


def _launch_times(work: Array, launches: Array) -> Array:
    launches = launches[launches["correlation"] >= 0]
    if not len(launches):
        return np.asarray(work["start"])
    launches = launches[np.argsort(launches["correlation"], kind="stable")]
    # Correlation ids grow with time. So a launch that was not recorded is placed at the one
    # before it, and with none before it, ahead of the trace.
    found = np.searchsorted(launches["correlation"], work["correlation"], side="right")
    times = np.append(-np.inf, launches["start"])[found]
    return np.where(work["correlation"] < 0, work["start"], times)


def device_use(events: Events, host: Host, device: Device, comm: Intervals) -> DeviceUse:
    steps, work = len(host.steps), device.work
    window = Intervals.union(device.reached(host.steps.start), device.reached(host.steps.end))
    busy = spanned(work[work["kind"] != Work.COMM])
    idle = window - (busy | comm)
    # The device only idles once it has caught up, so the host's phase at that time is the cause.
    aside = host.phases.of("data", "checkpoint", "gc")
    model_idle = idle - aside
    compiling = model_idle & events.marked("compile")

    ours = host.steps.holds(device.launched)
    kernels = work[ours & (work["kind"] == Work.KERNEL)]
    uploads = work[ours & np.isin(work["kind"], (Work.UPLOAD, Work.PAGEABLE_UPLOAD))]
    uploading = spanned(uploads) - device.running(Work.KERNEL, Work.COMM)
    pageable = uploading & device.running(Work.PAGEABLE_UPLOAD)
    feeding = idle[(idle.end - idle.start >= _FEED_GAP_MS) & np.isin(idle.end, uploads["start"])]
    syncs = _syncs(events, host, device)
    waiting = spanned(syncs) - uploading
    durations = np.sort(kernels["end"] - kernels["start"])
    return DeviceUse(
        kernels=len(kernels) / steps,
        median_kernel_us=1000 * float(durations[len(durations) // 2]) if len(kernels) else 0.0,
        work_ms=spanned(
            work[ours & (work["kind"] != Work.COMM) & ~aside.holds(device.launched)]
        ).length
        / steps,
        idle_ms=model_idle.length / steps,
        compile_idle_ms=compiling.length / steps,
        feed_idle_ms=((feeding & host.phases.of("other")) - compiling).length / steps,
        idle_by_phase_ms={
            phase: (idle & host.phases.of(phase)).length / steps
            for phase in ("data", "forward", "backward", "optimizer", "checkpoint", "gc", "other")
        },
        syncs=len(syncs) / steps,
        sync_ms=waiting.length / steps,
        sync_operation=_longest_waiter(events, waiting),
        upload_bytes=float(uploads["bytes"].sum()) / steps,
        upload_ms=uploading.length / steps,
        pageable_upload_ms=pageable.length / steps,
    )


def _syncs(events: Events, host: Host, device: Device) -> Array:
    """The calls in which a thread that feeds the device waited for it."""
    launches, work = events.launches, device.work
    copies = work["correlation"][
        np.isin(work["kind"], (Work.PAGEABLE_DOWNLOAD, Work.PAGEABLE_UPLOAD))
    ]
    blocking = launches[(launches["blocks"] > 0) | np.isin(launches["correlation"], copies)]
    # Some versions number the runtime's threads differently from the operators'.
    if np.isin(launches["thread"], list(host.threads)).any():
        blocking = blocking[np.isin(blocking["thread"], list(host.threads))]
    return np.asarray(blocking[host.steps.holds(blocking["start"])])


def _longest_waiter(events: Events, waiting: Intervals) -> str | None:
    """The operator that reads a value from the device, if such reads are most of the waiting."""
    reads = events.marks["reads"]
    if not reads or (waiting & events.marked("reads")).length <= waiting.length / 2:
        return None
    times = np.array([(mark.start, mark.end) for mark in reads])
    totals: dict[str, float] = {}
    for mark, waited in zip(reads, waiting.within(*times.T).tolist(), strict=True):
        totals[mark.name] = totals.get(mark.name, 0.0) + waited
    return max(totals, key=totals.__getitem__)
