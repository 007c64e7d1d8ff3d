"""Reads what a job's ranks have recorded, and takes secrets out of the files that they leave."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path

from ...errors import AutotuneError
from ...probes import records, status
from ...probes.records import RankRecord
from ...reports import redaction, storage
from ..plan import Plan, log_path


def read_records(folder: Path) -> list[RankRecord]:
    try:
        found = [
            storage.read(path, RankRecord, records.SCHEMA)
            for path in records.record_path(folder, 0).parent.glob("rank-*.json")
        ]
    except ValueError as error:
        raise AutotuneError(str(error)) from error
    return sorted(found, key=lambda record: record.rank)


def redact_records(folder: Path) -> None:
    """They quote the script. Call this once they have been analysed."""
    with contextlib.suppress(AutotuneError, OSError):
        for record in read_records(folder):
            storage.write(records.record_path(folder, record.rank), record)


@contextlib.contextmanager
def redacting_logs(folder: Path, command: Sequence[str], plan: Plan) -> Iterator[None]:
    """Around a job, which may print its own arguments."""
    redaction.remember(command, plan.config)
    try:
        yield
    finally:
        logs = log_path(folder, None).parent.glob("*.log")
        redaction.redact_files([*logs, *status.folder_of(folder).glob("*.json")])
