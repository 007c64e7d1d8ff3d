"""One GPU: a single NCCL rank, or two gloo ranks that share it."""

import pytest

from support.knobs import CLASSIFIER, reports, same_weights, toy_script

pytestmark = pytest.mark.gpu

EXACT = {
    "num_workers": 2,
    "pin_memory": True,
    "bucket_cap_mb": 0.002,
    "gradient_as_bucket_view": True,
    "defer_gradient_sync": True,
    "accumulation_steps": 4,
}
LOSSY = [
    ({"precision": "tf32", "gradient_compression": "fp16"}, "torch.float32"),
    ({"precision": "bf16", "gradient_compression": "bf16"}, "torch.bfloat16"),
    ({"precision": "fp16", "defer_gradient_sync": True}, "torch.float16"),
]


@pytest.mark.parametrize(("backend", "ranks"), [("nccl", 1), ("gloo", 2)])
def test_knobs_on_a_gpu(jobs, monkeypatch, backend, ranks):
    monkeypatch.setenv("TOY_DEVICE", "cuda:0")
    monkeypatch.setenv("TOY_BACKEND", backend)

    def run(config):
        return reports(jobs, CLASSIFIER, ranks=ranks, config=config)[0]

    plain, exact = run({}), run(EXACT)
    assert (exact["workers"], exact["rows"]) == (2, 4)
    assert exact["weights"] == same_weights(plain)
    for config, dtype in LOSSY:
        lossy = run(config)
        assert lossy["dtype"] == dtype
        assert lossy["weights"] == same_weights(plain, within=5e-3)
    powersgd = run({"gradient_compression": "powersgd", "bucket_cap_mb": 0.002})
    assert powersgd["weights"] != plain["weights"]
    assert powersgd["weights"] == same_weights(plain, within=0.2)


def test_bf16_loses_none_of_a_recurrent_layers_small_gradients(jobs):
    script = toy_script(
        jobs,
        """
        network = nn.LSTM(8, 8).cuda()
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        (1e-10 * network(torch.ones(3, 2, 8, device="cuda"))[0].sum()).backward()
        assert network.weight_ih_l0.grad.any()
        optimizer.step()
        toy.report(network)
        """,
    )
    assert reports(jobs, script, ranks=1, config={"precision": "bf16"})
