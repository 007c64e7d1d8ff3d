"""The rules that turn a job's measurements into findings. A healthy job gets none."""

from collections.abc import Callable, Iterator

from ...reports.summary import Finding
from ..job import Job
from . import (
    backend,
    communication,
    dataloader,
    growth,
    hot_spots,
    idle_device,
    memory,
    pauses,
    samples,
    settings,
    slowdown,
    straggler,
    tensor_cores,
    waste,
)

RULES: tuple[Callable[[Job], Iterator[Finding]], ...] = (
    dataloader.find,
    communication.find,
    backend.find,
    straggler.find,
    pauses.find,
    idle_device.find,
    growth.find,
    memory.find,
    samples.find,
    settings.find,
    slowdown.find,
    waste.find,
    tensor_cores.find,
    hot_spots.find,
)


def diagnose(job: Job) -> list[Finding]:
    """Errors first, and then the costliest."""
    findings = [finding for rule in RULES for finding in rule(job)]
    for finding in findings:
        # Where one of these parts is the cause, its costliest line is the one to look at.
        by_line = finding.cause in ("data", "checkpoint", "gc", "other") and not finding.where
        if by_line and finding.cause and job.lines.record.rank in finding.ranks:
            line = job.lines.costliest(finding.cause)
            finding.where = [line.where] if line else []
    kept = [each for each in findings if not _is_a_symptom(job, each, findings)]
    return sorted(kept, key=lambda each: (each.severity != "error", -(each.cost_ms or 0)))


def _is_a_symptom(job: Job, finding: Finding, findings: list[Finding]) -> bool:
    """One cause gives one finding."""
    if finding.kind in ("straggler", "communication_bound", "blocking_collective"):
        return settings.comes_of_too_many_threads(job, finding)
    others = [each for each in findings if each.kind != "hot_spot"]
    return finding.kind == "hot_spot" and any(
        finding.where[0] in each.where and each.cause == finding.cause for each in others
    )
