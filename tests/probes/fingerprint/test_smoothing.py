import contextlib
import itertools

import pytest
import torch
from torch import nn
from torch.nn import functional

from autotune.probes.fingerprint import smoothing
from autotune.probes.runtime.sources import new_runtime

VALUES = torch.linspace(-8, 8, 32).view(1, 2, 4, 4)


@pytest.fixture
def smoothed(monkeypatch):
    monkeypatch.setattr(smoothing, "in_model", lambda runtime: True)
    with contextlib.closing(new_runtime()) as runtime:
        smoothing.smooth(runtime)
        torch.optim.SGD([nn.Parameter(torch.zeros(1))], lr=1)
        yield


def activations(inplace):
    kinds = nn.ReLU, nn.ReLU6, nn.SiLU, nn.Hardswish, nn.Mish, nn.LeakyReLU, nn.Hardtanh
    return [kind(inplace=inplace) for kind in kinds] + [nn.LeakyReLU(0.02, inplace)]


@pytest.mark.parametrize("inplace", [False, True])
def test_no_gradient_jumps_at_zero_and_the_input_changes_only_in_place(smoothed, inplace):
    for activation in activations(inplace):
        leaf = torch.tensor([-1e-3, 1e-3, -2.0], requires_grad=True)
        input = leaf.clone()
        output = activation(input)
        output.sum().backward()

        assert leaf.grad[:2].tolist() == pytest.approx([1, 1], abs=1e-3)
        assert torch.equal(input, output if inplace else leaf)


@pytest.mark.parametrize(
    "layer", [nn.SiLU(), nn.SiLU(True), nn.LeakyReLU(), nn.MaxPool2d(2)], ids=str
)
def test_an_output_may_be_changed_in_place_where_torch_allows_it(smoothed, layer):
    leaf = VALUES.clone().requires_grad_()
    layer(leaf.clone()).add_(1).sum().backward()

    assert (leaf.grad > 0).all()


def test_different_functions_stay_different(smoothed):
    for first, second in itertools.combinations(activations(False), 2):
        assert not torch.allclose(first(VALUES), second(VALUES), rtol=1e-3), (first, second)
    assert not torch.allclose(nn.MaxPool2d(2)(VALUES), nn.AvgPool2d(2)(VALUES))


def test_spellings_of_one_function_stay_alike(smoothed):
    spellings = [
        (nn.ReLU(), torch.relu, functional.relu, torch.Tensor.relu, lambda x: x.clone().relu_()),
        (nn.ReLU6(), functional.relu6, lambda x: functional.hardtanh(x, max_val=6, min_val=0)),
        (nn.LeakyReLU(), functional.leaky_relu),
        (nn.MaxPool2d(2), lambda x: functional.max_pool2d(x, 2)),
    ]
    for first, *others in spellings:
        assert all(torch.equal(first(VALUES), other(VALUES)) for other in others), first


def test_shapes_indices_and_integers_are_kept(smoothed):
    assert nn.MaxPool2d(3, 2, 1, ceil_mode=True)(VALUES).shape == (1, 2, 3, 3)
    assert nn.MaxPool2d(4, return_indices=True)(VALUES)[1].flatten().tolist() == [15, 15]
    assert torch.relu(torch.tensor([-1, 1])).tolist() == [0, 1]


def test_a_compiled_model_is_smoothed_too_in_one_graph(smoothed):
    model = nn.Sequential(*activations(False), nn.MaxPool2d(2))
    compiled = torch.compile(model, backend="aot_eager", fullgraph=True)

    assert torch.allclose(compiled(VALUES), model(VALUES))
    torch.compiler.reset()
