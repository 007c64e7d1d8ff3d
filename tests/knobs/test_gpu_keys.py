"""The keys for GPUs and for a script's own FSDP2, in this process. CUDA is a stand-in here."""

import contextlib
import copy
import dataclasses
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader

from autotune import knobs
from autotune.config import check_config
from autotune.errors import Declined
from autotune.knobs import KNOBS
from autotune.knobs.by_hand import by_hand
from autotune.knobs.common import fallback
from autotune.knobs.compile import patch as compiling
from autotune.knobs.compile.constants import MODES
from autotune.probes.runtime.sources import new_runtime
from support.virtual_gpu import VirtualGpu


@pytest.fixture(autouse=True)
def no_run_outlives_a_test(monkeypatch):
    monkeypatch.setattr(fallback, "_run", fallback._Run())


@pytest.fixture
def gpu():
    with VirtualGpu(index=0).installed(holds_tensors=False) as gpu:
        yield gpu


@contextlib.contextmanager
def applied(**config):
    with contextlib.closing(new_runtime()) as runtime:
        knobs.install(check_config(config), runtime)
        yield


def edit_of(key, value):
    return KNOBS[key].hand_edit(value, {key: value})


def update(model=None):
    model = model or nn.Linear(2, 2)
    model(torch.ones(1, 2)).sum().backward()
    torch.optim.SGD(model.parameters()).step()


class TestCudnnBenchmark:
    @pytest.fixture(autouse=True)
    def flags(self, gpu, monkeypatch):
        for name in ("benchmark", "deterministic"):
            monkeypatch.setattr(torch.backends.cudnn, name, False)

    @pytest.mark.parametrize("value", [True, False])
    def test_the_key_wins_over_the_script_and_the_edit_does_the_same(self, value):
        model, seen = nn.Linear(2, 2), []
        model.register_forward_hook(lambda *_: seen.append(torch.backends.cudnn.benchmark))
        with applied(cudnn_benchmark=value):
            torch.backends.cudnn.benchmark = not value
            update(model)
        for edit in (edit_of("cudnn_benchmark", value), by_hand({"cudnn_benchmark": value})):
            torch.backends.cudnn.benchmark = not value
            exec(edit, {"torch": torch})
            update(model)
        assert seen == [value] * 3

    def test_a_script_that_wants_to_repeat_declines_it(self):
        torch.backends.cudnn.deterministic = True
        with applied(cudnn_benchmark=True), pytest.raises(Declined, match="repeatable"):
            update()


@pytest.mark.skipif(
    not hasattr(torch._C, "_accelerator_getAllocatorSettings"), reason="needs a newer torch"
)
class TestExpandableSegments:
    @pytest.fixture
    def start_cuda(self, gpu, monkeypatch):
        """Torch's real parser takes the options, and a segment follows them."""
        queued, options = [], torch._C._accelerator_getAllocatorSettings
        own = options()
        monkeypatch.setattr(torch.cuda, "_lazy_call", queued.append)
        gpu.api.memory_snapshot = lambda: [{"is_expandable": options().endswith("segments:True")}]
        yield lambda: [callback() for callback in queued]
        torch._C._accelerator_setAllocatorSettings(f"expandable_segments:False,{own}".strip(","))

    def test_the_scripts_other_options_stay(self, start_cuda, monkeypatch):
        with applied(expandable_segments=True):
            own = "expandable_segments:False,max_split_size_mb:64"
            monkeypatch.setenv("PYTORCH_CUDA_ALLOC_CONF", own)
            start_cuda()
            update()
        assert torch._C._accelerator_getAllocatorSettings() == f"{own},expandable_segments:True"

    def test_an_allocator_without_them_declines_it(self, start_cuda, gpu):
        gpu.allocator_backend = "cudaMallocAsync"
        with applied(expandable_segments=True):
            start_cuda()
            with pytest.raises(Declined, match="did not take it"):
                update()

    @pytest.mark.slow
    def test_torch_reads_the_edit(self):
        export = edit_of("expandable_segments", True).partition(": ")[2]
        code = "import torch; print(torch._C._accelerator_getAllocatorSettings())"
        command = ["sh", "-c", f'{export}; "$0" -c "{code}"', sys.executable]
        assert subprocess.check_output(command, text=True) == "expandable_segments:True\n"


