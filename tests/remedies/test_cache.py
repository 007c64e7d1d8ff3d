import errno
import multiprocessing
import os
import random
import time
import uuid

import numpy as np
import pytest
import torch
from torch.utils.data import Subset

from autotune.remedies.cache import CachedDataset, Uncacheable
from autotune.remedies.cache.dataset import StaleSample
from autotune.remedies.cache.samples import are_equal, encode

SCALE = 1


@pytest.fixture(autouse=True)
def own_job(monkeypatch):
    monkeypatch.setenv("MASTER_ADDR", uuid.uuid4().hex)
    monkeypatch.setenv("MASTER_PORT", "1")


class Rows:
    def __init__(self, load, size=8, **attributes):
        self.load, self.size = load, size
        vars(self).update(attributes)

    def __len__(self):
        return self.size

    def __getitem__(self, index):
        return self.load(self, index)


class Tagged(torch.Tensor):
    pass


def epoch(dataset):
    return dataset.__getitems__(range(len(dataset)))


@pytest.mark.parametrize("where", ["memory", "disk"])
def test_samples_come_back_as_they_were_whatever_is_done_to_them(tmp_path, where):
    def load(self, index):
        return {
            "view": self.table[index].t(),
            "half": self.table[index, 0, 0].bfloat16(),
            "tagged": self.table[index].as_subclass(Tagged),
            "array": np.random.RandomState(index).rand(3),
            "seeded": [np.random.default_rng(index).random(), random.Random(index).random()],
            "empty": torch.empty(0, 2),
        }

    rows = Rows(load, table=torch.randn(8, 30, 40))
    cached = CachedDataset(rows, where, folder=str(tmp_path))
    epoch(cached)
    for sample in epoch(cached)[1:]:
        sample["view"].zero_()
        sample["array"] += 1
        sample["seeded"].clear()
    served = epoch(cached)
    torch.testing.assert_close(served, [rows[i] for i in range(8)], rtol=0, atol=0)
    assert (type(served[1]["tagged"]), served[1]["view"].stride()) == (Tagged, (1, 40))
    assert (cached.tally.misses, cached.tally.hits) == (8, 16)
    assert os.listdir(tmp_path) == []


@pytest.mark.parametrize(
    ("toss", "reason"),
    [
        (lambda self: random.random(), "`random`"),
        (lambda self: np.random.rand(), "NumPy"),
        (lambda self: torch.rand(()).item(), "torch"),
        (lambda self: self.own[0].random(), "of its own"),
        (lambda self: self.own[1].random(), "of its own"),
        (lambda self: torch.rand((), generator=self.own[2]).item(), "of its own"),
        (lambda self: np.random.default_rng().random(), "unseeded"),
        (lambda self: np.random.RandomState().rand(), "unseeded"),
        (lambda self: random.Random().random(), "unseeded"),
        (lambda self: random.SystemRandom().random(), "unseeded"),
    ],
)
def test_augmentation_that_hardly_ever_fires_is_refused(toss, reason):
    own = [random.Random(0), np.random.default_rng(0), torch.Generator()]
    rows = Rows(lambda self, index: -1 if index == 5 and toss(self) < 1e-9 else index, own=own)
    with pytest.raises(Uncacheable, match=reason):
        epoch(CachedDataset(rows))


@pytest.mark.parametrize(
    ("load", "reason"),
    [
        (lambda self, index: time.perf_counter_ns(), "another sample each time"),
        (lambda self, index: self.seen.append(index), "changes itself"),
        (lambda self, index: lambda: index, "cannot be pickled"),
        (lambda self, index: torch.ones(1, requires_grad=True), "require gradients"),
    ],
)
def test_what_else_cannot_be_kept(load, reason):
    with pytest.raises(Uncacheable, match=reason):
        list(CachedDataset(Rows(load, seen=[])))


def test_every_kind_of_change_is_seen(tmp_path, monkeypatch):
    def load(self, index):
        held = self.labels[index], self.array[index], self.tensor[index].item(), self.shared.value
        return *held, self.epoch, SCALE, os.environ.get("SIZE"), self.file.read_text()

    rows = Rows(load, epoch=0, labels=[0] * 5000, array=np.zeros(5000), tensor=torch.zeros(5000))
    rows.shared, rows.file = multiprocessing.Value("i", 0), tmp_path / "notes"
    rows.file.write_text("old")
    cached = CachedDataset(Subset(rows, range(8)))
    for change in (
        lambda: setattr(rows, "epoch", 1),
        lambda: rows.labels.__setitem__(5, 1),
        lambda: rows.array.__setitem__(5, 1),
        lambda: rows.tensor.numpy().__setitem__(5, 1),
        lambda: setattr(rows.shared, "value", 1),
        lambda: monkeypatch.setitem(globals(), "SCALE", 2),
        lambda: monkeypatch.setenv("SIZE", "2"),
        lambda: rows.file.write_text("newer"),
    ):
        epoch(cached)
        hits = cached.tally.hits
        before = epoch(cached)
        assert cached.tally.hits == hits + 8
        change()
        assert epoch(cached) == [rows[index] for index in range(8)] != before


def test_a_change_that_cannot_be_seen_is_caught_by_a_check(tmp_path):
    (path := tmp_path / "value").write_text("1")
    with path.open("rb") as file:
        number = file.fileno()
        cached = CachedDataset(Rows(lambda self, index: os.pread(number, 1, 0), size=200))
        assert epoch(cached) == epoch(cached)
        path.write_text("2")
        with pytest.raises(StaleSample):
            epoch(cached)


def test_the_limit_holds_and_a_changed_dataset_gets_the_room_back():
    rows = Rows(lambda self, index: bytes([self.epoch]) * 10_000, size=20, epoch=0)
    cached = CachedDataset(rows, limit=55_000)
    for number in range(2):
        cached.epoch = number
        assert epoch(cached) == epoch(cached) == [bytes([number]) * 10_000] * 20
        assert cached.tally.hits == 5


def test_a_full_disk_only_costs_hits(tmp_path, monkeypatch):
    def full(file, parts, offset):
        os.pwrite(file, parts[0], offset)
        raise OSError(errno.ENOSPC, "No space left on device")

    cached = CachedDataset(Rows(lambda self, index: index), "disk", folder=str(tmp_path))
    assert [cached[0], cached[1]] == [0, 1]
    monkeypatch.setattr(os, "pwritev", full)
    assert epoch(cached) == epoch(cached) == list(range(8))
    assert cached.tally.hits == 4


class Graph:
    def __init__(self, index, name):
        self.store = {"x": torch.full((2,), index), "names": ["graph", name], "parent": self}


def test_a_python_that_was_built_without_memfd_caches_in_memory(monkeypatch):
    monkeypatch.delattr(os, "memfd_create", raising=False)
    cached = CachedDataset(Rows(lambda self, index: 2 * index), "memory")

    assert [cached[3], cached[3]] == [6, 6]


def test_samples_that_refer_to_themselves_are_kept():
    cached = CachedDataset(Rows(lambda self, index: Graph(index, "graph")))
    epoch(cached)
    sample = epoch(cached)[5]
    assert (sample.store["parent"] is sample, sample.store["x"].tolist()) == (True, [5, 5])
    assert cached.tally.hits == 8


def test_samples_are_compared_by_value():
    row, graph = [1], encode(Graph(0, "graph"))
    assert are_equal(encode([row, row]), encode([row, [1]]))
    assert are_equal(graph, encode(Graph(0, "GRAPH".lower())))
    assert not are_equal(graph, encode(Graph(0, "tree")))
    assert not are_equal(graph, encode(Graph(1, "graph")))
