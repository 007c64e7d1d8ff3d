import torch

from autotune.probes.fingerprint.samples import rows_of
from autotune.verification.structure import unmatched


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
