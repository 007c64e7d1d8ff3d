"""The knobs' CUDA paths, through a stand-in and on fake tensors. `test_on_cuda.py` needs a GPU."""

import contextlib
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch._subclasses import FakeTensorMode
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

from autotune import knobs
from autotune.errors import Declined
from autotune.knobs.balance.patch import Balancing
from autotune.knobs.common import fallback
from autotune.probes.device import compute_device
from autotune.probes.runtime.sources import new_runtime
from autotune.remedies import compression
from autotune.remedies.cache.watch import Drew, watched
from autotune.remedies.link import measure_link
from support.virtual_gpu import GIB, VirtualGpu
from support.virtual_training import BATCH, Costs, Rows, Script, one_rank


@pytest.fixture
def runtime(monkeypatch):
    monkeypatch.setattr(fallback, "_run", fallback._Run())
    with contextlib.closing(new_runtime()) as root, contextlib.closing(root.scope()) as scope:
        yield scope


@pytest.fixture
def gpu():
    with VirtualGpu().installed() as gpu:
        yield gpu


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.recurrent = nn.GRU(4, 4)

    def forward(self, inputs):
        return self.recurrent(inputs)[0]


class TestPrecision:
    @pytest.fixture
    def forward(self, runtime):
        """Gives the types of a layer's result, and of what the script gets."""

        def run(value, major=9):
            gpu, inner = VirtualGpu(index=0, major=major), []
            with gpu.installed(holds_tensors=False), FakeTensorMode():
                model = nn.Sequential(nn.Linear(4, 4, bias=False, device="meta"))
                model[0].weight = nn.Parameter(torch.empty(4, 4, device=gpu.device), False)
                model[0].register_forward_hook(lambda layer, args, result: inner.append(result))
                assert compute_device(model.parameters()) == gpu.device
                knobs.install({"precision": value}, runtime, measured=True)
                output = model(torch.ones(2, 4, device=gpu.device))
            assert output.is_cuda
            return inner[0].dtype, output.dtype

        return run

    @pytest.mark.parametrize(
        ("value", "dtype"),
        [("bf16", torch.bfloat16), ("fp16", torch.float16), ("fp32", torch.float32)],
    )
    def test_layers_run_in_it_and_the_script_gets_float32(self, forward, value, dtype):
        assert forward(value) == (dtype, torch.float32)

    @pytest.mark.parametrize("kind", [nn.LSTM, nn.GRU, nn.RNN])
    @pytest.mark.parametrize(("value", "cast"), [("bf16", False), ("fp16", True)])
    def test_a_recurrent_layer_is_cast_only_with_loss_scaling(
        self, gpu, runtime, kind, value, cast
    ):
        layer, seen = kind(4, 4), []
        layer.register_forward_pre_hook(
            lambda layer, args: seen.append((torch.is_autocast_enabled("cuda"), args[0].dtype))
        )
        knobs.install({"precision": value}, runtime, measured=True)
        layer(torch.ones(3, 2, 4, dtype=torch.float32 if cast else torch.bfloat16))
        assert seen == [(cast, torch.float32)]

    @pytest.mark.filterwarnings("ignore:.*torch.jit.script")
    def test_a_recurrent_layer_can_still_be_scripted(self, runtime):
        model, inputs = Encoder(), torch.ones(3, 2, 4)
        knobs.install({"precision": "bf16"}, runtime, measured=True)
        with torch.no_grad():
            assert torch.equal(torch.jit.script(model)(inputs), model(inputs))

    @pytest.mark.parametrize("value", ["bf16", "tf32"])
    def test_a_gpu_before_ampere_declines(self, forward, value):
        with pytest.raises(Declined, match=f"Virtual GPU has no {value} units"):
            forward(value, major=7)

    def test_tf32_is_on_until_it_is_switched_off(self, forward, runtime):
        forward("tf32")
        assert torch.get_float32_matmul_precision() == "high"
        runtime.close()
        assert torch.get_float32_matmul_precision() == "highest"

    def test_fp32_does_not_overrule_the_script_s_tf32(self, forward, request):
        torch.set_float32_matmul_precision("high")
        request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
        with pytest.raises(Declined, match="turns TF32 on itself"):
            forward("fp32")


