"""The two policies, on simulated ranks."""

import random

import pytest
import torch

from autotune.knobs.balance.patch import rows_that_fit
from autotune.remedies.balance.lengths import extent_of, stand_in
from autotune.remedies.batch_splits import BySpeed, ByTokens, Extent, plain, resized


def simulate(pace, steps, ranks=2, noise=0.0, limit=32):
    """The sizes of each step. As in a real run, a step's times are known two steps later."""
    policy, draw, history, times = BySpeed(16, ranks), random.Random(0), [], []
    for step in range(steps):
        history.append(sizes := policy.sizes)
        work = [1 + size * pace(rank, step) for rank, size in enumerate(sizes)]
        times.append([ms * draw.uniform(1, 1 + noise) for ms in work])
        if step:
            policy.observe(times[-2], history[-2], [limit] * ranks)
    return history


def test_a_straggler_is_followed_as_it_appears_moves_and_recovers():
    slow = [None, 1, 0, None]
    sizes = simulate(lambda rank, step: 6 if slow[step // 20] == rank else 2, 80, noise=0.03)
    assert [sizes[step] for step in (19, 28, 48, 68)] == [[16, 16], [24, 8], [8, 24], [16, 16]]


@pytest.mark.parametrize("ranks", [2, 16])
def test_noise_and_hiccups_move_nothing(ranks):
    history = simulate(lambda rank, step: 20 if step % 7 == rank else 2, 500, ranks, noise=0.15)
    assert all(sizes == [16] * ranks for sizes in history)


def test_no_rank_gets_more_than_it_has_memory_for_and_none_gets_nothing():
    assert simulate(lambda rank, step: 2 + 4 * rank, 20, limit=19)[-1] == [19, 13]
    assert simulate(lambda rank, step: 2 + 400 * rank, 20)[-1] == [30, 2]
    assert [rows_that_fit(16, 16, 1000, spare) for spare in (-5, 0, 400, 10**6)] == [16, 16, 20, 32]


def test_ranks_keep_their_own_samples_where_they_can():
    assert resized([4, 1, 4]) == [[0, 3, 6, 7], [1], [2, 5, 8, 4]]


@pytest.mark.parametrize("padded", [False, True])
def test_tokens_deals_each_sample_once_within_the_plain_runs_memory(padded):
    draw = random.Random(0)
    for _ in range(300):
        ranks, batch = draw.randint(2, 5), draw.randint(1, 9)
        lengths = [int(draw.lognormvariate(3, 1)) for _ in range(ranks * batch)]
        policy = ByTokens(ranks)
        policy.pays_for_padding = padded
        split = policy.split([Extent(n, n) for n in lengths], [batch] * ranks)
        assert sorted(place for places in split for place in places) == list(range(len(lengths)))
        for places in split:
            assert len(places) * max(lengths[place] for place in places) <= batch * max(lengths)


@pytest.mark.parametrize("padded", [False, True])
def test_tokens_finds_what_a_batch_costs_and_removes_the_waiting(padded):
    draw, policy, waits = random.Random(1), ByTokens(4), [0.0, 0.0]
    for _ in range(100):
        samples = [Extent(*[min(3 + int(draw.lognormvariate(3, 1)), 200)] * 2) for _ in range(64)]
        for index, split in enumerate((plain(64, 4), policy.split(samples, [32] * 4))):
            batches = [[samples[place] for place in places] for places in split]
            lengths = [[sample.tokens for sample in batch] for batch in batches]
            ms = [len(each) * max(each) if padded else sum(each) for each in lengths]
            waits[index] += max(ms) - sum(ms) / 4
        policy.observe([each * draw.uniform(1, 1.1) for each in ms], batches)
    assert policy.pays_for_padding == padded
    assert waits[1] < 0.2 * waits[0]


@pytest.mark.parametrize(
    ("sample", "extent"),
    [
        ((torch.tensor([5, 6, 7]), 1), (3, 3)),
        ({"ids": [5, 6, 0, 0, 0], "label": 2}, (2, 5)),
        (torch.tensor([9, 9, 9, 4, 5]), (2, 5)),
        (torch.tensor([[1.0, 2.0], [0, 0], [0, 0]]), (2, 6)),
        (("some text", 3), (9, 9)),
    ],
)
def test_a_samples_length(sample, extent):
    assert extent_of(sample) == extent


def test_loading_on_the_side_leaves_the_dataset_as_it_was():
    class Lazy(torch.utils.data.Dataset):
        def __getitem__(self, index):
            self.file = "open"
            return index

    inner = Lazy()
    assert stand_in(torch.utils.data.Subset(inner, [4, 5]))[1] == 5
    assert not vars(inner)
