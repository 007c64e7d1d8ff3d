"""Fails when torch moves a private name that sharding uses."""

import inspect

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
from torch.distributed.tensor.parallel.ddp import _pre_dp_module_transform
from torch.nn.parallel import DistributedDataParallel

from autotune.knobs.sharding import private
from autotune.probes.runtime import seams
from autotune.remedies.private import leave_out_of_ddp


@pytest.fixture
def mesh():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh("cpu", (1,))
    dist.destroy_process_group()


def test_what_is_patched_exists():
    state, group = private.fsdp_classes()
    for owner, names in [
        (nn.Module(), [private.CONVERT, *private.FORWARD_HOOKS, *private.HOOK_FLAGS]),
        (torch.amp.GradScaler, [private.UNSCALE]),
        (nn.utils.clip_grad, [private.TOTAL_NORM, private.CLIP_WITH_NORM]),
        (state, [private.PRE_BACKWARD]),
        (group, [private.GATHER, private.REDUCE, private.ADD_STATE_DICT_HOOKS]),
    ]:
        assert [name for name in names if not hasattr(owner, name)] == []


def test_tensors():
    parameter = nn.Parameter(torch.ones(2))
    assert not private.has_hooks(parameter)
    parameter.register_post_accumulate_grad_hook(print)
    assert private.has_hooks(parameter)
    assert (private.is_view(parameter[:1]), private.is_view(parameter)) == (True, False)
    assert private.storage_id(parameter[:0]) == private.storage_id(parameter)


def test_ddp_runs_without_its_reducer(mesh):
    model = DistributedDataParallel(nn.Linear(2, 2), find_unused_parameters=True)
    assert private.managed_parameters(model)[0] is model.module.weight
    private.broadcast([torch.ones(2)], 0, model.process_group)
    model.reducer = model.logger = private.NoReducer()
    model(torch.ones(2)).sum().backward()
    assert model.module.bias.grad.tolist() == [1, 1]


def test_the_reducer_is_built_from_three_lists():
    build = inspect.signature(getattr(DistributedDataParallel, seams.DDP_BUILD_REDUCER.name))
    expected = ["parameters", "expect_sparse_gradient", "param_to_name_mapping"]
    assert list(build.parameters)[1:4] == expected


def test_a_shard_that_was_unwrapped_for_ddp_is_known_as_one(mesh):
    layer = parallelize_module(nn.Linear(2, 2), mesh, ColwiseParallel())
    _pre_dp_module_transform(layer)
    assert (private.is_sharded(layer.weight), private.is_any_shard(layer.weight)) == (False, True)


def test_ddp_leaves_out_what_it_is_told_to(mesh):
    leave_out_of_ddp(layer := nn.Linear(2, 2), ["weight"])
    assert private.managed_parameters(DistributedDataParallel(layer)) == [layer.bias]


def test_a_unit_shows_its_shards_or_what_it_has_gathered(mesh):
    layer = fully_shard(nn.Linear(2, 2), mesh=mesh, reshard_after_forward=False)
    unit, sharded, calls = private.Unit(layer), layer.weight, []

    def counting(hook, after):
        return lambda *args: calls.append(after) or hook(*args)

    assert len(list(unit.wrap_hooks(counting))) == 2
    layer(torch.ones(1, 2))
    assert calls == [False, True]
    assert not private.is_sharded(layer.weight)
    unit.show(gathered=False)
    assert private.slots(layer)["weight"] is sharded
    unit.show(gathered=True)
    assert not private.is_sharded(layer.weight)
    unit.reshard()
    assert layer.weight is sharded
    shard = torch.zeros(2, 2)
    assert private.shard_of(private.sharded_like(shard, sharded)) is shard
