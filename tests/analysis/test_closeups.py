import pytest

from autotune.analysis.summarize import summarize
from autotune.analysis.traces import read_job
from autotune.reports.summary import Environment
from support.traces import EVALUATE, Plan, Rank, nccl, write_job

MIB = 2**20


def summary_of(folder):
    traces, _ = read_job([folder])
    return summarize([trace.record for trace in traces.values()], traces, Environment())


def test_ranks_leave_a_collective_together_whatever_their_clocks(tmp_path):
    write_job(tmp_path, Plan(world_size=3, layers=4, slowdown={2: 2}, clock_ms={1: 500.0}))
    summary = summary_of(tmp_path)
    [timeline] = summary.timelines
    assert timeline.aligned
    left_at = []
    for lane, rank in zip(timeline.lanes, summary.ranks, strict=True):
        parts, times = zip(*lane.parts_ms, strict=True)
        assert sum(times) == pytest.approx(rank.series_ms["step"][timeline.step], abs=0.01)
        assert ("comm_wait" in parts) == (rank.rank != 2)
        left_at.append(lane.start_ms + sum(times[: parts.index("comm_transfer") + 1]))
    assert left_at == pytest.approx([left_at[0]] * 3, abs=0.01)


def test_kernels_are_means_with_the_slowest_rank_beside_them(tmp_path):
    write_job(tmp_path, Plan(world_size=2, layers=4, slowdown={1: 2}))
    gemm = next(each for each in summary_of(tmp_path).kernels if each.name == "gemm")
    assert (gemm.calls, gemm.most_on_rank) == (9, 1)
    assert (gemm.ms, gemm.most_ms) == pytest.approx(((13 + 25) / 2, 25))


def test_an_operator_is_not_charged_for_those_that_it_calls(tmp_path):
    rank = Rank()
    for step, pause_ms in enumerate((0, 0, 30)):
        with rank.scope(f"ProfilerStep#{step}"):
            with rank.scope("outer", "cpu_op"):
                with rank.scope("middle", "cpu_op"):
                    rank.spend("inner", 4)
                    rank.now += 2
                rank.spend("inner", 4)
                rank.now += 1
            rank.now += pause_ms
    rank.write(tmp_path)
    summary = summary_of(tmp_path)
    found = [(each.name, each.calls, round(each.ms, 3)) for each in summary.operators]
    assert found == [("inner", 2, 8), ("middle", 1, 2), ("outer", 1, 1)]
    assert summary.timelines[1].step == 2, "the slowest step has a timeline of its own"


def test_memory_counts_for_the_pass_that_allocated_it(tmp_path):
    rank, held = Rank(), 100

    def change(mib, address):
        nonlocal held
        held += mib
        rank.now += 1
        rank.memory(mib * MIB, held * MIB)
        rank.events[-1]["args"]["Addr"] = address
        rank.now += 1

    with rank.scope("ProfilerStep#1"):
        change(-10, address=3)
        with rank.scope("forward"):
            rank.op("aten::linear", 1, 1)
            change(30, address=1)
        with rank.scope(EVALUATE + "AddmmBackward0", "cpu_op"):
            change(10, address=2)
            change(-30, address=1)
            change(5, address=1)
    rank.write(tmp_path)
    curve = summary_of(tmp_path).memory_curve
    assert {name: [size / MIB for size in sizes] for name, sizes in curve.bytes.items()} == {
        "activations": [0, 30, 30, 0, 0],
        "gradients": [0, 0, 10, 10, 15],
        "other": [90] * 5,
    }


def test_bandwidth_by_size_leaves_the_waiting_out(tmp_path):
    ranks = [Rank(rank, 2) for rank in range(2)]
    ranks[1].now += 50
    for ms, elements in ((1, 250), (2, 1_000_000), (2, 1_000_000)):
        nccl(ranks, ms, elements=elements)
    for rank in ranks:
        rank.event("user_annotation", "ProfilerStep#1", 0, 60)
        rank.write(tmp_path)
    [collective] = summary_of(tmp_path).ranks[0].collectives
    assert [(size.bytes, size.count) for size in collective.sizes] == [(1000, 1), (4e6, 2)]
    assert [size.bus_gb_per_s for size in collective.sizes] == pytest.approx([0.001, 2])
