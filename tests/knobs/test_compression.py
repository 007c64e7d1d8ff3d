import math

import pytest

from support.knobs import declined, reports, same_weights, toy_script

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


def with_outlier(jobs, size):
    return toy_script(
        jobs,
        WRAP,
        f"""
        optimizer, skipped = torch.optim.SGD(model.parameters(), 0.1), []
        for step, batch in enumerate(toy.loader_of(toy.Points(128))):
            optimizer.zero_grad()
            (toy.loss_of(model, batch) * ({size} if (rank, step) == (1, 4) else 1)).backward()
            if nn.utils.clip_grad_norm_(model.parameters(), 1.0).isfinite():
                optimizer.step()
            else:
                skipped.append(step)
        toy.report(network, skipped=skipped)
        """,
    )


def test_an_outlier_that_clipping_absorbs_does_not_overflow_in_fp16(jobs):
    script = with_outlier(jobs, "1e9")
    plain = reports(jobs, script)[0]
    first, second = reports(jobs, script, config={"gradient_compression": "fp16"})
    assert first["skipped"] == []
    assert first["weights"] == second["weights"] == same_weights(plain, within=1e-3)


@pytest.mark.parametrize("value", ["fp16", "powersgd"])
def test_a_true_overflow_is_seen_on_all_ranks_and_in_that_update_only(jobs, value):
    script = with_outlier(jobs, "torch.inf")
    first, second = reports(jobs, script, config={"gradient_compression": value})
    assert first["skipped"] == second["skipped"] == [4]
    assert first["weights"] == second["weights"]
    assert all(map(math.isfinite, first["weights"]))
