import pytest

from autotune.knobs import KNOBS
from autotune.probes.records import LinkTiming, NetworkRecord, Span
from autotune.remedies.buckets import all_reduce_ms, exposed_ms
from support.records import MIB, job, kinds, summary_of


def on_gpus(backend="gloo", gpus=("a", "b"), **options):
    records = job(host_ms={}, **options)
    for record, gpu in zip(records, gpus, strict=True):
        record.network = NetworkRecord(backend, [0, 1], gpu, has_nccl=True)
    return summary_of(records)


def test_gloo_under_cuda_tensors_is_the_one_cause_of_slow_transfers():
    summary = on_gpus(transfer_ms=160)
    (finding,) = summary.findings
    assert (finding.kind, finding.config) == ("slow_backend", {"backend": "nccl"})
    assert (finding.cost_ms, finding.predicted_speedup) == (pytest.approx(160), None)
    assert KNOBS["backend"].candidates(summary) == ["nccl"]


@pytest.mark.parametrize("options", [{"backend": "nccl"}, {"gpus": ("a", "a")}])
def test_but_not_where_nccl_is_in_use_or_cannot_be(options):
    assert kinds(on_gpus(**options)) == []
    assert kinds(on_gpus(transfer_ms=160, **options)) == ["communication_bound"]
    assert KNOBS["backend"].candidates(on_gpus(**options)) == []


def with_all_reduce(ms, blocking=True):
    records = job()
    for record in records:
        record.blocking_calls = {"all_reduce": "train.py:9 all_reduce(x)"} if blocking else {}
        for step in record.steps:
            step.spans.append(Span("comm", ms, None, "all_reduce", "0"))
    return summary_of(records)


def test_a_blocking_collective_is_reported_once_and_only_where_overlap_would_mend_it():
    (finding,) = with_all_reduce(60).findings
    assert (finding.kind, finding.cost_ms) == ("blocking_collective", pytest.approx(60))
    assert "train.py:9" in finding.message
    assert kinds(with_all_reduce(3)) == []
    assert kinds(with_all_reduce(60, blocking=False)) == ["communication_bound"]
    assert kinds(with_all_reduce(400)) == ["communication_bound"]


def link(latency_ms, ms_per_mib, cpu_share=0.0):
    sizes = [4096 << 2 * power for power in range(6)]
    return [LinkTiming(size, latency_ms + ms_per_mib * size / MIB, cpu_share) for size in sizes]


def with_buckets(buckets, timings, transfer_ms, cpus=16):
    records = job(transfer_ms=transfer_ms)
    for record in records:
        record.network, record.link, record.cpus = NetworkRecord("gloo", [0, 1]), timings, cpus
        record.model.gradient_sizes_bytes = [MIB // 4] * 80
        record.model.bucket_sizes_bytes = buckets
    return summary_of(records)


def test_times_between_and_beyond_the_measured_sizes():
    timings = link(1, 2)
    assert all_reduce_ms(timings, 2 * MIB) == pytest.approx(5)
    assert all_reduce_ms(timings, 8 * MIB) == pytest.approx(18)
    assert all_reduce_ms(timings, 4) == timings[0].ms
    # The first bucket moves from 5 to 8 ms, and the second from 10 to 13.
    assert exposed_ms([MIB, MIB], timings, 10, shares_cores=False) == pytest.approx(3)


def test_one_large_bucket_on_a_slow_link_is_split():
    summary = with_buckets([20 * MIB], link(0.1, 2.5), transfer_ms=50)
    (finding,) = summary.findings
    assert (finding.kind, finding.config) == ("communication_bound", {"bucket_cap_mb": 1})
    # Each MiB takes 2.6 ms and comes every 2.5, so 4.5 ms are left.
    assert summary.link.bucket_gain_ms == pytest.approx(50 - 4.5, abs=0.5)
    assert finding.predicted_speedup == pytest.approx(139 / 93.5, rel=0.01)
    assert KNOBS["bucket_cap_mb"].candidates(summary)[0] == 1


def test_many_small_buckets_on_a_link_with_latency_are_merged():
    (finding,) = with_buckets([MIB // 4] * 80, link(2, 0.1), transfer_ms=112).findings
    assert finding.config["bucket_cap_mb"] >= 1


def test_nothing_is_hidden_where_transfers_take_the_only_cores():
    summary = with_buckets([20 * MIB], link(0.1, 2.5, cpu_share=1), transfer_ms=50, cpus=2)
    assert summary.link.bucket_cap_mb is None


def test_a_healthy_job_gets_no_finding_from_its_link():
    assert kinds(with_buckets([20 * MIB], link(0.1, 0.1), transfer_ms=2)) == []


def with_gradients(size, timings):
    records = job(transfer_ms=60)
    for record in records:
        record.network, record.link = NetworkRecord("gloo", [0, 1]), timings
        record.model.gradient_sizes_bytes = [size]
    return summary_of(records)


@pytest.mark.parametrize(
    ("size", "timings", "saved_ms"),
    [
        (MIB, link(0, 60), 30),
        (MIB, link(20, 40), 20),
        (MIB, link(55, 5), 0),
        (MIB, [], 30),
        (16 << 10, [], 0),
    ],
)
def test_compression_saves_the_time_of_bytes_and_no_latency(size, timings, saved_ms):
    (finding,) = with_gradients(size, timings).findings
    assert finding.config == ({"gradient_compression": "bf16"} if saved_ms else {})
    assert finding.predicted_speedup == pytest.approx(149 / (149 - (saved_ms or 60)))


@pytest.mark.parametrize(("size", "gain"), [(MIB, 30 / 149), (16 << 10, 0)])
def test_a_search_expects_nothing_of_compressing_few_gradients(size, gain):
    summary = with_gradients(size, [])
    assert KNOBS["gradient_compression"].gain("bf16", summary) == pytest.approx(gain)
