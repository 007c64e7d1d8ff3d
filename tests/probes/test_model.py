"""What the probes see of how a script trains. This also pins `probes/private.py`."""

import pytest

from autotune.reports.markdown import to_markdown
from autotune.reports.summary_outline import summary_outline
from support.knobs import toy_script
from support.records import kinds, summary_of

BRANCHING = """
    class Branching(toy.Network):
        def forward(self, points):
            hidden = self.stem(points)
            inner = hidden if eval(SKIPS) else self.blocks(hidden)
            return self.head(hidden if IGNORES else inner), inner

    model = DDP(Branching(), find_unused_parameters=True)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step, batch in enumerate(toy.epochs(toy.loader_of(toy.Points()))):
        optimizer.zero_grad()
        toy.loss_of(lambda points: model(points)[0], batch).backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("skips", "ignores", "found"),
    [
        ("False", False, [False, False]),
        ("True", False, [True, True]),
        # After the first ten steps DDP logs only one in a hundred.
        ("(step, rank) == (13, 1)", False, [False, True]),
        ("False", True, [True, True]),
    ],
)
def test_the_search_for_unused_parameters_is_needless_only_if_no_rank_ever_had_one(
    jobs, skips, ignores, found
):
    script = toy_script(jobs, f"SKIPS, IGNORES = {skips!r}, {ignores}", BRANCHING)
    records = jobs.records(script, steps=15)
    assert [record.model.found_unused for record in records] == found
    assert ("needless_find_unused" in kinds(summary_of(records))) == (not any(found))


def test_only_collectives_that_the_script_itself_waits_for_could_overlap(jobs):
    script = toy_script(
        jobs,
        """
        class Normalising(toy.Network):
            def forward(self, points):
                dist.broadcast(torch.ones(1), 0)
                return super().forward(points)

        model = DDP(Normalising(norm=nn.BatchNorm1d))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        dist.barrier()
        for batch in toy.epochs(toy.loader_of(toy.Points())):
            loss = toy.loss_of(model, batch)
            dist.all_gather([torch.ones(1), torch.ones(1)], torch.ones(1))
            loss.backward()
            pending = dist.reduce(torch.ones(1), 0, dist.ReduceOp.SUM, None, True)
            dist.all_reduce(loss.detach())
            pending.wait()
            optimizer.step()
        """,
    )
    line = script.read_text().splitlines().index("    dist.all_reduce(loss.detach())") + 1
    expected = {"all_reduce": f"train.py:{line} dist.all_reduce(loss.detach())"}
    assert [record.blocking_calls for record in jobs.records(script)] == [expected] * 2


def test_compile_time_is_reported_apart(jobs):
    script = jobs.script(
        """
        import time, torch

        def slowly(graph, inputs):
            time.sleep(0.2)
            return graph.forward

        model = torch.compile(torch.nn.Linear(4, 4), backend=slowly)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            model(torch.ones(2, 4)).sum().backward()
            optimizer.step()
        """
    )
    (record,) = jobs.records(script, ranks=None)
    summary = summary_of([record])
    assert summary.compile_ms >= 200
    assert record.compile_ms == 0
    assert "torch.compile took" in to_markdown(summary_outline(summary, 2))


@pytest.mark.parametrize(
    ("name", "base", "found"),
    [("FrozenBatchNorm", "nn.LayerNorm", False), ("Norm", "nn.BatchNorm1d", True)],
)
def test_batch_norm_is_known_by_its_class_and_not_by_its_name(jobs, name, base, found):
    script = toy_script(
        jobs,
        f"""
        model = toy.Network(norm=type("{name}", ({base},), {{}}))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for batch in toy.epochs(toy.loader_of(toy.Points())):
            toy.loss_of(model, batch).backward()
            optimizer.step()
        """,
    )
    assert [record.model.batch_norm for record in jobs.records(script, ranks=1)] == [found]
