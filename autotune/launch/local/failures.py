"""Works out why a job failed, and on which rank first."""

import dataclasses
import re
import shutil
import signal
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ...errors import AutotuneError, Declined
from ...probes import status
from ...probes.records import RankRecord
from ...reports.redaction import without_secrets
from ...reports.units import format_bytes, format_count, format_ms, format_ranks
from ..plan import log_path
from ..scratch import Scratch
from .processes import Exit

Kind = Literal["error", "out_of_memory", "declined", "timeout", "hang"]

# What Python prints once a process has died, whatever the cause.
_AFTERMATH = re.compile(r"^Extension modules:|resource_tracker: There appear to be")
_LOG_LINES = 25
_LAST_WORDS_LINES = 3
_LOG_BYTES = 16_000
_FULL_BELOW_BYTES = 64 * 1024
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory|Cannot allocate memory"
    r"|not enough memory|CUBLAS_STATUS_ALLOC_FAILED|DataLoader worker .* killed by signal: Killed"
)
_SHM_FULL = re.compile(
    r"unable to (allocate shared memory|write to file </torch_)|insufficient shared memory"
    r"|DataLoader worker .* killed by signal: Bus error|/dev/shm.*No space left"
    r"|No space left.*/dev/shm|Error while creating shared memory segment"
)
# The last two are how `torch.save` says it.
_DISK_FULL = re.compile(
    r"No space left on device|Disk quota exceeded"
    r"|PytorchStreamWriter failed writing|inline_container\S* \. unexpected pos"
)
_MISMATCH = re.compile(r"op\.preamble\.length <= op\.nbytes|collective mismatch")
# What the survivors raise when another rank has died, and what a launcher raises after them.
_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ChildFailedError"
    r"|CalledProcessError|SignalException|Failed to recv, got 0 bytes|Socket closed"
    r"|ProcessExitedException|ProcessRaisedException|cannot go on with `sharding`"
)
_RAN_A_PROGRAM = re.compile(r"subprocess|os\.system|returncode")
# How torchrun and mp.spawn name a rank that died without a word.
_TORCHRUN_EXIT = re.compile(r"rank\s*: (\d+) \(local_rank: \d+\)\s*exitcode\s*: (-?\d+)")
_SPAWN_EXIT = re.compile(r"process (\d+) terminated with (?:signal (SIG\w+)|exit code (\d+))")
_WANTS_RANKS = re.compile(
    r"KeyError: '(LOCAL_)?(RANK|WORLD_SIZE)'|KeyError: 'MASTER_(ADDR|PORT)'"
    r"|environment variable (RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected"
)


@dataclass
class JobFailure:
    kind: Kind
    # One line, and then the traceback or the end of the log.
    headline: str
    detail: str = ""
    declined: Declined | None = None
    # The first to fail, where that is known.
    rank: int | None = None

    @property
    def wants_ranks(self) -> bool:
        return wants_ranks(self.headline)

    def as_error(self) -> AutotuneError:
        return self.declined or AutotuneError(f"{self.headline}\n\n{self.detail}".strip())


def wants_ranks(error: str) -> bool:
    """Whether this is how a script fails that must be started by torchrun, and was not."""
    return bool(_WANTS_RANKS.search(error))


def declined_in(folder: Path) -> Declined | None:
    refusals = (each for each in status.read_failures(folder) if each.key is not None)
    return next((Declined(each.key or "", each.reason or "") for each in refusals), None)


def log_of(folder: Path, rank: int) -> Path:
    return log_path(folder, rank) if log_path(folder, rank).exists() else log_path(folder, None)


def timed_out(folder: Path, timeout_s: float | None, rank_stacks: str) -> JobFailure:
    stage = status.read_progress(folder).stage
    headline = f"still {stage} after {round(timeout_s or 0, 1):g} s, so it was stopped"
    return JobFailure("timeout", headline, rank_stacks or tail_of(log_of(folder, 0)))


def first_decline(records: Sequence[RankRecord]) -> JobFailure | None:
    """A key that a job has switched to declines into its records, and the job goes on."""
    for record in records:
        for key, reason in record.declined.items():
            declined = Declined(key, reason)
            return JobFailure("declined", str(declined), declined=declined)
    return None


def explain(folder: Path, ending: Exit | JobFailure) -> JobFailure:
    """`ending` is what made the supervisor end the job, which may be only a consequence."""
    if declined := declined_in(folder):
        return JobFailure("declined", str(declined), declined=declined)
    failure = _cause(folder, ending)
    if failure.kind in ("error", "hang") and shutil.disk_usage(folder).free < _FULL_BELOW_BYTES:
        # With no room for its log or its pulses, the job could not even say what went wrong.
        headline = f"the disk that holds {folder} is full: free some space, or use --output"
        failure = JobFailure("error", headline, failure.detail)
    return dataclasses.replace(
        failure, headline=without_secrets(failure.headline), detail=without_secrets(failure.detail)
    )


