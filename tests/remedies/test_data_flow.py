"""Which layers count as feed-forward pairs."""

import pytest
import torch
from torch import nn
from torch.nn import functional as F

from autotune.probes.feed_forward import shaped_as_pairs
from autotune.remedies.tensor_parallel import find_pairs


class Block(nn.Module):
    """Its names say the opposite of what its layers do."""

    def __init__(self, run):
        super().__init__()
        self.down, self.up, self.run = nn.Linear(4, 8), nn.Linear(8, 4), run

    def forward(self, x):
        return self.run(self.down, self.up, x)


class Doubled(torch.autograd.Function):
    @staticmethod
    def forward(context, hidden):
        return hidden * 2


@pytest.mark.parametrize(
    "between",
    [
        lambda h: h,
        lambda h: F.relu(h, inplace=True).square(),
        lambda h: (1 - h.sigmoid()) * h / h.size(-1),
        lambda h: F.gelu(h.float()).to(h.dtype),
    ],
)
def test_elementwise_functions_leave_a_pair(between):
    block = Block(lambda widen, narrow, x: narrow(between(widen(x))))
    assert find_pairs(block, torch.ones(2, 4)) == {"down": block.down, "up": block.up}


@pytest.mark.parametrize(
    ("run", "reason"),
    [
        (lambda widen, narrow, x: narrow(F.layer_norm(widen(x), (8,))), "`layer_norm`"),
        (lambda widen, narrow, x: narrow(widen(x) * torch.arange(8)), "`mul`"),
        (lambda widen, narrow, x: narrow((h := widen(x)) / h), "div`"),
        (lambda widen, narrow, x: narrow(Doubled.apply(widen(x))), "`mul`"),
        (lambda widen, narrow, x: narrow(h := widen(x)) + h.sum(), "`sum`"),
        (lambda widen, narrow, x: (narrow(h := widen(x)), h), "is returned"),
        (lambda widen, narrow, x: widen(narrow(x.repeat(1, 2))).relu()[0], "`getitem`"),
        (lambda widen, narrow, x: narrow(widen(x)) + narrow(x.repeat(1, 2)), "something other"),
        (lambda widen, narrow, x: x, "does not go from"),
    ],
)
def test_any_other_use_of_the_hidden_tensor_does_not(run, reason):
    with pytest.raises(ValueError, match=reason):
        find_pairs(Block(run), torch.ones(2, 4))


def test_looking_leaves_buffers_and_the_random_state():
    model = nn.Sequential(nn.BatchNorm1d(4), nn.Linear(4, 8), nn.Dropout(), nn.Linear(8, 4))
    state = torch.get_rng_state()
    assert list(find_pairs(model, torch.ones(2, 4))) == ["1", "3"]
    assert torch.equal(torch.get_rng_state(), state)
    assert model[0].num_batches_tracked == 0


def test_tied_weights_and_too_few_features_rule_a_pair_out():
    first, second = Block(None), Block(None)
    assert len(shaped_as_pairs(first, ranks=4)) == 2
    assert shaped_as_pairs(first, ranks=5) == {}
    second.up.weight = first.up.weight
    assert shaped_as_pairs(nn.Sequential(first, second), ranks=2) == {}
