"""From the files and folders that a user names to one job: a trace per rank, steps lined up."""

import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path

from ...errors import AutotuneError, UsageError
from .decode import TraceError
from .model import Trace
from .reader import read_trace

_RANK_IN_NAME = re.compile(r"rank[-_.]?(\d{1,6})(?!\d)", re.IGNORECASE)


def read_job(paths: Sequence[Path], processes: int = 1) -> tuple[dict[int, Trace], list[str]]:
    """The traces by rank, and notes that name each file that was left out."""
    traces, skipped = [], []
    for path in _files(paths):
        try:
            traces.append(read_trace(path, processes))
        except TraceError as error:
            skipped.append(str(error))
    if not traces:
        raise AutotuneError("\n  ".join(["no trace could be read:", *skipped]))
    _rank_by_name(traces)
    by_rank = _one_per_rank(_one_job(traces, skipped), skipped)
    notes = [f"Skipped {cause}." for cause in skipped]
    world_size = next(iter(by_rank.values())).record.world_size
    if len(by_rank) < world_size:
        notes.append(
            f"The traces cover {len(by_rank)} of {world_size} ranks, so time that counts as "
            "transfer may be waiting for one of the others."
        )
    return by_rank, notes + _align(list(by_rank.values()))


def _files(paths: Sequence[Path]) -> list[Path]:
    files: dict[Path, Path] = {}
    for path in paths:
        if not path.exists():
            raise UsageError(f"{path}: no such file or folder")
        found = [path]
        if path.is_dir():
            named = path.rglob("*.json*")
            found = sorted(file for file in named if file.name.endswith((".json", ".json.gz")))
        for file in found:
            files.setdefault(file.resolve(), file)
    if not files:
        raise UsageError(f"no .json or .json.gz file in {', '.join(map(str, paths))}")
    return list(files.values())


def _rank_by_name(traces: list[Trace]) -> None:
    """Old versions of torch do not record the rank, but users put it in the file's name."""
    if any(trace.ranked for trace in traces):
        return
    for trace in traces:
        if match := _RANK_IN_NAME.search(Path(str(trace.totals.file)).name):
            trace.record.rank = int(match[1])
    world_size = max(trace.record.rank for trace in traces) + 1
    for trace in traces:
        trace.record.world_size = world_size


def _one_job(traces: list[Trace], skipped: list[str]) -> list[Trace]:
    sizes = Counter(trace.record.world_size for trace in traces)
    size = max(sizes, key=lambda size: (sizes[size], size))
    skipped += [
        f"{trace.totals.file}: from another job (of {trace.record.world_size} ranks, not {size})"
        for trace in traces
        if trace.record.world_size != size
    ]
    return [trace for trace in traces if trace.record.world_size == size]


def _one_per_rank(traces: list[Trace], skipped: list[str]) -> dict[int, Trace]:
    """Of several profiler cycles, the latest among those that the most ranks have."""
    cycles = Counter(cycle for cycle, _ in {(t.step_numbers[-1], t.record.rank) for t in traces})
    chosen: dict[int, Trace] = {}
    ordered = sorted(traces, key=lambda t: (cycles[t.step_numbers[-1]], t.step_numbers[-1]))
    for trace in reversed(ordered):
        rank = trace.record.rank
        if chosen.setdefault(rank, trace) is not trace:
            skipped.append(
                f"{trace.totals.file}: rank {rank} is read from {chosen[rank].totals.file}"
            )
    return dict(sorted(chosen.items()))


def _align(traces: list[Trace]) -> list[str]:
    """Keep the steps that every rank traced, so that a step's index means the same on each."""
    numberings = {tuple(trace.step_numbers) for trace in traces}
    if len(numberings) == 1:
        return []
    shared = set.intersection(*map(set, numberings))
    if shared and all(trace.marked for trace in traces):
        for trace in traces:
            _keep(trace, [trace.step_numbers.index(number) for number in sorted(shared)])
        return [f"The ranks traced different steps: figures are for the {len(shared)} in common."]
    count = min(map(len, numberings))
    for trace in traces:
        _keep(trace, list(range(count)))
        trace.record.groups = {}
    return [
        "The ranks' steps cannot be matched, so communication is not split into transfer "
        "and waiting."
    ]


def _keep(trace: Trace, indexes: list[int]) -> None:
    trace.record.steps = [trace.record.steps[index] for index in indexes]
    trace.step_numbers = [trace.step_numbers[index] for index in indexes]
    trace.calls = [trace.calls[index] for index in indexes]
