from datetime import timedelta

import pytest
import torch.distributed as dist

from autotune.launch.local.results import read_records
from autotune.probes.link import all_arrive
from autotune.probes.schedule import Window
from autotune.reports.markdown import to_markdown
from autotune.reports.summary_outline import summary_outline
from autotune.reports.views.communication import communication
from support.knobs import reports, toy_script
from support.profiles import profile

TRAIN = """
    model = DDP(toy.Network(), process_group=group)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in toy.epochs(toy.loader_of(toy.Points(960))):
        toy.loss_of(model, batch).backward()
        optimizer.step()
"""


def test_a_profile_times_the_link_and_keeps_it_out_of_all_else(jobs):
    summary, _ = profile(jobs, toy_script(jobs, "group = None", TRAIN))
    link, rank = summary.link, summary.ranks[0]
    assert (summary.network.backend, summary.network.hosts, link.group_size) == ("gloo", 1, 2)
    assert [point.bytes for point in link.points] == [
        4096 << 2 * n for n in range(len(link.points))
    ]
    assert min(link.achieved_bus_gb_per_s, link.possible_bus_gb_per_s, link.peak_bus_gb_per_s) > 0
    gradient_bytes = sum(summary.setup.gradient_sizes_bytes)
    assert [(each.count, each.bytes) for each in rank.collectives] == [(1, gradient_bytes)]
    assert rank.memory.peak_bytes < 1 << 20
    assert "their sizes allow" in to_markdown(summary_outline(summary, 2))
    assert "the idle link" in repr(communication(summary))
    assert summary.compile_ms == 0


def test_each_group_of_replicas_times_its_own_link(jobs):
    groups = "group = [dist.new_group(ranks) for ranks in ([0], [1, 2])][rank > 0]"
    records = jobs.records(toy_script(jobs, groups, TRAIN), ranks=3, steps=1, traced_steps=1)
    assert [record.network.ranks for record in records] == [[0], [1, 2], [1, 2]]
    assert records[0].link == [] != records[1].link == records[2].link


def test_a_run_without_a_trace_does_not(jobs):
    window = Window(warmup=1, steps=1, traced_steps=0)
    outcome = jobs.launch(toy_script(jobs, "group = None", TRAIN), window=window)
    assert [record.link for record in read_records(outcome.folder)] == [[], []]


def test_a_link_that_cannot_be_timed_costs_only_a_note(jobs):
    # The script's group has connected by then, and ours cannot.
    broken = "import os\ngroup = None\nos.environ['GLOO_SOCKET_IFNAME'] = 'absent0'"
    summary, _ = profile(jobs, toy_script(jobs, broken, TRAIN))
    assert summary.link is None
    assert summary.ranks[0].collectives
    assert any("speed was not measured" in note for note in summary.notes)


def test_a_rank_that_comes_too_late_is_told_so():
    store, patience = dist.HashStore(), timedelta(milliseconds=1)
    assert [all_arrive(store, 2, patience) for _ in range(2)] == [False, False]
    assert all_arrive(dist.HashStore(), 1, patience)


MEASURE = """
    from autotune.remedies.link import bucket_cap_for, measure_link
    network = toy.Network()
    before = toy.collectives(), torch.get_rng_state().tolist()
    brief = measure_link(toy.DEVICE, seconds=1e-9)
    timings = measure_link(toy.DEVICE, seconds=600, largest_bytes=(64 << 10) * (rank + 1) ** 2)
    toy.report(
        sizes=[[each.bytes for each in run] for run in (brief, timings)],
        ms=[each.ms for each in timings],
        cap=bucket_cap_for(network, timings, backward_ms=1),
        untouched=before == (toy.collectives(), torch.get_rng_state().tolist()),
        next_group=dist.new_group().group_name,
    )
"""


def test_a_script_can_measure_its_link_within_bounds_and_unnoticed(jobs):
    first, second = reports(jobs, toy_script(jobs, MEASURE))
    assert first == second
    assert first["sizes"] == [[4096], [4096, 16384, 65536]]
    assert (first["untouched"], first["next_group"], first["cap"]) == (True, "1", 25)


@pytest.mark.gpu
def test_over_nccl(jobs, monkeypatch):
    monkeypatch.setenv("TOY_DEVICE", "cuda:0")
    monkeypatch.setenv("TOY_BACKEND", "nccl")
    (seen,) = reports(jobs, toy_script(jobs, MEASURE), ranks=1)
    assert seen["sizes"][1] == [4096, 16384, 65536]
