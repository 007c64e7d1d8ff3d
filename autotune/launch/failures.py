"""Works out why a job failed, and on which rank first."""

import re
import signal
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

from ..errors import AutotuneError, Declined
from ..probes import status

_LOG_LINES = 25
_LOG_BYTES = 16_000
_OUT_OF_MEMORY = re.compile(
    r"OutOfMemoryError|MemoryError|out of memory|can't allocate memory|Cannot allocate memory"
    r"|not enough memory|CUBLAS_STATUS_ALLOC_FAILED"
)
# What the survivors raise when another rank has died, and what a launcher raises after them.
_CONSEQUENCE = re.compile(
    r"Connection (closed|reset) by peer|Broken pipe|remote process exited|ChildFailedError"
    r"|CalledProcessError|SignalException|Failed to recv, got 0 bytes|Socket closed"
)
_WANTS_RANKS = re.compile(
    r"KeyError: '(LOCAL_)?(RANK|WORLD_SIZE)'|KeyError: 'MASTER_(ADDR|PORT)'"
    r"|environment variable (RANK|WORLD_SIZE|MASTER_ADDR|MASTER_PORT) expected"
)


@dataclass
class JobFailure:
    kind: Literal["error", "out_of_memory", "declined", "timeout"]
    # One line, and then the traceback or the end of the log.
    headline: str
    detail: str = ""
    declined: Declined | None = None

    @property
    def wants_ranks(self) -> bool:
        return wants_ranks(self.headline)

    def as_error(self) -> AutotuneError:
        return self.declined or AutotuneError(f"{self.headline}\n\n{self.detail}".strip())


def wants_ranks(error: str) -> bool:
    """Whether this is how a script fails that must be started by torchrun, and was not."""
    return bool(_WANTS_RANKS.search(error))


def explain(
    folder: Path, log: Path, rank: int | None, code: int | None, timeout_s: float | None
) -> JobFailure:
    """`log`, `rank` and `code` are those of the first process that failed, if any has."""
    failures = status.read_failures(folder)
    for failure in failures:
        if failure.key is not None:
            declined = Declined(failure.key, failure.reason or "")
            return JobFailure("declined", str(declined), declined=declined)
    # A rank that closes its group in `finally` makes the others fail before it reports itself.
    if cause := next((each for each in failures if not _CONSEQUENCE.search(each.error)), None):
        return _raised(cause)
    if code is None:
        progress = status.read_progress(folder)
        headline = f"still {progress.stage} after {timeout_s:g} s, so it was stopped"
        return JobFailure("timeout", headline, _tail(log))
    if own := next((each for each in failures if rank is not None and each.rank == rank), None):
        return _raised(own)
    who, tail = "the command" if rank is None else f"rank {rank}", _tail(log)
    if code == -signal.SIGKILL:
        headline = f"{who} was killed by SIGKILL, as happens when the machine runs out of memory"
        return JobFailure("out_of_memory", headline, tail)
    how = f"was killed by {_signal_name(-code)}" if code < 0 else f"exited with status {code}"
    kind: Literal["out_of_memory", "error"] = (
        "out_of_memory" if _OUT_OF_MEMORY.search(tail) else "error"
    )
    return JobFailure(kind, f"{who} {how}", tail)


def _raised(failure: status.Failure) -> JobFailure:
    who = "the script" if failure.rank is None else f"rank {failure.rank}"
    lines = failure.error.splitlines()
    # mp.spawn and loader workers quote a whole traceback, whose last line is the error.
    quoted = "Traceback (most recent call last)" in failure.error or "SyntaxError" in lines[-1]
    headline = f"{who} failed: {lines[-1 if quoted else 0]}"
    if _OUT_OF_MEMORY.search(failure.error):
        return JobFailure("out_of_memory", headline, failure.traceback)
    return JobFailure("error", headline, failure.traceback)


def _signal_name(number: int) -> str:
    return next((each.name for each in signal.Signals if each == number), f"signal {number}")


def _tail(log: Path) -> str:
    try:
        with log.open("rb") as file:
            file.seek(max(0, log.stat().st_size - _LOG_BYTES))
            lines = file.read().decode(errors="replace").splitlines()
    except FileNotFoundError:
        return ""
    return "\n".join(lines[-_LOG_LINES:])
