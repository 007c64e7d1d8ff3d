import pytest

from autotune.knobs.ddp.knob import bucket_layout
from support.knobs import declined, reports, same_weights, toy_script

TRAIN = """
    network = toy.Network(width=64)
    model = DDP(network)
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    batches = toy.epochs(toy.loader_of(toy.Points()))
    for step in range(5):
        before = toy.collectives()
        optimizer.zero_grad()
        toy.loss_of(model, next(batches)).backward()
        optimizer.step()
    toy.report(
        network,
        buckets=toy.collectives() - before,
        sizes=[p.nbytes for p in network.parameters()],
        storages=len({p.grad.untyped_storage().data_ptr() for p in network.parameters()}),
        static=model.static_graph,
    )
"""


def test_bucket_size_and_views_change_the_buckets_and_not_the_weights(jobs):
    script = toy_script(jobs, TRAIN)
    plain = reports(jobs, script)[0]
    config = {"bucket_cap_mb": 0.01, "gradient_as_bucket_view": True, "static_graph": True}
    tuned = reports(jobs, script, config=config)[0]
    assert (plain["buckets"], plain["storages"], plain["static"]) == (1, 12, False)
    assert (tuned["buckets"], tuned["storages"], tuned["static"]) == (3, 3, True)
    assert len(bucket_layout(plain["sizes"], 0.01)) == 3
    assert tuned["weights"] == same_weights(plain, within=0)


@pytest.mark.parametrize(
    "update",
    [
        "backward(); optimizer.step()",
        "optimizer.step(backward)",
        "other.step(); backward(); optimizer.step()",
    ],
)
def test_a_static_graph_is_declined_where_the_loss_bypasses_the_output(jobs, update):
    script = toy_script(
        jobs,
        f"""
        class Network(toy.Network):
            def forward(self, points):
                output = super().forward(points)
                self.loss = output.square().mean()
                return output

        model = DDP(Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        other = torch.optim.SGD(nn.Linear(2, 2).parameters())
        model(torch.randn(4, toy.FEATURES))
        backward = lambda: model.module.loss.backward()
        {update}
        """,
    )
    assert "would never sync" in declined(jobs, script, config={"static_graph": True})


@pytest.mark.parametrize(
    ("config", "finds_unused"),
    [
        ({"static_graph": True}, False),
        ({"static_graph": True}, True),
        ({"sharding": "zero3"}, False),
        pytest.param({"sharding": "zero2"}, False, marks=pytest.mark.slow),
    ],
)
def test_one_rank_may_evaluate_through_a_wrapper_that_broadcasts_buffers(
    jobs, config, finds_unused
):
    script = toy_script(
        jobs,
        f"""
        network = toy.Network(norm=nn.BatchNorm1d)
        model = DDP(network, find_unused_parameters={finds_unused})
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches, seen = toy.epochs(toy.loader_of(toy.Points())), []
        for step in range(5):
            # Before the second step, plain DDP would take it amiss too.
            if rank == 0 and step != 1:
                with torch.no_grad():
                    seen.append(model.eval()(torch.ones(2, toy.FEATURES)).sum().item())
            optimizer.zero_grad()
            toy.loss_of(model.train(), next(batches)).backward()
            optimizer.step()
        toy.report(network, seen=seen)
        """,
    )
    plain, tuned = (reports(jobs, script, config=each)[0] for each in ({}, config))
    assert tuned["weights"] == same_weights(plain)
    assert tuned["seen"] == pytest.approx(plain["seen"], abs=1e-5)


@pytest.mark.parametrize("finds_unused", [False, True])
def test_a_static_graph_ignores_old_gradients_and_one_ranks_own_optimizer(jobs, finds_unused):
    script = toy_script(
        jobs,
        f"""
        network, probe = toy.Network(), nn.Linear(toy.CLASSES, 1)
        network(torch.ones(2, toy.FEATURES)).sum().backward()
        model = DDP(network, find_unused_parameters={finds_unused})
        optimizer, own = (torch.optim.SGD(each.parameters(), 0.1) for each in (model, probe))
        for step in range(4):
            output = model(torch.randn(4, toy.FEATURES))
            if rank == 0:
                probe(output.detach()).sum().backward()
                own.step()
            optimizer.zero_grad()
            output.square().mean().backward()
            optimizer.step()
            dist.all_reduce(output.detach())
        toy.report(network)
        """,
    )
    plain, tuned = (reports(jobs, script, config=c)[0] for c in ({}, {"static_graph": True}))
    assert tuned["weights"] == same_weights(plain)
