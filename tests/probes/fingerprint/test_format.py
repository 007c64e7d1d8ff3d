import pytest

from autotune.probes.fingerprint.format import (
    Fingerprint,
    Save,
    Update,
    fingerprint_path,
    keeps_sketches,
    read_fingerprints,
)
from autotune.probes.records import write_json


def test_fingerprints_are_read_back_in_the_order_of_ranks(tmp_path):
    written = [
        Fingerprint(rank, 11, updates=[Update(fetched=[[rank]])], saves=[Save(1, {"w": "[2]"}, {})])
        for rank in range(11)
    ]
    for each in written:
        write_json(fingerprint_path(tmp_path, each.rank), each)

    assert read_fingerprints(tmp_path) == written


def test_another_schema_is_refused_by_name(tmp_path):
    write_json(fingerprint_path(tmp_path, 0), Fingerprint(schema=99))

    with pytest.raises(ValueError, match=r"rank-0\.json: it has schema 99"):
        read_fingerprints(tmp_path)


def test_a_long_run_keeps_its_first_sketches_and_few_of_the_rest():
    kept = [update for update in range(1, 100_001) if keeps_sketches(update)]

    assert kept[:16] == list(range(1, 17))
    assert len(kept) < 130
    assert kept[-1] > 90_000