def blame_on_layer(folder: Path, scratch: Scratch) -> str | None:
    """What to tell the user, if this node's first error is likely the scratch layer's doing."""
    raised = status.read_failures(folder)
    cause = next((each for each in raised if not _CONSEQUENCE.search(each.error)), None)
    for failure in [cause] if cause else raised:
        if advice := scratch.explain(failure.error, failure.traceback):
            return advice
    if cause and not _RAN_A_PROGRAM.search(cause.traceback):
        return None
    # A program that the script has started leaves its error only in the log.
    for log in sorted(log_path(folder, None).parent.glob("*.log")):
        output = tail_of(log, _LOG_LINES * 4)
        last_words = output.partition("Traceback (most recent call last)")[0].splitlines()
        if advice := scratch.explain("\n".join(last_words[-_LAST_WORDS_LINES:]), output):
            return advice
    return None


def _cause(folder: Path, ending: Exit | JobFailure) -> JobFailure:
    failures, pulses = status.read_failures(folder), status.read_pulses(folder)
    # A rank that closes its group in `finally` makes the others fail before it reports itself.
    if cause := next((each for each in failures if not _CONSEQUENCE.search(each.error)), None):
        return _raised(cause)
    if isinstance(ending, JobFailure):
        return ending
    reported = {failure.rank for failure in failures}
    silent = [each for each in (ending, *_exits_named_by(failures)) if each.rank not in reported]
    if dead := next((each for each in silent if each.rank is not None), None):
        return _died(folder, dead, pulses)
    ended = [pulse for pulse in pulses if pulse.ended and pulse.rank not in reported]
    victim = next((each for each in failures if each.rank is not None), None)
    if ended and victim:
        headline = (
            f"{format_ranks([pulse.rank for pulse in ended])} ended after "
            f"{format_count(ended[0].updates, 'update')}, while rank {victim.rank} was still "
            "training: do the ranks have unequal numbers of batches?"
        )
        return JobFailure("error", headline, victim.traceback)
    return _died(folder, ending, pulses) if silent else _raised(victim or failures[0])


def _exits_named_by(failures: list[status.Failure]) -> list[Exit]:
    found = []
    for failure in failures:
        found += [(int(r), int(code)) for r, code in _TORCHRUN_EXIT.findall(failure.error)][::-1]
        for rank, name, code in _SPAWN_EXIT.findall(failure.error):
            found.append((int(rank), -getattr(signal, name, 0) if name else int(code)))
    # A launcher ends the survivors with SIGTERM.
    return [
        Exit(code, rank, log_path(Path(), rank).name)
        for rank, code in found
        if code != -signal.SIGTERM
    ]


def _died(folder: Path, dead: Exit, pulses: list[status.Pulse]) -> JobFailure:
    log = log_path(folder, None).with_name(Path(dead.log_name).name)
    tail, code = tail_of(log), dead.code
    who = "the command" if log == log_path(folder, None) else "the script"
    who = who if dead.rank is None else f"rank {dead.rank}"
    how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
    own = [pulse for pulse in pulses if pulse.rank == dead.rank or pulse.world_size == 1]
    if own and own[0].step_s:
        made, pace = format_count(own[0].updates, "update"), format_ms(own[0].step_s * 1e3)
        tail = f"It had made at least {made}, of {pace} each.\n\n{tail}".strip()
    if code == -signal.SIGKILL:
        headline = f"{who} {how}, as happens when the machine runs out of memory"
        return JobFailure("out_of_memory", headline, tail, rank=dead.rank)
    if code == -signal.SIGBUS:
        # Older versions of torch find out that /dev/shm is full only when they touch the page.
        how += f", as happens when /dev/shm{_shm_size()} is full or a mapped file has shrunk"
    return dataclasses.replace(_classified(who, how, tail, tail), rank=dead.rank)


def _raised(failure: status.Failure) -> JobFailure:
    who = "the script" if failure.rank is None else f"rank {failure.rank}"
    lines = failure.error.splitlines() or [""]
    # mp.spawn and loader workers quote a whole traceback, whose last line is the error.
    quoted = "Traceback (most recent call last)" in failure.error or "SyntaxError" in lines[-1]
    how = f"failed: {lines[-1 if quoted else 0]}"
    classified = _classified(who, how, failure.error, failure.traceback)
    return dataclasses.replace(classified, rank=failure.rank)


def _classified(who: str, how: str, evidence: str, detail: str) -> JobFailure:
    if _SHM_FULL.search(evidence):
        headline = (
            f"{who} ran out of shared memory: /dev/shm{_shm_size()} is full. Use fewer loader "
            "workers or less prefetching, or enlarge it (in Docker, with --shm-size)"
        )
        return JobFailure("out_of_memory", headline, detail)
    if _DISK_FULL.search(evidence):
        headline = (
            f"{who} could not write: a disk is full, or its quota is. "
            "The scratch layer needs as much free space as the script's own files would"
        )
        return JobFailure("error", headline, detail)
    if _MISMATCH.search(evidence):
        return JobFailure("error", f"{who} {how}: the ranks called different collectives", detail)
    kind: Kind = "out_of_memory" if _OUT_OF_MEMORY.search(evidence) else "error"
    return JobFailure(kind, f"{who} {how}", detail)


def _shm_size() -> str:
    try:
        return f" ({format_bytes(shutil.disk_usage('/dev/shm').total)} on this node)"
    except OSError:
        return ""


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def tail_of(log: Path, count: int = _LOG_LINES) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
    except OSError:
        return ""
    lines = [line for line in lines if not _AFTERMATH.search(line)]
    return "\n".join(lines[-count:])
