import torch

from autotune.probes.fingerprint.nudging import nudge_gradients, nudge_weight


def test_opposite_nudges_lie_on_either_side_of_each_element():
    first = torch.linspace(1, 2, 500)
    up, down = (torch.nn.Parameter(first.clone()) for _ in range(2))

    nudge_weight(up, 1)
    nudge_weight(down, -1)

    assert 1e-6 < (up / first - 1).abs().max() < 5e-6
    assert ((up - first) * (down - first) <= 0).all()


def test_a_gradient_is_nudged_only_in_low_precision_and_keeps_its_zeros():
    weight = torch.nn.Parameter(torch.ones(100))
    weight.grad = torch.arange(100.0) % 2
    first = weight.grad.clone()

    nudge_gradients([weight], ["float32"], 1)
    assert torch.equal(weight.grad, first)

    nudge_gradients([weight], ["float32", "bfloat16"], 1)
    assert 1e-4 < (weight.grad - first).norm() / first.norm() < 2**-8
    assert not weight.grad[::2].any()
