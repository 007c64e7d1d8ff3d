"""The importable forms of the compute keys and of `align_gc`."""

import copy
import gc
import random
import weakref

import pytest
import torch
from torch import nn

from autotune.remedies.compiled import compile_training
from autotune.remedies.fused import fuse_optimizer
from autotune.remedies.garbage import AlignedGc
from autotune.remedies.layout import channels_last, in_default_layout
from autotune.remedies.recompute import checkpoint_blocks


def network():
    torch.manual_seed(0)
    blocks = ([nn.Conv2d(3, 3, 2, bias=False), nn.BatchNorm2d(3), nn.Tanh()] for _ in range(2))
    return nn.Sequential(*(nn.Sequential(*layers) for layers in blocks))


def train(model, optimizer):
    torch.manual_seed(1)
    for _ in range(2):
        optimizer.zero_grad()
        model(torch.randn(4, 3, 5, 5)).square().mean().backward()
        optimizer.step()
    return model.state_dict()


def test_fusing_outlasts_a_plain_checkpoint_in_another_layout():
    plain = network()
    train(plain, first := torch.optim.AdamW(plain.parameters(), lr=0.01))
    tuned = channels_last(copy.deepcopy(plain))
    second = fuse_optimizer(torch.optim.AdamW(tuned.parameters()))
    second.load_state_dict(copy.deepcopy(first.state_dict()))

    torch.testing.assert_close(train(tuned, second), train(plain, first), atol=1e-4, rtol=0)

    assert second.param_groups[0]["fused"]
    assert tuned(torch.ones(2, 3, 5, 5)).is_contiguous(memory_format=torch.channels_last)
    assert not second.state_dict()["state"][0]["exp_avg"].is_contiguous()
    assert in_default_layout(second.state_dict())["state"][0]["exp_avg"].is_contiguous()
    weights = in_default_layout(tuned.state_dict())
    assert weights["0.0.weight"].is_contiguous()
    assert weights._metadata == plain.state_dict()._metadata


def test_recomputed_blocks_train_alike_and_a_copy_trains_itself():
    plain = network()
    plain[0].append(nn.Dropout())
    original = checkpoint_blocks(copy.deepcopy(plain))
    tuned, calls = copy.deepcopy(original), []
    tuned[0][0].register_forward_hook(lambda *_: calls.append(1))

    found, expected = (train(m, torch.optim.SGD(m.parameters(), 0.1)) for m in (tuned, plain))

    torch.testing.assert_close(found, expected)
    assert len(calls) == 4
    assert original[0][1].num_batches_tracked == 0


def test_what_does_not_apply_raises():
    layer = nn.Linear(2, 2)
    with pytest.raises(ValueError, match="neither torch's Adam"):
        fuse_optimizer(torch.optim.SGD(layer.parameters()))
    with pytest.raises(ValueError, match="no 2-D convolution"):
        channels_last(layer)
    with pytest.raises(ValueError, match="no block"):
        checkpoint_blocks(layer)
    model = checkpoint_blocks(network())
    model[0][0].register_forward_hook(lambda layer, inputs, output: output * random.random())
    with pytest.raises(ValueError, match="draws from `random`"):
        model(torch.ones(2, 3, 5, 5))


@pytest.mark.slow
def test_only_calls_with_gradients_are_compiled():
    graphs = []

    def backend(graph, inputs):
        graphs.append(graph)
        return graph.forward

    plain, tuned, inputs = network(), compile_training(network()), torch.randn(2, 3, 5, 5)
    with torch.compiler.set_stance(force_backend=backend):
        with torch.no_grad():
            torch.testing.assert_close(tuned(inputs), plain(inputs))
        assert not graphs
        torch.testing.assert_close(tuned(inputs), plain(inputs))
    assert graphs
    torch.testing.assert_close(tuned.state_dict(), plain.state_dict())


def test_old_cycles_are_collected_at_fixed_updates_until_it_is_closed():
    class Cycle:
        def __init__(self):
            self.itself = self

    before, alive = gc.get_threshold(), []
    kept = [Cycle()]
    cycle = weakref.ref(kept[0])
    with AlignedGc(every=3) as collector:
        for update in range(1, 6):
            collector.step()
            if update == 2:
                kept.clear()
            alive.append(cycle() is not None)
        assert gc.get_threshold() != before
    assert alive == [True, True, True, True, False]
    assert (gc.get_threshold(), gc.get_freeze_count()) == (before, 0)
