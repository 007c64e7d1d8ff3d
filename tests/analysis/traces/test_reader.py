from collections import Counter

import pytest

from autotune.analysis.traces import read_trace
from autotune.probes.records import CENSUS_ANNOTATION, GRADIENT_SYNC
from support.traces import EVALUATE, GLOO, LOADER, Plan, Rank, simulate, write


def parts(step):
    found = Counter()
    for span in step.spans:
        found[span.phase] += span.ms
    return found


def read_plan(folder, rank=0, **plan):
    return read_trace(simulate(Plan(**plan))[rank].write(folder))


def test_device_work_belongs_to_the_step_and_phase_that_launched_it(tmp_path):
    # The host has launched all four steps before the device has finished the first.
    trace = read_plan(tmp_path)
    assert (trace.record.device, trace.record.device_name) == ("cuda:0", "Test GPU")
    assert trace.step_numbers == [5, 6, 7, 8]
    for step in trace.record.steps[1:]:
        assert +parts(step) == pytest.approx({"forward": 8, "backward": 16, "optimizer": 1})
        assert sum(span.host_ms for span in step.spans) == pytest.approx(0.865)
    assert trace.totals.compute_ms == pytest.approx(100)


def test_loading_behind_queued_kernels_is_no_stall(tmp_path):
    assert parts(read_plan(tmp_path, data_ms={0: 20}).record.steps[-1])["data"] == 0
    # The host's 40.855 ms a step leave the device's 25 ms this far behind.
    stalled = read_plan(tmp_path, data_ms={0: 40})
    assert parts(stalled.record.steps[-1])["data"] == pytest.approx(15.8, abs=0.1)


def test_work_launched_before_the_trace_is_in_no_step(tmp_path):
    rank = Rank()
    rank.event("kernel", "earlier", 0, 30, 7, correlation=1)
    rank.device_free = 30
    with rank.scope("ProfilerStep#1"):
        rank.op("aten::mm", 0.1, 5)
        rank.now += 0.1
    trace = read_trace(rank.write(tmp_path))
    assert (trace.totals.compute_ms, trace.record.steps[0].ms) == pytest.approx((35, 5))


def test_each_backward_pass_has_one_gradient_sync(tmp_path):
    trace = read_plan(tmp_path, world_size=2, bucket_ms=3, micro_batches=2)
    step = trace.record.steps[-1]
    comm = [(span.label, span.group, span.ms) for span in step.spans if span.phase == "comm"]
    sync = (GRADIENT_SYNC, "0", pytest.approx(3))
    assert comm == [sync, ("all_reduce", "0", pytest.approx(0)), sync]
    assert (step.micro_batches, len(trace.calls[-1])) == (2, 4)
    assert (trace.totals.comm_ms, trace.totals.comm_exposed_ms) == pytest.approx((48, 24))


def test_without_markers_steps_run_between_updates(tmp_path):
    trace = read_plan(tmp_path, markers=False)
    assert [step.ms for step in trace.record.steps] == pytest.approx([25] * 3)
    assert "no step markers" in trace.record.notes[0]


def test_without_markers_or_updates_the_trace_is_one_step(tmp_path):
    rank = Rank()
    for _ in range(3):
        rank.op("aten::mm", 1, 4)
    trace = read_trace(rank.write(tmp_path))
    assert [step.ms for step in trace.record.steps] == pytest.approx([13])
    assert "one step" in trace.record.notes[0]


def test_markers_around_micro_batches_are_joined_into_updates(tmp_path):
    rank = Rank()
    for number in range(2, 12):
        with rank.scope(f"ProfilerStep#{number}"):
            rank.spend("aten::mm", 4)
            rank.spend(EVALUATE + "MmBackward0", 6)
            if number % 3 == 0:
                rank.spend("Optimizer.step#SGD.step", 1, "user_annotation")
    trace = read_trace(rank.write(tmp_path))
    assert [(step.ms, step.micro_batches) for step in trace.record.steps] == [
        (pytest.approx(31), 3)
    ] * 2


def test_an_update_that_encloses_its_closure(tmp_path):
    rank = Rank()
    with rank.scope("ProfilerStep#0"), rank.scope("Optimizer.step#Adam.step"):
        rank.spend("aten::mm", 3)
        rank.spend(EVALUATE + "MmBackward0", 5)
        rank.spend("aten::add_", 2)
    step = read_trace(rank.write(tmp_path)).record.steps[0]
    assert parts(step) == pytest.approx({"forward": 3, "backward": 5, "optimizer": 2})


