"""Fails when torch or NumPy moves something that fingerprints rely on."""

import inspect

import numpy as np
import torch
from torch.distributed.algorithms._checkpoint.checkpoint_wrapper import checkpoint_wrapper
from torch.distributed.tensor import Shard
from torch.distributed.tensor.placement_types import _StridedShard
from torch.utils.data import DataLoader

from autotune.probes.fingerprint import private
from autotune.probes.runtime.private import LoaderIterator, MapFetcher
from autotune.probes.runtime.seams import ITERATOR_RESET


def test_a_fetcher_reads_its_dataset_by_index():
    fetcher = MapFetcher("abc", True, list, False)
    fetcher.dataset = "xyz"

    assert fetcher.fetch([2, 0]) == ["z", "x"]


def test_an_iterator_is_reset_through_one_method():
    assert "loader" in inspect.signature(getattr(LoaderIterator, ITERATOR_RESET.name)).parameters
    assert ITERATOR_RESET.name in inspect.getsource(DataLoader.__iter__)


def test_wrappers_add_only_the_known_names():
    wrapped = torch.compile(checkpoint_wrapper(torch.nn.Linear(1, 1, bias=False)), backend="eager")

    ((path, _),) = wrapped.named_parameters()

    assert set(path.split(".")) - private.WRAPPER_NAMES == {"weight"}


def test_a_strided_shard_is_told_from_a_plain_one():
    assert private.is_strided(_StridedShard(0, split_factor=2))
    assert not private.is_strided(Shard(0))


def test_numpy_takes_its_entropy_from_one_function(monkeypatch):
    monkeypatch.setattr(np.random.bit_generator, "randbits", lambda bits: 7)

    assert np.random.default_rng().random() == np.random.default_rng(7).random()
