"""What must hold for any job. Each seed makes one up."""

import math
import random

import pytest

from autotune.analysis.job import Job
from autotune.analysis.replay import unchanged, without
from autotune.config import check_config
from support.records import USUAL, job, summary_of

pytestmark = pytest.mark.parametrize("seed", range(30))


def random_job(seed):
    draw = random.Random(seed)
    ranks, micro_batches = draw.choice([1, 2, 3, 8]), draw.choice([1, 1, 3])
    paces = [{part: draw.lognormvariate(2, 1.2) for part in USUAL} for _ in range(ranks)]

    def times(rank, step):
        rare = {part: draw.uniform(1, 300) for part in ("gc", "checkpoint") if draw.random() < 0.05}
        return {part: ms * draw.uniform(0.5, 1.5) for part, ms in paces[rank].items()} | rare

    return job(
        times,
        ranks=ranks,
        steps=draw.randint(1, 30),
        transfer_ms=draw.uniform(0, 80),
        micro_batches=micro_batches,
        syncs=draw.randint(1, micro_batches),
        host_ms=draw.choice([None, {"other": 5.0}]),
    )


def test_the_budget_adds_up_to_the_time_that_passed(seed):
    records = random_job(seed)
    for rank, record in zip(summary_of(records).ranks, records, strict=True):
        parts = [ms for ms in rank.budget_ms.values() if ms is not None]
        assert min(parts) >= -1e-9
        assert sum(parts) == pytest.approx(sum(s.ms for s in record.steps) / len(record.steps))
        assert rank.spread_ms["step"].median <= rank.spread_ms["step"].p95


def test_the_order_of_the_records_changes_nothing(seed):
    assert summary_of(random_job(seed)[::-1]) == summary_of(random_job(seed))


def test_a_replay_with_no_fix_gains_nothing_and_a_fix_never_costs(seed):
    measured = Job(random_job(seed), {})
    assert measured.predict(unchanged) == pytest.approx(measured.step_ms)
    assert measured.predict(without("data", "gc")) <= measured.predict(without("data")) + 1e-9
    assert measured.predict(without("data")) <= measured.step_ms + 1e-9


def test_findings_are_ordered_bounded_and_can_be_applied(seed):
    summary = summary_of(random_job(seed))
    costs = [finding.cost_ms for finding in summary.findings]
    assert costs == sorted(costs, reverse=True)
    for finding in summary.findings:
        assert 0 < finding.cost_ms <= summary.step_ms
        assert 1 <= finding.predicted_speedup < math.inf
        assert check_config(finding.config) == finding.config