class TestNonBlocking:
    @pytest.fixture
    def copies(self, gpu, monkeypatch):
        """Whether each copy to the device, for which `meta` stands, was non-blocking."""
        seen = []

        def to(tensor, device, non_blocking=False):
            seen.append(non_blocking)
            return torch._C.TensorBase.to(tensor, device)

        monkeypatch.setattr(torch.Tensor, "to", to)
        monkeypatch.setattr(torch.Tensor, "is_pinned", lambda tensor: tensor.shape[-1] == 3)
        gpu.api.default_stream = gpu.api.current_stream
        return seen

    @staticmethod
    def train(step, width=3):
        for index, batch in enumerate(DataLoader(torch.ones(6, width), 2)):
            step(index, batch)
            update()

    def test_batches_do_not_block_once_an_update_has_shown_that_safe(self, copies):
        with applied(non_blocking=True):
            self.train(lambda index, batch: (batch[:1].to("meta"), torch.ones(3).to("meta")))
        assert copies == [False, False, True, False, True, False]

    def test_the_edit_does_the_same(self, copies):
        exec(edit_of("non_blocking", True), {"batch": torch.ones(3), "device": "meta"})
        assert copies == [True]

    def test_a_change_after_the_copy_is_declined_before_any_copy_could_see_it(self, copies):
        with applied(non_blocking=True), pytest.raises(Declined, match="in place"):
            self.train(lambda index, batch: (batch.to("meta"), batch.zero_()))
        assert copies == [False]

    def test_a_later_change_falls_back(self, copies, capsys):
        with applied(non_blocking=True):
            self.train(lambda index, batch: (batch.to("meta"), index == 1 and batch.zero_()))
        assert copies == [False, True, False]
        assert "may have differed" in capsys.readouterr().err

    def test_pageable_batches_and_other_streams_are_declined(self, copies, gpu):
        for width, default_stream in ((2, gpu.api.current_stream), (3, object)):
            gpu.api.default_stream = default_stream
            with applied(non_blocking=True), pytest.raises(Declined, match="no pinned batch"):
                self.train(lambda index, batch: batch.to("meta"), width)

    def test_compiled_code_still_traces_a_cast(self):
        with applied(non_blocking=True):
            cast = torch.compile(lambda x: x.to(torch.half) + 1, backend="eager", fullgraph=True)
            assert cast(torch.ones(1)).dtype == torch.half
        torch.compiler.reset()


class TestCompileModes:
    @pytest.fixture
    def compiler(self, monkeypatch):
        """Like a CUDA graph, what it compiles reuses its outputs' and gradients' memory."""
        seen = SimpleNamespace(modes=[], marks=0, pool=[])

        def mark():
            seen.marks += 1
            while seen.pool:
                seen.pool.pop().data.fill_(torch.nan)

        def compile_(function, mode=None):
            def run(*args, **kwargs):
                output = function(*args, **kwargs)
                seen.pool += [output] if torch.is_tensor(output) else []
                return output

            seen.modes.append(mode)
            return run

        monkeypatch.setattr(torch, "compile", compile_)
        monkeypatch.setattr(torch.compiler, "cudagraph_mark_step_begin", mark)
        monkeypatch.setattr(torch.Tensor, "is_cuda", True)
        monkeypatch.setattr(compiling, "compilations", lambda: (len(seen.modes), 0))
        monkeypatch.setattr(compiling.private, "compile_backward_with_forward", lambda: None)
        yield seen
        compiling.compiled_call.cache_clear()

    def test_what_outlives_an_update_is_not_overwritten(self, compiler):
        def train(model):
            optimizer, outputs = torch.optim.SGD(model.parameters(), 0.1), []
            for index in range(6):
                outputs.append(model(torch.ones(1, 2)))
                fresh = model.weight.grad is None
                outputs[-1].sum().backward()
                compiler.pool += [model.weight.grad] * fresh
                if index % 2:
                    optimizer.step()
                    optimizer.zero_grad(set_to_none=False)
            return outputs, model.weight

        model = nn.Linear(2, 2)
        expected = train(copy.deepcopy(model))
        compiler.pool.clear()
        with applied(compile="reduce-overhead"):
            torch.testing.assert_close(train(model), expected)
        assert (compiler.modes, compiler.marks) == (["reduce-overhead"], 3)

    def test_a_second_model_and_an_opaque_output_are_declined(self, compiler):
        with applied(compile="max-autotune"):
            nn.Linear(2, 2)(torch.ones(2))
            with pytest.raises(Declined, match="one model"):
                nn.Linear(2, 2)(torch.ones(2))
        model, kind = nn.Linear(2, 2), dataclasses.make_dataclass("Output", ["logits"])
        model.register_forward_hook(lambda module, args, output: kind(output))
        with applied(compile="max-autotune"), pytest.raises(Declined, match="inside an object"):
            model(torch.ones(2))

    def test_a_mode_is_not_silently_lost_on_a_compiled_model(self, compiler):
        model = nn.Linear(2, 2)
        model.compile()
        with applied(compile="max-autotune-no-cudagraphs"), pytest.raises(Declined, match="itself"):
            update(model)

    @pytest.mark.parametrize("mode", MODES)
    def test_the_edits_pass_a_mode_that_torch_has(self, compiler, mode):
        names = {"model": nn.Linear(2, 2)}
        exec(edit_of("compile", mode), names)
        exec(by_hand({"compile": mode}), names)
        names["compiled"](nn.Linear(2, 2))
        assert compiler.modes == [mode, mode]
        options = torch._inductor.list_mode_options(mode)
        assert options.get("triton.cudagraphs", False) == (mode in compiling.GRAPH_MODES)

    @pytest.mark.parametrize(
        "other",
        [{"sharding": "zero3"}, {"activation_checkpointing": True}, {"accumulation_steps": 4}],
    )
    def test_graphs_rule_other_keys_out(self, other):
        assert check_config({"compile": "max-autotune-no-cudagraphs", **other})
        with pytest.raises(Declined, match="CUDA graph"):
            check_config({"compile": "reduce-overhead", **other})