def test_a_loader_on_another_thread_stalls_nobody(tmp_path):
    rank = Rank()
    rank.event("user_annotation", LOADER, 1, 5, thread=999)
    with rank.scope("ProfilerStep#0"):
        rank.spend("aten::mm", 10)
    assert "data" not in parts(read_trace(rank.write(tmp_path)).record.steps[0])


def test_gloo_is_exposed_only_while_the_thread_waits(tmp_path):
    rank = Rank(0, 2, backend="gloo")
    shape = {"Input Dims": [[10, 100]], "Input type": ["c10::Half"]}
    with rank.scope("ProfilerStep#0"):
        rank.spend("c10d::allreduce_", 1, **{"Input Dims": [[[10, 100]], []]})
        rank.event("user_annotation", "gloo:all_reduce", rank.now, 20, GLOO, **shape)
        rank.spend("aten::mm", 4)
        rank.now += 3
        rank.spend("aten::mm", 4)
        rank.spend("_c10d_functional::wait_tensor", 9.5)
        rank.spend("aten::mm", 1)
    trace = read_trace(rank.write(tmp_path))
    totals = trace.totals
    assert (totals.compute_ms, totals.comm_ms, totals.comm_exposed_ms) == pytest.approx((9, 20, 9))
    assert [(call.name, call.bytes) for call in trace.calls[0]] == [("all_reduce", 2000)]
    assert trace.record.steps[0].ms == pytest.approx(22.5)


def test_nccl_time_is_not_observed_without_the_device(tmp_path):
    rank = Rank(0, 2)
    with rank.scope("ProfilerStep#0"), rank.scope("nccl:all_reduce"):
        rank.spend("aten::mm", 1)
    trace = read_trace(rank.write(tmp_path))
    assert (trace.totals.comm_ms, trace.totals.comm_exposed_ms) == (None, None)
    assert "NCCL" in trace.record.notes[0]


def test_only_the_busiest_gpu_of_a_process_is_read(tmp_path):
    document = simulate(Plan(world_size=2))[0].document()
    stray = {"cat": "kernel", "name": "ncclKernel_Broadcast", "ts": 1e12, "dur": 9}
    document["traceEvents"].append(stray | {"args": {"device": 3}})
    trace = read_trace(write(tmp_path / "trace.json", document))
    assert {call.name for calls in trace.calls for call in calls} == {"all_reduce"}
    assert "2 GPUs" in trace.record.notes[0]


def test_device_memory(tmp_path):
    rank = Rank()
    with rank.scope("ProfilerStep#0"):
        rank.op("aten::mm", 1, 1)
        with rank.scope(EVALUATE + "MmBackward0", "cpu_op"):
            rank.memory(400, 900)
            rank.now += 1
        rank.memory(-300, 600)
        rank.memory(5000, 5000, device_type=0)
        rank.now += 1
    trace = read_trace(rank.write(tmp_path))
    memory = trace.record.memory
    assert (memory.peak_bytes, memory.reserved_bytes, memory.capacity_bytes) == (900, 1800, 2**34)
    assert (trace.peak_phase, trace.record.steps[0].device_bytes) == ("backward", 600)


@pytest.mark.parametrize("census", [True, False])
def test_a_live_trace(tmp_path, census):
    rank = Rank(backend="gloo")
    for number in range(3):
        with rank.scope(f"ProfilerStep#{number}"):
            with rank.scope("autotune::optimizer"):
                rank.spend("aten::add", 1)
                with rank.scope("autotune::forward"):
                    rank.memory(10 + number, 0, device_type=0)
                    rank.spend("aten::mm", 2)
            rank.now += 1
            rank.memory(-number - 1, 0, device_type=0)
            if number == 0 and census:
                rank.spend(CENSUS_ANNOTATION, 0.5, "user_annotation")
            rank.now += 1
    rank.spend("ProfilerStep#3", 0.1, "user_annotation")
    trace = read_trace(rank.write(tmp_path))
    assert parts(trace.record.steps[-1]) == pytest.approx(
        {"forward": 2, "optimizer": 1, "other": 2}
    )
    if census:
        assert trace.step_numbers == [1, 2]
        deltas = [(11, "forward"), (-2, "other"), (12, "forward"), (-3, "other")]
        assert (trace.memory_deltas, trace.memory_step_ends) == (deltas, [0, 2, 4])
    else:
        assert (trace.step_numbers, trace.memory_deltas) == ([0, 1, 2], [])
