"""The probes' CUDA paths, through a stand-in. `test_cuda.py` needs a real GPU."""

import ast
import contextlib
import inspect
import re
from functools import partial
from pathlib import Path

import pytest
import torch
from torch import nn
from torch._inductor import cudagraph_trees
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import CPUOffloadPolicy, _common_utils, fully_shard

from autotune import provenance
from autotune.probes import device as devices
from autotune.probes.fingerprint.format import Request
from autotune.probes.fingerprint.recorder import Recorder
from autotune.probes.runtime import cuda
from autotune.probes.runtime.clock import clock_for
from autotune.probes.runtime.sources import new_runtime
from autotune.probes.schedule import Window
from autotune.probes.session import Session
from autotune.probes.watch.format import BLOCK_STEPS
from autotune.probes.watch.watcher import Watcher
from autotune.search.memory_model import default_limit, least_bytes
from autotune.search.objective import peak_bytes
from support.records import kinds, summary_of
from support.virtual_gpu import CONTEXT_BYTES, GIB, Api, Event, VirtualGpu
from support.virtual_training import WINDOW, Costs, Script, as_one_job, live_job, one_rank

ROOT = Path(__file__).parents[2]
PEAK_BYTES = Costs.resident_bytes + Costs.activation_bytes


@pytest.fixture
def gpu():
    return VirtualGpu()


@pytest.fixture
def record(tmp_path):
    def run(gpu, window=WINDOW, **script):
        with live_job(gpu, tmp_path, **script) as job:
            return job.block(window=window)

    return run


@pytest.fixture
def profile(gpu, record):
    return lambda **options: summary_of([record(gpu, **options)])


def about(ms):
    return pytest.approx(ms, abs=0.1)


class TestTheSeam:
    def test_nothing_else_reaches_cuda_but_for_its_seeds_and_private_api(self):
        files = [file for top in ("autotune", "probes") for file in (ROOT / top).rglob("*.py")]
        uses = {
            (file.name, node.attr)
            for file in files
            if file.name not in ("cuda.py", "private.py") and file.parent.name != "fingerprint"
            if "torch.cuda." in (source := file.read_text())
            for node in ast.walk(ast.parse(source))
            if isinstance(node, ast.Attribute) and ast.unparse(node.value) == "torch.cuda"
        }
        assert files
        assert not uses

    @pytest.mark.parametrize(("ours", "theirs"), [(Api, torch.cuda), (Event, torch.cuda.Event)])
    def test_the_stand_in_has_torch_s_names(self, ours, theirs):
        for name in (each for each in vars(ours) if not each.startswith(("_", "bind_"))):
            own, real = (inspect.signature(getattr(each, name)) for each in (ours, theirs))
            assert {*own.parameters} - {"self"} <= {*real.parameters}, name

    def test_torch_has_what_we_read_of_it(self):
        assert devices.FSDP1_MARK == _common_utils.FSDP_FLATTENED
        # A build for the CPU has the name, and not the function.
        assert "_cuda_hasPrimaryContext" in inspect.getsource(torch._dynamo.trace_rules)
        documented = inspect.getsource(torch.cuda.memory) + inspect.getsource(cudagraph_trees)
        for key in re.findall(r'\["(\w+)"\]', inspect.getsource(cuda)):
            assert re.search(rf"\b{key}\b", documented), key


