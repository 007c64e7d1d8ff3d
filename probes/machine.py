"""The share of this machine that the job may really use. Importable without torch."""

import contextlib
import os
import resource
import sys
from collections.abc import Iterator
from pathlib import Path

import psutil

_CGROUPS = Path("/sys/fs/cgroup")


def cpus() -> float:
    """`os.cpu_count()` overstates the share of a container or of a scheduler's job."""
    affinity = getattr(os, "sched_getaffinity", None)
    limits: list[float] = [len(affinity(0)) if affinity else os.cpu_count() or 1]
    limits += [int(quota) / int(period) for quota, period in _limits("cpu.max")]
    for (quota,), (period,) in zip(
        _limits("cpu.cfs_quota_us"), _limits("cpu.cfs_period_us"), strict=False
    ):
        limits.append(int(quota) / int(period))
    return min(limits)


def memory_bytes() -> int:
    limits = [*_limits("memory.max"), *_limits("memory.limit_in_bytes")]
    sizes = [psutil.virtual_memory().total, *(int(limit) for (limit,) in limits)]
    # Slurm states a job's share here, also where no control group enforces it.
    stated = resource.getrlimit(resource.RLIMIT_RSS)[0]
    return min(sizes if stated == resource.RLIM_INFINITY else [*sizes, stated])


def peak_resident_bytes() -> int:
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    return peak if sys.platform == "darwin" else peak * 1024


def _limits(name: str) -> Iterator[list[str]]:
    """The fields of this file in each control group above us that sets a limit in it."""
    groups = []
    with contextlib.suppress(OSError):
        groups = Path("/proc/self/cgroup").read_text().splitlines()
    for group in groups:
        _, controllers, path = group.split(":", 2)
        for folder in (Path(path), *Path(path).parents):
            with contextlib.suppress(OSError):
                fields = (_CGROUPS / controllers / folder.relative_to("/") / name).read_text()
                if fields.split()[0].isdigit():
                    yield fields.split()