class TestFsdp2:
    @pytest.fixture
    def gathers(self):
        """On one of two ranks whose collectives do nothing: the order of gathers and of compute."""
        from torch.testing._internal.distributed.fake_pg import FakeStore

        def run(shard="fully_shard(block)", after=""):
            blocks = [nn.Linear(2, 2) for _ in range(3)]
            model = nn.Sequential(*blocks)
            sharding = {"fully_shard": lambda part, **more: fully_shard(part, mesh=mesh, **more)}
            for block in blocks:
                exec(shard.replace(", ...", ""), sharding | {"block": block})
            fully_shard(model, mesh=mesh)
            exec(after, {"blocks": blocks, "model": model})
            with torch.profiler.profile() as profile:
                update(model)
            events = sorted(profile.events(), key=lambda event: event.time_range.start)
            names = {"c10d::_allgather_base_": "G", "aten::addmm": "f", "AddmmBackward0": "b"}
            return "".join(names.get(event.name, "") for event in events)

        dist.init_process_group("fake", store=FakeStore(), rank=0, world_size=2)
        mesh = init_device_mesh("cpu", (2,))
        yield run
        dist.destroy_process_group()

    def test_blocks_that_stay_are_gathered_once(self, gathers):
        twice, once = gathers(), gathers(edit_of("reshard_after_forward", False))
        assert (twice.count("G"), once.count("G")) == (6, 3)
        assert gathers(edit_of("reshard_after_forward", True)) == twice
        with applied(reshard_after_forward=False):
            assert gathers() == once
        with applied(reshard_after_forward=True):
            assert gathers(edit_of("reshard_after_forward", False)) == twice

    def test_blocks_are_gathered_ahead(self, gathers):
        assert gathers() == "GfGfGfGGbGbb"
        for edit in (
            edit_of("fsdp_prefetch", 2),
            by_hand({"fsdp_prefetch": 2}) + "prefetch(blocks)",
        ):
            assert gathers(after=edit) == "GGGfffGGGbbb"
        with applied(fsdp_prefetch=2):
            assert gathers() == "GGGfffGGGbbb"

    def test_nothing_is_gathered_ahead_in_an_evaluation(self, gathers):
        with applied(fsdp_prefetch=2):
            assert gathers(after="model.eval()").startswith("GfGfGf")

    @pytest.mark.parametrize("config", [{"reshard_after_forward": False}, {"fsdp_prefetch": 2}])
    def test_a_model_that_is_not_sharded_declines_them(self, config):
        with applied(**config), pytest.raises(Declined, match="fully_shard"):
            update()