class TestTheBudget:
    def test_it_follows_the_device_while_the_host_runs_ahead(self, gpu, profile):
        seen = []
        summary = profile(
            after_step=lambda step: seen.append((gpu.queue.ahead_ms, gpu.queue.waits))
        )
        (rank,) = summary.ranks
        parts = [rank.budget_ms[part] for part in ("forward", "backward", "optimizer")]
        assert (parts, summary.step_ms) == (about([40, 80, 30]), about(150))
        assert sum(rank.host_ms.values()) < 1
        # Up to the last timed step, the probes have never waited for the device.
        assert seen[-2] == (pytest.approx(150 * (len(seen) - 1), rel=0.01), 0)
        assert (rank.device, rank.device_uuid) == ("cuda:1", "GPU-a")
        assert (summary.environment.device_name, gpu.contexts) == ("Virtual GPU", {1})

    def test_loading_is_free_while_kernels_are_queued(self, profile):
        summary = profile(costs=Costs(load_ms=100))
        assert summary.ranks[0].budget_ms["data"] == about(0)
        assert summary.ranks[0].host_ms["data"] == about(100)
        assert kinds(summary) == []

    def test_a_slow_loader_costs_what_the_queue_cannot_hide(self, profile):
        summary = profile(costs=Costs(load_ms=400))
        assert (summary.step_ms, summary.ranks[0].budget_ms["data"]) == about((400, 250))
        assert kinds(summary) == ["dataloader_stall"]
        assert summary.findings[0].config["num_workers"] > 0

    def test_a_wait_for_the_device_exposes_loading_and_is_not_itself_blamed(self, gpu, profile):
        summary = profile(costs=Costs(load_ms=100), after_step=lambda step: gpu.queue.drain())
        (rank,) = summary.ranks
        assert [rank.budget_ms[part] for part in ("data", "backward", "other")] == about(
            [100, 80, 0]
        )
        assert rank.host_ms["other"] == about(150)
        assert kinds(summary) == ["dataloader_stall"]

    def test_a_graph_captures_none_of_our_events(self, gpu):
        with gpu.installed():
            clock = clock_for(gpu.device)
            before, gpu.capturing = clock.mark(), True
            assert clock.device_ms(before, clock.mark()) is None

    @pytest.mark.filterwarnings("ignore:CUDA is not available")
    def test_a_trace_without_kernels_does_not_clear_the_device(self, gpu, record):
        traced = record(gpu, Window(warmup=3, steps=4, traced_steps=2))
        assert traced.trace
        assert "the GPU may be idling" in summary_of([traced]).verdict


class TestMemory:
    def test_it_comes_from_the_allocator(self, profile):
        memory = profile().ranks[0].memory
        assert (memory.peak_bytes, memory.activation_bytes) == (PEAK_BYTES, Costs.activation_bytes)
        assert (memory.process_bytes, memory.capacity_bytes) == (
            PEAK_BYTES + CONTEXT_BYTES,
            80 * GIB,
        )

    @pytest.mark.parametrize("when", [1, 6], ids=["at_first", "for_a_late_shape"])
    def test_cudnn_s_trial_workspaces_do_not_count(self, gpu, profile, monkeypatch, when):
        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        summary = profile(after_step=lambda n: n == when and gpu.allocator.benchmark_convolution())
        assert (peak_bytes(summary), kinds(summary)) == (PEAK_BYTES + CONTEXT_BYTES, [])

    @pytest.mark.parametrize(("when", "gib"), [(1, 24), (6, 78)])
    def test_a_spike_counts_among_the_timed_steps_only(self, gpu, profile, when, gib):
        summary = profile(after_step=lambda n: n == when and gpu.allocator.borrow(70 * GIB))
        assert summary.ranks[0].memory.peak_bytes == gib * GIB
        assert kinds(summary) == ["memory_pressure"] * (gib == 78)

    def test_a_script_may_reset_the_peak_and_empty_the_cache(self, gpu, profile, monkeypatch):
        def tidy(step):
            gpu.allocator.empty_cache()
            gpu.allocator.reset_peaks()
            gpu.allocator.borrow(30 * GIB * (step == 5))

        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        assert profile(after_step=tidy).ranks[0].memory.peak_bytes == 38 * GIB

    def test_a_large_step_counts_though_the_script_then_empties_the_cache(
        self, gpu, profile, monkeypatch
    ):
        def large(step):
            if step == 5:
                gpu.allocator.borrow(30 * GIB)
                gpu.api.empty_cache()

        monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
        assert profile(after_step=large).ranks[0].memory.peak_bytes == 38 * GIB

    def test_a_cache_counts_neither_for_the_finding_nor_for_the_limit(self, gpu, profile):
        summary = profile(after_step=lambda n: n == 1 and gpu.allocator.reserve(55 * GIB))
        assert summary.ranks[0].memory.reserved_bytes == 79 * GIB
        assert (peak_bytes(summary), kinds(summary)) == (PEAK_BYTES + CONTEXT_BYTES, [])

    def test_a_graph_s_pool_counts_though_its_replays_allocate_nothing(self, gpu, profile):
        summary = profile(after_step=lambda n: n == 1 and gpu.allocator.capture_graph(50 * GIB))
        assert (summary.ranks[0].memory.peak_bytes, kinds(summary)) == (
            74 * GIB,
            ["memory_pressure"],
        )

    def test_an_allocator_without_snapshots_is_measured_too(self, gpu, profile):
        gpu.allocator_backend = "cudaMallocAsync"
        assert profile().ranks[0].memory.peak_bytes == PEAK_BYTES

    @pytest.mark.parametrize(("when", "found"), [(1, []), (6, ["memory_pressure"])])
    def test_a_retry_is_pressure_among_the_timed_steps_only(self, gpu, profile, when, found):
        def overreach(step):
            with contextlib.suppress(torch.OutOfMemoryError):
                gpu.allocator.borrow(80 * GIB * (step == when))

        assert kinds(profile(after_step=overreach)) == found

    def test_a_leak_is_found(self, gpu, profile):
        (finding,) = profile(after_step=lambda step: gpu.allocator.allocate(GIB)).findings
        assert (finding.kind, finding.evidence["bytes_per_step"]) == ("memory_growth", GIB)


