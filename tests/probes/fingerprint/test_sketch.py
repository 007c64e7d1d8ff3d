import math
import statistics

import pytest
import torch

from autotune.probes.fingerprint import sketch as sketching
from autotune.probes.fingerprint.format import unpack
from autotune.probes.fingerprint.sketch import project, sketch


def random(*shape, seed=0):
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def projections(tensor):
    return torch.tensor(unpack(sketch(tensor)[1])[:-1], dtype=torch.float64)


@pytest.mark.parametrize("dim", [0, 1, 2])
def test_the_sketches_of_uneven_shards_add_up_to_the_whole(dim):
    whole = random(7, 5, 8)
    summed, start = 0, 0
    for shard in whole.chunk(3, dim):
        offsets = tuple(start if each == dim else 0 for each in range(3))
        summed = summed + project(shard, whole.shape, offsets)
        start += shard.shape[dim]

    torch.testing.assert_close(summed, project(whole, whole.shape, (0, 0, 0)))


def test_the_distance_between_sketches_estimates_that_between_tensors():
    base = random(60, 50)
    errors = [1e-3 * random(60, 50, seed=seed) for seed in range(1, 40)]

    ratios = [
        float((projections(base + error) - projections(base)).norm() / error.norm())
        for error in errors
    ]

    assert statistics.fmean(ratios) == pytest.approx(1, abs=0.1)
    assert 0.5 < min(ratios) < max(ratios) < 1.5


def test_any_single_element_shows_in_full():
    for position in ((0, 0), (3, 17), (39, 29)):
        lone = torch.zeros(40, 30)
        lone[position] = 2
        assert float(projections(lone).norm()) == pytest.approx(2)


def test_swapped_rows_show():
    weight = random(6, 6)

    assert (projections(weight) - projections(weight[[1, 0, 2, 3, 4, 5]])).norm() > 1


def test_a_large_tensor_is_read_in_blocks_into_as_few_numbers(monkeypatch):
    large = random(50, 90)
    expected = projections(large)
    monkeypatch.setattr(sketching, "_BLOCK", 200)
    monkeypatch.setattr(sketching, "_EDGE", 16)

    torch.testing.assert_close(projections(large), expected)
    assert len(sketch(large)[1]) == len(sketch(random(1))[1]) < 400


def test_the_layout_makes_no_difference():
    weight = random(4, 3, 5, 5)

    assert sketch(weight.to(memory_format=torch.channels_last)) == sketch(weight)
    assert sketch(weight.to_sparse()) == sketch(weight)


@pytest.mark.parametrize(
    "tensor", [torch.tensor(3.0), torch.tensor([3j]), torch.tensor([3.0]).bfloat16()]
)
def test_the_last_number_is_the_sum_of_squares(tensor):
    assert unpack(sketch(tensor, scale=2)[1])[-1] == pytest.approx(36)


def test_an_empty_shard_adds_nothing_and_nan_is_kept():
    assert not any(unpack(sketch(torch.empty(0, 4))[1]))
    assert math.isnan(unpack(sketch(torch.tensor([1, math.nan]))[1])[-1])


def test_no_random_number_is_drawn():
    before = torch.get_rng_state()

    sketch(torch.ones(123, 45))

    assert torch.equal(torch.get_rng_state(), before)
