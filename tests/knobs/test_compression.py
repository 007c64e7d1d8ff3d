import pytest

from support.knobs import declined, reports, toy_script

WRAP = """
    network = toy.Network()
    model = DDP(network, bucket_cap_mb=0.002)
"""
TRAIN = """
    import pickle
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for batch in toy.loader_of(toy.Points()):
        optimizer.zero_grad()
        toy.loss_of(model, batch).backward()
        optimizer.step()
    gradient = network.blocks[0].linear.weight.grad
    fits = [name for name in ("bfloat16", "float16") if gradient.equal(
        gradient.to(getattr(torch, name)).float()
    )]
    order = torch.linalg.matrix_rank(gradient, rtol=1e-4).item()
    toy.report(network, fits=fits, order=order, needs_us=b"autotune" in pickle.dumps(model))
"""


@pytest.mark.parametrize(
    ("value", "fits", "low_rank"),
    [
        ("bf16", "bfloat16", False),
        pytest.param("fp16", "float16", False, marks=pytest.mark.slow),
        ("powersgd", None, True),
    ],
)
def test_gradients_arrive_compressed_and_alike_on_all_ranks(jobs, value, fits, low_rank):
    script = toy_script(jobs, WRAP, TRAIN)
    first, second = reports(jobs, script, config={"gradient_compression": value})
    assert next(iter(first["fits"]), None) == fits
    assert (first["order"] <= 4) == low_rank
    assert first["weights"] == second["weights"]
    assert not first["needs_us"]


@pytest.mark.slow
def test_a_script_with_its_own_hook_is_declined(jobs):
    own = """
        from torch.distributed.algorithms.ddp_comm_hooks import default_hooks
        model.register_comm_hook(None, default_hooks.fp16_compress_hook)
    """
    script = toy_script(jobs, WRAP, own, TRAIN)
    assert "own communication hook" in declined(
        jobs, script, config={"gradient_compression": "bf16"}
    )
