"""The bytes that each rank holds: as the memory probe reports them, and as the script counts."""

import json
from pathlib import Path

import pytest

from support.jobs import SCRIPTS

WIDE = SCRIPTS / "sharding" / "wide.py"
WORKLOADS = Path(__file__).parents[3].parent / "shared" / "workloads"


def held(jobs, value, *words, script=WIDE, ranks=2):
    config = {"sharding": value} if value else {}
    records = jobs.records(script, *words, steps=1, warmup=1, ranks=ranks, config=config)
    assert [record.notes for record in records] == [[]] * ranks
    assert records[0].model.parallelism == ("ddp" if value in (None, "zero1") else "fsdp")
    assert not records[0].model.tensor_parallel
    memories = [record.memory for record in records]
    return [(each.parameter_bytes, each.gradient_bytes, each.optimizer_bytes) for each in memories]


@pytest.mark.parametrize(
    ("value", "ranks", "shares"),
    [
        ("zero1", 2, (1, 1, 1 / 2)),
        ("zero3", 2, (1 / 2, 1 / 2, 1 / 2)),
        pytest.param("hybrid", 4, (1 / 2, 1 / 2, 1 / 2), marks=pytest.mark.slow),
    ],
)
def test_the_probe_reports_each_ranks_share(jobs, value, ranks, shares):
    weights = 8 * (256 * 256 + 256) * 4
    expected = [
        whole * share for whole, share in zip((weights, weights, 2 * weights), shares, strict=True)
    ]
    assert held(jobs, value, ranks=ranks) == [pytest.approx(expected, rel=0.001)] * ranks


@pytest.mark.slow
def test_no_whole_tensor_stays_after_an_evaluation_and_a_save(jobs):
    """In units of the model: whole weights and gradients take 1 each, and Adam's state 2."""

    def live(value):
        logs = jobs.train(WIDE, config={"sharding": value})
        return [json.loads(log.splitlines()[-1]) for log in logs]

    about = {"between steps": 2, "after forward": 1.5}
    assert live("zero3") == [pytest.approx(about, abs=0.05)] * 2
    # zero2 keeps what it has gathered until the backward pass.
    assert live("zero2") == [pytest.approx(about | {"after forward": 2.5}, abs=0.05)] * 2


@pytest.mark.slow
@pytest.mark.skipif(not WORKLOADS.exists(), reason="needs the workloads")
def test_zero3_halves_a_wide_model(jobs):
    words = ("--width", 2048, "--depth", 8)
    plain, sharded = (
        held(jobs, value, *words, script=WORKLOADS / "planted.py") for value in (None, "zero3")
    )
    assert max(map(sum, sharded)) <= 0.55 * min(map(sum, plain))
