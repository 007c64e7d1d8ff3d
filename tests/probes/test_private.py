"""Each private name of torch that the probes rely on still exists, and still means the same."""

import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.checkpoint.state_dict import get_optimizer_state_dict
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader
from torch.utils.flop_counter import FlopCounterMode

from autotune.probes.runtime import private, seams
from autotune.probes.runtime.patching import Patcher
from autotune.probes.runtime.sources import new_runtime


@pytest.fixture
def group():
    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield
    dist.destroy_process_group()


@pytest.fixture
def patcher():
    patcher = Patcher()
    yield patcher
    patcher.undo()


def results_of(patcher, owner, name):
    results = []

    def around(original, *args, **kwargs):
        results.append(original(*args, **kwargs))
        return results[-1]

    patcher.wrap(owner, name, around)
    return results


def test_a_loader_iterator_takes_its_indices_from_one_method(patcher):
    indices = results_of(patcher, private.LoaderIterator, private.NEXT_INDEX)
    iterator = iter(DataLoader(range(3), batch_size=2))
    assert isinstance(iterator, private.LoaderIterator)
    assert len(list(iterator)) == 2
    assert indices == [[0, 1], [2]]


def test_an_iterator_knows_its_workers():
    iterator = iter(DataLoader(range(3), num_workers=1))
    assert len(private.workers_of(iterator)) == 1
    assert private.workers_of(iter(DataLoader(range(3)))) == []


def test_a_hidden_function_is_not_compiled_but_what_a_skipped_one_calls_is():
    def compiling(tensor):
        return tensor + torch.compiler.is_compiling()

    def skipped(tensor):
        return tensor + torch.compiler.is_compiling(), compiling(tensor), hidden(tensor)

    hidden = private.never_compiled(lambda tensor: compiling(tensor))
    private.skip_frames(skipped.__code__)
    graphs, seconds = private.compilations()
    assert torch.compile(skipped, backend="eager")(torch.zeros(())) == (0, 1, 0)
    assert private.compilations()[0] == graphs + 1
    assert private.compilations()[1] > seconds


def test_operators_can_be_hidden_from_a_dispatch_mode():
    matrix = torch.ones(2, 2)
    with FlopCounterMode(display=False) as counter, private.outside_dispatch_modes():
        matrix @ matrix
    assert counter.get_total_flops() == 0


def test_both_ways_to_compile_a_module_are_recognised():
    module = nn.Linear(2, 2)
    assert not private.is_compiled(module)
    assert private.is_compiled(torch.compile(module, backend="eager"))
    module.compile(backend="eager")
    assert private.is_compiled(module)


def test_a_queued_callback_runs_after_the_last_gradient():
    weight, seen = torch.ones(2, requires_grad=True), []
    loss = (3 * weight).sum()
    loss.register_hook(lambda _: private.after_backward(lambda: seen.append(weight.grad.tolist())))
    loss.backward()
    assert seen == [[3, 3]]


def test_a_running_profiler_shows(patcher):
    prepared = results_of(patcher, torch.autograd.profiler.profile, private.PREPARE_TRACE)
    assert not private.profiler_running()
    with torch.profiler.profile():
        assert private.profiler_running()
    assert len(prepared) == 1


def test_one_piece_of_code_runs_every_optimizer_s_hooks():
    optimizer, callers = torch.optim.SGD([torch.ones(1)]), []
    optimizer.register_step_pre_hook(lambda *_: callers.append(sys._getframe(1).f_code))
    optimizer.step()
    assert callers == [private.step_hooks_code()]


@pytest.mark.parametrize("kind", [torch.optim.Adam, torch.optim.SGD])
def test_the_step_that_creates_the_state_for_a_checkpoint_is_no_update(kind):
    model, steps, updates = nn.Linear(2, 2), [], []
    optimizer = kind(model.parameters())
    optimizer.register_step_post_hook(lambda *_: steps.append("step"))
    runtime = new_runtime()
    runtime.on_update(updates.append)
    try:
        get_optimizer_state_dict(model, optimizer)
        assert (steps, updates) == (["step"], [])
        model(torch.ones(2)).sum().backward()
        optimizer.step()
        assert updates == [optimizer]
    finally:
        runtime.close()


@pytest.mark.usefixtures("group")
def test_ddp_shows_while_it_runs_its_module():
    model, seen = DistributedDataParallel(nn.Linear(2, 2)), []
    model.module.register_forward_hook(lambda *_: seen.append(private.running_ddp()))
    model.forward(torch.ones(2))
    assert seen == [model]
    assert private.running_ddp() is None


@pytest.mark.usefixtures("group")
def test_the_default_store_is_reachable():
    private.default_store().set("key", "value")
    assert private.default_store().get("key") == b"value"


@pytest.mark.usefixtures("group")
def test_ddp_shows_its_buckets_hook_and_buffer_broadcast(patcher):
    broadcasts = results_of(patcher, DistributedDataParallel, seams.DDP_SYNC_BUFFERS.name)
    layers = nn.Sequential(nn.Linear(8, 8), nn.BatchNorm1d(8))
    model = DistributedDataParallel(layers, bucket_cap_mb=1e-6)
    assert not private.has_comm_hook(model)
    assert not private.replaces_reducer(model)
    for _ in range(3):
        model(torch.randn(4, 8)).sum().backward()
    assert sorted(private.bucket_sizes(model)) == [32, 32, 32, 256]
    assert private.bucket_buffers_bytes(model) == 352
    assert len(broadcasts) == 3
    model.register_comm_hook(None, lambda state, bucket: None)
    assert private.has_comm_hook(model)


@pytest.mark.usefixtures("group")
def test_a_dtensor_gives_up_its_local_tensor():
    from torch.distributed.tensor import DTensor, init_device_mesh

    local = torch.ones(4)
    (found,) = private.local_tensors(DTensor.from_local(local, init_device_mesh("cpu", (1,))))
    assert type(found) is torch.Tensor
    assert found.data_ptr() == local.data_ptr()


def test_an_inner_module_is_called_as_torch_calls_it():
    call = private.module_call(SimpleNamespace(expects_forward=False), None, nn.Module.__call__)
    module, graphs = nn.Identity(), []
    module.register_forward_hook(lambda module, inputs, output: output + 1)
    assert call(module, torch.zeros(1)) == 1
    model = type("Doubling", (nn.Module,), {"forward": lambda self, x: 2 * x})()
    model.compile(backend=lambda graph, inputs: graphs.append(graph) or graph)
    assert (call(model, torch.ones(1)), len(graphs)) == (2, 1)


def test_a_hook_can_be_added_without_a_handle():
    loss, seen = torch.ones(1, requires_grad=True).sum(), []
    private.hooks_of(loss)["ours"] = seen.append
    loss.register_hook(seen.append)
    loss.backward()
    assert seen == [1, 1]
