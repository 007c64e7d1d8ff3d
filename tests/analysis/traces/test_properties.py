"""What must hold for any job. Each seed draws one."""

import dataclasses
import random

import pytest

from autotune.analysis.summarize import summarize
from autotune.analysis.traces import read_job
from autotune.reports.summary import Environment
from support.traces import Plan, simulate

seeds = pytest.mark.parametrize("seed", range(20))


def draw(seed):
    pick = random.Random(seed)
    ranks = range(pick.randint(1, 4))
    return Plan(
        world_size=len(ranks),
        steps=pick.randint(2, 5),
        layers=pick.randint(1, 9),
        host_ms=pick.uniform(0.02, 1.5),
        kernel_ms=pick.uniform(0.02, 1.5),
        bucket_ms=pick.uniform(0.05, 8),
        micro_batches=pick.randint(1, 3),
        data_ms={rank: pick.expovariate(0.1) for rank in ranks},
        slowdown={rank: pick.uniform(1, 2) for rank in ranks},
        upload_ms=pick.choice([0, pick.uniform(0.1, 5)]),
        pinned=pick.random() < 0.5,
        item=pick.random() < 0.3,
        markers=pick.random() < 0.8,
    )


def analysed(folder, ranks):
    for rank in ranks:
        rank.write(folder)
    traces, notes = read_job([folder])
    return summarize([trace.record for trace in traces.values()], traces, Environment(), notes)


@seeds
def test_the_budget_adds_up_to_the_time_that_the_job_took(tmp_path, seed):
    ranks = simulate(dataclasses.replace(draw(seed), markers=True))
    summary = analysed(tmp_path, ranks)
    for rank, found in zip(ranks, summary.ranks, strict=True):
        parts = [ms for ms in found.budget_ms.values() if ms is not None]
        assert min(parts) >= 0
        assert sum(parts) == pytest.approx(found.step_ms)
        assert sum(parts) * summary.steps == pytest.approx(max(rank.now, rank.device_free))


@seeds
def test_exposed_never_exceeds_total(tmp_path, seed):
    summary = analysed(tmp_path, simulate(draw(seed)))
    for rank in summary.ranks:
        assert 0 <= rank.trace.comm_exposed_ms <= rank.trace.comm_ms
        exposed_ms = rank.budget_ms["comm_transfer"] + rank.budget_ms["comm_wait"]
        assert exposed_ms <= rank.comm_total_ms
        assert exposed_ms == pytest.approx(sum(row.exposed_ms for row in rank.collectives))
        for row in rank.collectives:
            assert 0 <= row.transfer_ms <= row.exposed_ms <= row.total_ms
            assert row.transfer_ms + row.wait_ms + row.hidden_ms == pytest.approx(row.total_ms)
    for finding in summary.findings:
        assert 0 < finding.cost_ms < summary.step_ms * 1.5
        assert finding.predicted_speedup >= 1


@seeds
def test_clock_offsets_and_the_order_of_events_change_nothing(tmp_path, seed):
    plan, pick = draw(seed), random.Random(seed)
    offsets = {rank: pick.uniform(-1e8, 1e8) for rank in range(plan.world_size)}
    shifted = simulate(dataclasses.replace(plan, clock_ms=offsets))
    for rank in shifted:
        pick.shuffle(rank.events)
    assert analysed(tmp_path, shifted) == analysed(tmp_path, simulate(plan))
