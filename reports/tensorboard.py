"""Writes the documents as events for TensorBoard's Scalars, Text and HParams tabs."""

import contextlib
import shlex
import time
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

from tensorboard.compat.proto import event_pb2
from tensorboard.plugins.hparams.summary_v2 import hparams_pb
from tensorboard.plugins.scalar.summary_v2 import scalar_pb
from tensorboard.plugins.text.summary_v2 import text_pb
from tensorboard.summary.writer.event_file_writer import EventFileWriter

from .markdown import to_markdown
from .outline import Line, Section
from .rank_outline import exposed_ms, memory_parts
from .search import SearchResult, Trial
from .search_outline import search_outline
from .summary import Memory, RankSummary, Summary
from .summary_outline import summary_outline
from .units import format_value, one_line

EVENTS = "events"
SCRIPTS_OWN = "script's own"
MAX_RANKS_IN_TEXT = 16
MIB = 2**20

# A step, and the summary protocol buffer to show at it.
Entry = tuple[int, Any]


def write_summary_events(folder: Path, summary: Summary) -> None:
    """One run for each rank, and one for the report."""
    outline = summary_outline(summary, MAX_RANKS_IN_TEXT)
    runs = {"profile": _report("diagnosis", outline, summary.environment.command)}
    digits = len(str(summary.world_size - 1))
    for rank in summary.ranks:
        runs[f"rank-{rank.rank:0{digits}}"] = _rank_entries(rank)
    _replace(folder, ".profile", runs)


def write_search_events(folder: Path, result: SearchResult) -> None:
    """One run for each trial, and one for the report."""
    runs = {"search": _report("search", search_outline(result), result.command)}
    keys = sorted({key for trial in result.trials for key in trial.config})
    for trial in result.trials:
        name = f"trial-{trial.number:02}"
        # HParams merges trials with one id, also those of different searches.
        runs[name] = _trial_entries(trial, keys, f"{folder.resolve().name}/{name}")
    _replace(folder, ".search", runs)


def _report(tag: str, outline: list[Section], command: list[str]) -> Iterator[Entry]:
    if command:
        outline = [*outline, Section("Command", [Line(shlex.join(command))])]
    yield 0, text_pb(tag, to_markdown(outline))


def _rank_entries(rank: RankSummary) -> Iterator[Entry]:
    for part, series in rank.series_ms.items():
        tag = "step_time/step_ms" if part == "step" else f"step_budget/{part}_ms"
        for step, ms in enumerate(series):
            yield step, scalar_pb(tag, ms)
    memory = rank.memory or Memory()
    sizes = {
        "peak": memory.peak_bytes,
        **{f"peak_{name}": size for name, size in memory_parts(memory).items()},
        "reserved": memory.reserved_bytes,
        "host": memory.host_peak_bytes,
    }
    figures = {
        "time_by_rank/step_ms": rank.step_ms,
        "time_by_rank/loader_stall_ms": rank.budget_ms.get("data"),
        "time_by_rank/comm_total_ms": rank.comm_total_ms,
        "time_by_rank/comm_exposed_ms": exposed_ms(rank),
        **{f"memory_by_rank/{name}_MiB": _mib(size) for name, size in sizes.items()},
    }
    yield from _points(figures, rank.rank, "One figure for each rank: the x axis is the rank.")


def _trial_entries(trial: Trial, keys: list[str], trial_id: str) -> Iterator[Entry]:
    # All strings: HParams hides the rows whose type is not that of their column.
    columns = {key: one_line(format_value(trial.config.get(key, SCRIPTS_OWN))) for key in keys}
    yield 0, hparams_pb({**columns, "state": trial.state}, trial_id=trial_id)
    figures = {
        "by_trial/step_ms": trial.step_ms,
        "by_trial/peak_MiB": _mib(trial.peak_bytes),
        "by_trial/samples_per_s": trial.samples_per_s,
    }
    yield from _points(figures, trial.number, "The x axis is the number of the trial.")


def _points(figures: dict[str, float | None], x: int, description: str) -> Iterator[Entry]:
    for tag, value in figures.items():
        if value is not None:
            yield x, scalar_pb(tag, value, description)


def _mib(size: int | None) -> float | None:
    return None if size is None else size / MIB


def _replace(folder: Path, suffix: str, runs: dict[str, Iterator[Entry]]) -> None:
    """The suffix marks our files, so that no other is ever removed."""
    root = folder / EVENTS
    earlier = list(root.glob(f"*/events.out.tfevents.*{suffix}"))
    for name, entries in runs.items():
        _write_run(root / name, suffix, entries)
    for path in earlier:
        path.unlink()
        with contextlib.suppress(OSError):
            path.parent.rmdir()


def _write_run(run: Path, suffix: str, entries: Iterable[Entry]) -> None:
    now = time.time()
    writer = EventFileWriter(str(run), filename_suffix=suffix)
    with contextlib.closing(writer):
        # Makes a running TensorBoard drop what it read from the earlier file.
        restart = event_pb2.SessionLog(status=event_pb2.SessionLog.START)
        writer.add_event(event_pb2.Event(wall_time=now, step=0, session_log=restart))
        for step, summary in entries:
            writer.add_event(event_pb2.Event(wall_time=now, step=step, summary=summary))
