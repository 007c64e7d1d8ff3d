"""The weighted gradients of an uneven split, against those of the plain one."""

import pytest
import torch
from torch.nn import functional as fn

from autotune.remedies.balance.loss_terms import Unbalanceable, terms_of, weigh, weights_for
from autotune.remedies.batch_splits import plain, resized

RANKS, BATCH = 3, 4


def each(x, y):
    return fn.cross_entropy(x.mT, y, reduction="none")


def real(y):
    return y != -100


EXACT = {
    "mean": lambda x, y, w: fn.cross_entropy(x[:, 0], y[:, 0]) / 4,
    "scaled": lambda x, y, w: fn.mse_loss(x[:, 0, 0], y[:, 0].double()) * torch.tensor(1024.0),
    "smoothed": lambda x, y, w: fn.cross_entropy(x[:, 0], y[:, 0], label_smoothing=0.1),
    "classes": lambda x, y, w: fn.cross_entropy(x[:, 0], y[:, 0], torch.arange(1.0, 6).double()),
    "tokens": lambda x, y, w: fn.cross_entropy(x.flatten(0, 1), y.flatten()),
    "tokens, unflattened": lambda x, y, w: fn.cross_entropy(x.mT, y),
    "each sample's tokens": lambda x, y, w: (each(x, y).sum(1) / real(y).sum(1)).mean(),
    "sum": lambda x, y, w: fn.cross_entropy(x.mT, y, reduction="sum"),
    "hard-coded batch": lambda x, y, w: each(x, y).sum() / BATCH,
    "divided after": lambda x, y, w: each(x, y).sum() / len(x),
    "divided before": lambda x, y, w: (each(x, y) / len(x)).sum(),
    "mixed": lambda x, y, w: fn.cross_entropy(x.mT, y) - 0.1 * x.square().sum() + w.norm(),
    "stacked": lambda x, y, w: torch.stack([x.abs().mean(), w.square().mean()]).mean(),
}
REFUSED = {
    "masked": lambda x, y, w: each(x, y).sum() / real(y).sum(),
    "masked by a number": lambda x, y, w: each(x, y).sum() / int(real(y).sum()),
    "selected": lambda x, y, w: each(x, y)[real(y)].mean(),
    "normalised weights": lambda x, y, w: (each(x, y) * (real(y) / real(y).sum())).sum(),
    "root": lambda x, y, w: x.square().mean().sqrt(),
    "the batch's classes": lambda x, y, w: fn.cross_entropy(
        x[:, 0], y[:, 0], 1 / (1.0 + y[:, 0].bincount(minlength=5).double())
    ),
}


def gradient(loss_of, split, weighted):
    torch.manual_seed(0)
    inputs, weight = torch.randn(RANKS * BATCH, 6, 3).double(), torch.randn(3, 5).double()
    targets = torch.randint(5, (RANKS * BATCH, 6))
    targets[torch.arange(6) > torch.randint(6, (RANKS * BATCH, 1))] = -100
    weight.requires_grad_()
    losses = [loss_of(inputs[rows] @ weight, targets[rows], weight) for rows in split]
    if weighted:
        terms = [terms_of(loss, len(rows)) for loss, rows in zip(losses, split, strict=True)]
        scales = [[term.scale for term in own] for own in terms]
        for rank, own in enumerate(terms):
            for term, found in zip(own, weights_for(scales, split, rank), strict=True):
                weigh(term, found)
    return torch.autograd.grad(sum(losses), weight)[0]


@pytest.mark.parametrize("name", EXACT)
def test_the_gradient_is_the_plain_runs(name):
    expected = gradient(EXACT[name], plain(RANKS * BATCH, RANKS), weighted=False)
    found = gradient(EXACT[name], resized([6, 2, 4]), weighted=True)
    torch.testing.assert_close(found, expected, rtol=1e-5, atol=1e-7)


@pytest.mark.parametrize("name", REFUSED)
def test_it_is_refused_before_any_sample_has_moved(name):
    with pytest.raises(Unbalanceable):
        gradient(REFUSED[name], plain(RANKS * BATCH, RANKS), weighted=True)
