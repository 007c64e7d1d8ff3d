"""Reading a layer's input must not disturb the step."""

import contextlib

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from autotune.probes import layer_inputs
from autotune.probes.observer import Training
from autotune.probes.records import RankRecord
from autotune.probes.runtime.sources import new_runtime
from autotune.probes.runtime.tensors import spread_values
from support.virtual_gpu import VirtualGpu


def test_a_tensor_with_other_strides_is_read_without_a_copy():
    class Allocations(TorchDispatchMode):
        def __torch_dispatch__(self, function, types, args=(), kwargs=None):
            result = function(*args, **kwargs or {})
            if result.data_ptr() != images.data_ptr():
                sizes.append(result.numel())
            return result

    sizes = []
    images = torch.randn(4, 3, 16, 16).contiguous(memory_format=torch.channels_last)
    with Allocations():
        values = spread_values(images, 61)
    assert values == spread_values(images.contiguous(), 61)
    assert max(sizes) < 100


def test_nothing_is_read_while_a_cuda_graph_is_captured(monkeypatch):
    monkeypatch.setattr(layer_inputs, "distributed", lambda: True)
    monkeypatch.setattr(layer_inputs.dist, "get_world_size", lambda: 2)
    gpu, record = VirtualGpu(), RankRecord(rank=0, world_size=2, host="", device="cuda:1")
    with gpu.installed(holds_tensors=False), contextlib.closing(new_runtime()) as runtime:
        observer = layer_inputs.LayerInputs(runtime, Training(torch.device("cuda", 1)))
        observer.attach()
        observer.warm_up()
        gpu.capturing = True
        torch.nn.Identity()(torch.ones(2))
        gpu.capturing = False
        torch.nn.ReLU()(torch.ones(2))
        observer.report(record)
    assert [each.kind for each in record.layer_inputs] == ["ReLU", "output"]
