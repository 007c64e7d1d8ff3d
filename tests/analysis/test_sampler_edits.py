"""Each printed edit is pasted into its script, which must then be rid of the finding."""

import pytest

from autotune.analysis.findings.sampler_edits import sharding_edit
from autotune.probes.records import SamplingRecord
from support.knobs import toy_script
from support.records import summary_of

SETUP = """
    from torch.utils.data import *
    torch.manual_seed(0)
    points = toy.Points(48)

    class Stream(IterableDataset):
        def __iter__(self):
            return (points[index] for index in range(47))

    model = DDP(toy.Network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
"""
LOOP = """
for epoch in range(100):
    {before}
    for step, batch in enumerate(train):
        toy.loss_of(model, batch).backward()
        optimizer.step()
"""


def errors(jobs, building, before=""):
    records = jobs.records(toy_script(jobs, SETUP, building, LOOP.format(before=before)))
    return [each for each in summary_of(records).findings if each.severity == "error"]


@pytest.mark.parametrize(
    ("call", "edited"),
    [
        (
            "DataLoader(toy.Points(48), 8, True,\n    drop_last=True)",
            "DataLoader(dataset, 8, drop_last=True, "
            "sampler=DistributedSampler(dataset, shuffle=True))",
        ),
        (
            "DataLoader(points, batch_sampler=BatchSampler(range(47), 4, False))",
            "DataLoader(points, batch_sampler=ShardedSampler(BatchSampler(range(47), 4, False)))",
        ),
        ("DataLoader(Stream(), batch_size=8)", "DataLoader(ShardedStream(Stream()), batch_size=8)"),
    ],
)
def test_the_edit_gives_each_rank_its_own_samples(jobs, call, edited):
    (finding,) = errors(jobs, f"train = {call}")
    assert (finding.kind, finding.config) == ("duplicate_data", {})
    lines = finding.edit.splitlines()
    assert f"train = {edited}" in lines
    before = lines.pop() if "set_epoch" in lines[-1] else ""
    assert errors(jobs, "\n".join(lines), before) == []


def test_the_edit_reaches_a_sampler_inside_a_batch_sampler(jobs):
    batches = "BatchSampler(DistributedSampler(points), 8, False)"
    building = f"train = DataLoader(points, batch_sampler={batches})"
    (finding,) = errors(jobs, building)
    comment, code = finding.edit.splitlines()
    assert "before `for step, batch in enumerate(train):`" in comment
    assert code == "train.batch_sampler.sampler.set_epoch(epoch)"
    assert errors(jobs, building, code) == []


@pytest.mark.parametrize(
    ("kind", "source", "line"),
    [
        (
            "sequential",
            "DataLoader(rows, shuffle=False)",
            "DataLoader(rows, sampler=DistributedSampler(rows, shuffle=False))",
        ),
        (
            "sampler",
            "data.DataLoader(rows, 8, None, weighted)",
            "data.DataLoader(rows, 8, None, ShardedSampler(weighted))",
        ),
        *(
            (
                "shuffled",
                unreadable,
                "DataLoader(dataset, sampler=DistributedSampler(dataset, shuffle=True), ...)",
            )
            for unreadable in ("DataLoader(rows, **options)", "make(rows)", "Data(", None)
        ),
    ],
)
def test_the_edit_keeps_what_the_script_wrote(kind, source, line):
    assert line in sharding_edit(SamplingRecord(kind, source=source), [0, 1], 2).splitlines()


def test_replicas_within_a_larger_job_are_split_by_their_group():
    edit = sharding_edit(SamplingRecord("sequential"), [0, 2], 4)
    assert "num_replicas=group.size(), rank=group.rank()" in edit