class TestNccl:
    @pytest.fixture
    def asked(self, gpu, monkeypatch):
        """What the script's group is made with."""
        asked = {}

        def init_process_group(backend=None, pg_options=None):
            asked.update(backend=backend, pg_options=pg_options)

        monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
        monkeypatch.setattr(dist.distributed_c10d, "init_process_group", init_process_group)
        return asked

    def test_gloo_stays_for_cpu_tensors(self, asked, runtime):
        knobs.install({"backend": "nccl"}, runtime, measured=True)
        dist.distributed_c10d.init_process_group("gloo", pg_options="gloo's")
        assert asked == {"backend": "cpu:gloo,cuda:nccl", "pg_options": None}

    @pytest.mark.parametrize(
        ("resident_bytes", "reason"), [(GIB, "over a gloo group"), (0, "the model is on the CPU")]
    )
    def test_weights_on_the_host_are_told_from_a_cpu_job(self, runtime, resident_bytes, reason):
        with VirtualGpu().installed(holds_tensors=False) as gpu, one_rank():
            with pytest.MonkeyPatch.context() as patch:
                # As for a group that the script makes without `init_process_group`.
                patch.setattr("autotune.knobs.backend.patch.distributed", lambda: False)
                knobs.install({"backend": "nccl"}, runtime, measured=True)
            with pytest.raises(Declined, match=reason):
                Script(gpu, Costs(resident_bytes=resident_bytes)).step()

    def test_the_link_is_timed_on_an_idle_device_over_a_group_that_is_then_shut_down(
        self, gpu, monkeypatch
    ):
        group = mock.Mock()
        monkeypatch.setattr(dist, "ProcessGroupNCCL", lambda *arguments: group, raising=False)
        monkeypatch.setattr(dist, "get_backend_config", lambda group: "cpu:gloo,cuda:nccl")
        queued_ms = []
        group.allreduce.side_effect = lambda *_: (
            queued_ms.append(gpu.queue.ahead_ms) or mock.DEFAULT
        )
        gpu.queue.launch(500)
        with one_rank():
            (timing,) = measure_link(gpu.device, seconds=0.01, largest_bytes=4096)
        assert (timing.bytes, set(queued_ms)) == (4096, {0})
        assert group.method_calls[-1] == mock.call.shutdown()

    def test_fp16_gradients_are_sent_from_a_callback_so_backward_does_not_wait(
        self, gpu, monkeypatch
    ):
        futures = []

        def all_reduce(tensor, op, group, async_op):
            futures.append(future := torch.futures.Future())
            if op == dist.ReduceOp.SUM:
                assert tensor.dtype == torch.float16
                future.set_result([tensor])
            return SimpleNamespace(get_future=lambda: future)

        monkeypatch.setattr(dist, "all_reduce", all_reduce)
        monkeypatch.setattr(dist, "get_backend", lambda group: "nccl")
        monkeypatch.setattr(dist, "get_world_size", lambda group: 1)
        gradients = torch.tensor([2.0**20, -64.0])
        reduced = compression.fp16_hook(None, SimpleNamespace(buffer=gradients.clone))
        assert (len(futures), reduced.done()) == (1, False)
        futures[0].set_result(None)
        assert torch.equal(reduced.wait(), gradients)


@pytest.mark.parametrize(("fraction", "limit"), [(1.0, 16), (0.45, 10), (0.35, BATCH)])
def test_a_balanced_batch_grows_only_into_memory_that_is_free(
    gpu, runtime, monkeypatch, fraction, limit
):
    monkeypatch.setattr("autotune.knobs.balance.batches.ONE_RANK", "")  # Or it would decline.
    gpu.memory_fraction = fraction
    with one_rank():
        balancing = Balancing("speed", runtime)
        script = Script(gpu, wrap=DistributedDataParallel)
        rows = Rows(lambda: None)
        script.batches = iter(DataLoader(rows, BATCH, sampler=DistributedSampler(rows)))
        for _ in range(3):
            script.step()
        # The check of the model has run one block more.
        assert gpu.allocator.peak_allocated == 28 * GIB
        assert balancing._balancer.limit == limit


def test_a_dataset_that_draws_on_the_gpu_is_not_cached(gpu):
    assert watched(lambda: 1, [], closely=False) == (1, {})
    with pytest.raises(Drew, match=r"torch\.cuda"):
        watched(lambda: torch.rand(1, generator=gpu.generator), [], closely=False)
