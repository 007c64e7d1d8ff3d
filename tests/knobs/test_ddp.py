from autotune.knobs.ddp.knob import bucket_layout
from support.knobs import reports, same_weights, toy_script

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
