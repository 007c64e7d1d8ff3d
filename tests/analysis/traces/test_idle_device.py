import dataclasses

import pytest

from autotune.analysis.summarize import summarize
from autotune.analysis.traces import read_job
from autotune.probes.records import RankRecord, Span, Step
from autotune.reports.summary import Environment
from support.traces import Plan, write_job


def summary_of(folder, plan):
    write_job(folder, plan)
    traces, notes = read_job([folder])
    return summarize([trace.record for trace in traces.values()], traces, Environment(), notes)


# What is wrong, the finding for it, and the same job with the cause removed.
CASES = {
    "item": ({"item": True, "host_ms": 0.8}, "host_sync", {"item": False}),
    "small kernels": ({"host_ms": 2, "kernel_ms": 0.2}, "launch_bound", {"host_ms": 0.01}),
    "pageable": ({"upload_ms": 12, "pinned": False}, "slow_host_to_device", {"upload_ms": 6}),
    "pinned": ({"upload_ms": 12}, "slow_host_to_device", {"upload_ms": 0}),
    "compiling": ({"compile_ms": 90}, "recompilation", {"compile_ms": 0}),
    "loader": ({"data_ms": {0: 60, 1: 60}}, "dataloader_stall", {"data_ms": {}}),
    "own loading": (
        {"data_ms": {0: 60, 1: 60}, "loader": None, "upload_ms": 0.1},
        "dataloader_stall",
        {"data_ms": {}},
    ),
}


@pytest.mark.parametrize("world_size", [1, 2])
@pytest.mark.parametrize("case", CASES)
def test_one_cause_gives_one_finding_and_its_gain(tmp_path, case, world_size):
    flaw, kind, fix = CASES[case]
    plan = Plan(world_size=world_size, steps=20, **flaw)
    before = summary_of(tmp_path / "before", plan)
    after = summary_of(tmp_path / "after", dataclasses.replace(plan, **fix))
    (finding,) = before.findings
    assert (finding.kind, finding.ranks) == (kind, list(range(world_size)))
    assert finding.predicted_speedup == pytest.approx(before.step_ms / after.step_ms, rel=0.05)
    assert finding.config == ({"pin_memory": True} if case == "pageable" else {})
    assert ("aten::item" in finding.message) == (case == "item")


@pytest.mark.parametrize(
    "harmless", [{}, {"data_ms": {0: 20, 1: 20}}, {"item": True, "host_ms": 0.01}]
)
def test_a_busy_gpu_is_healthy(tmp_path, harmless):
    assert summary_of(tmp_path, Plan(world_size=2, steps=20, **harmless)).findings == []


def test_a_slow_host_is_not_blamed_on_its_syncs(tmp_path):
    summary = summary_of(tmp_path, Plan(host_ms=2, kernel_ms=0.05, item=True))
    assert [finding.kind for finding in summary.findings] == ["launch_bound"]


def test_small_causes_that_add_up_are_not_healthy(tmp_path):
    summary = summary_of(tmp_path, Plan(item=True, host_ms=0.3, upload_ms=1.5))
    (finding,) = summary.findings
    assert finding.kind == "host_sync"
    assert finding.cost_ms < 0.1 * summary.step_ms


def test_one_rank_that_loads_slowly_is_only_a_straggler(tmp_path):
    summary = summary_of(tmp_path, Plan(world_size=3, steps=8, data_ms={1: 60}))
    assert [(f.kind, f.ranks, f.cause) for f in summary.findings] == [("straggler", [1], "data")]


def timed(device_ms, **fields):
    spans = [
        Span("forward", 1, device_ms and device_ms / 2),
        Span("backward", 1, device_ms and device_ms / 2),
    ]
    device = "cuda:0" if device_ms else "cpu"
    return RankRecord(0, 1, "host", device, steps=[Step(spans)] * 10, **fields)


@pytest.mark.parametrize(("step_ms", "costs"), [(25.5, []), (30, [5])])
def test_the_timers_bound_what_a_slowed_trace_shows(tmp_path, step_ms, costs):
    # Under the profiler a step takes 68 ms, of which the device works for 25.
    write_job(tmp_path, Plan(host_ms=4))
    findings = summarize([timed(step_ms)], read_job([tmp_path])[0], Environment()).findings
    assert [finding.cost_ms for finding in findings] == pytest.approx(costs, abs=0.01)


@pytest.mark.parametrize(("compilations", "speedups"), [(1, []), (6, [4])])
def test_recompilation_in_a_live_run_without_a_trace(compilations, speedups):
    record = timed(None, compilations=compilations, compile_ms=15)
    findings = summarize([record], {}, Environment()).findings
    assert [f.predicted_speedup for f in findings] == pytest.approx(speedups)
    assert all(finding.kind == "recompilation" for finding in findings)
