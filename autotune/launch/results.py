"""Reads what a job's ranks have recorded."""

from pathlib import Path

from ..errors import AutotuneError
from ..probes import records
from ..probes.records import RankRecord
from ..reports import storage


def read_records(folder: Path) -> list[RankRecord]:
    try:
        found = [
            storage.read(path, RankRecord, records.SCHEMA)
            for path in records.record_path(folder, 0).parent.glob("rank-*.json")
        ]
    except ValueError as error:
        raise AutotuneError(str(error)) from error
    return sorted(found, key=lambda record: record.rank)