def test_a_watched_run_reads_the_allocator_and_never_waits_for_the_device(gpu):
    with gpu.installed(), contextlib.closing(new_runtime()) as runtime:
        watcher, script = Watcher(runtime, lambda rank, ranks: None), Script(gpu)
        for _ in range(BLOCK_STEPS):
            script.step()
    memory = watcher.record.memory
    assert (memory.peak_bytes, memory.capacity_bytes) == (PEAK_BYTES, 80 * GIB)
    assert (watcher.error, gpu.queue.waits, watcher.record.device_uuid) == (None, 0, "GPU-a")


@pytest.mark.parametrize("when", [0, 5], ids=["at_first", "for_a_late_shape"])
def test_a_watched_run_neither_reports_cudnn_s_trial_workspaces_nor_resets_the_peak(
    gpu, monkeypatch, when
):
    def peak_after(steps):
        for _ in range(steps):
            script.step()
        return watcher.record and watcher.record.memory.peak_bytes

    monkeypatch.setattr(torch.backends.cudnn, "benchmark", True)
    with gpu.installed(), contextlib.closing(new_runtime()) as runtime:
        watcher, script = Watcher(runtime, lambda rank, ranks: None), Script(gpu)
        assert peak_after(when) == (PEAK_BYTES if when else None)
        gpu.allocator.benchmark_convolution()
        scripts_peak = gpu.allocator.peak_allocated
        assert peak_after(2 * BLOCK_STEPS - when) is None
        assert gpu.allocator.peak_allocated == scripts_peak > PEAK_BYTES
        gpu.allocator.reset_peaks()
        assert peak_after(BLOCK_STEPS) == PEAK_BYTES
        gpu.allocator.empty_cache()
        assert peak_after(BLOCK_STEPS) == PEAK_BYTES
    assert (watcher.error, gpu.queue.waits) == (None, 0)


