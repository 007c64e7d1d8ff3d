from types import SimpleNamespace

import pytest
import torch

from autotune.probes.fingerprint.samples import rows_of
from autotune.verification.structure import samples, unmatched


def rows(*values):
    return rows_of({"tokens": torch.tensor(values)})


def test_samples_match_in_any_order_and_as_often_as_they_occur():
    assert unmatched([[1], [2], [2]], [[2], [1], [3]]) == ([[2]], [[3]])


def test_padding_at_either_end_makes_no_other_sample():
    assert unmatched(rows([5, 6, 0, 0], [7, 8, 9, 0]), rows([7, 8, 9], [5, 6, 0])) == ([], [])
    assert unmatched(rows([0, 0, 5, 6]), rows([5, 6])) == ([], [])


def test_other_content_does():
    ours, theirs = rows([5, 6, 7, 0]), rows([5, 4, 7, 0])

    assert unmatched(ours, theirs) == (ours, theirs)


def test_a_row_that_differs_only_at_one_end_is_another_sample():
    for ours, theirs in (([5, 6, 7], [5, 6, 8]), ([4, 6, 7], [5, 6, 7])):
        assert unmatched(rows(ours), rows(theirs)) != ([], [])


@pytest.mark.parametrize(
    ("fetched", "inputs"),
    [
        pytest.param([6, 4, 4], [4, 4, 4], id="read ahead"),
        pytest.param([6, 4, 2], [4, 4, 4], id="read ahead to an epoch's end"),
        pytest.param([4, 4, 4], [8, 8, 8], id="two calls of the model"),
        pytest.param([4, 4, 4], [0, 0, 0], id="no input seen"),
        pytest.param([0, 0, 0], [4, 4, 4], id="no loader"),
    ],
)
def test_only_the_samples_that_were_trained_on_are_counted(fetched, inputs):
    steps = [
        SimpleNamespace(fetched=[[1]] * loaded, inputs=[[2]] * taken)
        for loaded, taken in zip(fetched, inputs, strict=True)
    ]
    run = SimpleNamespace(steps=steps)
    assert samples(run, run).detail == "the same in each update, 12 in all"
