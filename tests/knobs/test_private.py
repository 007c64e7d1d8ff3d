"""Fails when torch moves a private name that the knobs use."""

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader

from autotune.knobs.common import private


def test_tensors():
    tensor = torch.ones(2, requires_grad=True)
    inside = []
    tensor.register_hook(lambda gradient: inside.append(private.in_backward()))
    tensor.sum().backward()
    assert (inside, private.in_backward()) == ([True], False)
    gradient = private.GRAD.__get__(tensor)
    before = private.version_of(gradient)
    private.scale([gradient], 4)
    assert private.version_of(gradient) > before
    assert (private.scale_and_check([gradient], 0.5).item(), gradient.tolist()) == (0, [2, 2])
    assert private.scale_and_check([gradient / 0], 1).item() == 1
    assert private.sparse_values(gradient.to_sparse()).tolist() == [2, 2]
    assert private.unflatten(*private.flatten({"a": (1, 2)})) == {"a": (1, 2)}
    assert issubclass(nn.SyncBatchNorm, private.BatchNorm)
    assert issubclass(private.compile_error(), RuntimeError)


def test_loaders():
    loader = DataLoader(range(2), num_workers=1, persistent_workers=True)
    iterator = iter(loader)
    assert private.kept_iterator(loader) is iterator
    assert not private.is_idle(iterator)
    assert [int(next(iterator)) for _ in range(2)] == [0, 1]
    assert private.is_idle(iterator)
    assert private.replace_workers(iterator)([1, 0]).tolist() == [1, 0]
    assert not private.is_idle(iterator)
    private.forget_iterator(loader)
    assert iter(loader) is not iterator


class Asking(torch.utils.data.Dataset):
    reads = 0

    def __getitem__(self, index):
        if not index:
            private.on_reading_worker_info("seed", lambda: setattr(self, "reads", self.reads + 1))
        info = torch.utils.data.get_worker_info()
        return info.id, info.seed > 0, self.reads


def test_workers_can_be_asked_and_overheard():
    loader = DataLoader(Asking(), None, sampler=[0, 1], num_workers=1, persistent_workers=True)
    assert list(loader) == [[0, True, 1], [0, True, 2]]
    iterator = private.kept_iterator(loader)
    private.ask_workers(iterator, 1)
    assert next(iter(loader))[2] > 4
    assert private.fetcher_of(iterator) is None
    assert type(private.fetcher_of(iter(DataLoader([0])))) is private.MapFetcher
    private.end_workers(iterator)
    private.wait_for_workers(iterator, lambda: False)


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.mark.usefixtures("group")
def test_ddp():
    network = nn.Linear(1, 1)
    network.bias.requires_grad_(False)
    model = DistributedDataParallel(network, static_graph=True)
    assert [id(each) for each in private.reduced_parameters(model)] == [id(network.weight)]
    assert (private.is_joining(model), private.listed_comm_hooks(model)) == (False, [])
    assert private.awaits_first_backward(model)
    model(torch.ones(1)).backward()
    assert not private.awaits_first_backward(model)
    assert private.has_finished_reduction(model)
    private.forget_used_parameters(
        DistributedDataParallel(nn.Linear(1, 1), find_unused_parameters=True)
    )