@pytest.mark.parametrize(("precision", "more"), [("highest", set()), ("high", {"tf32"})])
def test_a_fingerprint_says_whether_tf32_rounds_its_figures(
    gpu, tmp_path, request, precision, more
):
    torch.set_float32_matmul_precision(precision)
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with gpu.installed(), contextlib.closing(new_runtime()) as runtime:
        recorder = Recorder(runtime, Request(5), tmp_path)
        recorder.attach(lambda peers: None, lambda peers: None)
        Script(gpu).step()
    assert {*recorder._arithmetic} == {"float32", *more}


class TestSeveralRanks:
    def test_eight_that_each_see_one_gpu_have_a_whole_one(self, record):
        gpus = [VirtualGpu(index=0, uuid=f"GPU-{rank}") for rank in range(8)]
        summary = summary_of(as_one_job([record(each) for each in gpus]))
        assert {rank.device for rank in summary.ranks} == {"cuda:0"}
        assert (default_limit(summary), kinds(summary)) == (76 * GIB, [])

    @pytest.mark.parametrize(("gib", "found"), [(24, []), (37, ["memory_pressure"])])
    def test_two_that_share_one_are_not_charged_for_each_other(self, record, gib, found):
        gpus, costs = [VirtualGpu(), VirtualGpu(index=0)], Costs(resident_bytes=(gib - 16) * GIB)
        for each in gpus:
            each.allocator.other_processes = gib * GIB + CONTEXT_BYTES
        summary = summary_of(as_one_job([record(each, costs=costs) for each in gpus]))
        assert (default_limit(summary), peak_bytes(summary)) == (
            38 * GIB,
            gib * GIB + CONTEXT_BYTES,
        )
        assert least_bytes(summary, {}) <= peak_bytes(summary)
        assert kinds(summary) == found


class TestOffload:
    @pytest.fixture
    def script(self, gpu):
        """Real FSDP2 with its shards on the host. Only the mesh's device type is made up."""
        policy = CPUOffloadPolicy(pin_memory=False)
        with one_rank(), gpu.installed(holds_tensors=False), pytest.MonkeyPatch.context() as patch:
            cuda.set_device(gpu.device)
            shard = partial(fully_shard, mesh=DeviceMesh("cpu", [0]), offload_policy=policy)
            script = Script(gpu, wrap=shard)
            asked = property(lambda self: "cuda" if _we_ask() else "cpu")
            patch.setattr(DeviceMesh, "device_type", asked, raising=False)
            yield script

    def test_fsdp2_is_profiled_on_the_device_that_computes(self, script, tmp_path, capsys):
        with contextlib.closing(new_runtime()) as runtime:
            session = Session(runtime, WINDOW, tmp_path)
            runtime.on_update(session.update)
            provenance.warn_if_elsewhere(provenance.TunedOn(1, "Virtual GPU"), runtime)
            while session.record is None:
                script.step()
        assert {each.device.type for each in script.model.parameters()} == {"cpu"}
        (rank,) = summary_of([session.record]).ranks
        assert (rank.device, rank.step_ms) == ("cuda:1", about(150))
        memory = rank.memory
        assert (memory.peak_bytes, memory.gradient_bytes, memory.optimizer_bytes) == (
            PEAK_BYTES,
            0,
            0,
        )
        assert "warning" not in capsys.readouterr().err

    def test_so_is_fsdp1_but_not_a_cpu_model_beside_a_gpu(self, gpu):
        parameter = nn.Parameter(torch.ones(1))
        with gpu.installed(holds_tensors=False):
            cuda.set_device(gpu.device)
            assert devices.compute_device([parameter]).type == "cpu"
            _common_utils._set_fsdp_flattened(parameter)
            assert devices.compute_device([parameter]) == gpu.device


def _we_ask():
    return inspect.currentframe().f_back.f_back.f_globals is vars(devices)


@pytest.mark.parametrize("moved", [False, True])
def test_a_loader_says_whether_its_batches_are_on_the_device(profile, monkeypatch, moved):
    monkeypatch.setattr(torch.Tensor, "is_cpu", not moved, raising=False)
    assert [each.on_device for each in profile().ranks[0].loaders] == [moved]
