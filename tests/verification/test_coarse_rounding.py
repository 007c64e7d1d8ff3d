"""A script whose own rounding hides a difference, or feigns one, is compared in float32."""

import contextlib

import pytest
import torch

from autotune.launch.supervisor.launcher import Launcher
from autotune.launch.target import Target
from autotune.probes.fingerprint.format import Request
from autotune.probes.fingerprint.recorder import Recorder
from autotune.probes.runtime.sources import new_runtime
from autotune.verification import SearchVerifier, Verifier
from autotune.verification.runner import Runner
from support.virtual_gpu import VirtualGpu
from support.virtual_training import Script

SCRIPT = """
    import argparse, torch
    from torch import nn

    parser = argparse.ArgumentParser()
    parser.add_argument("--scale", type=float, default=1.0)
    parser.add_argument("--needs-autocast", action="store_true")
    args = parser.parse_args()
    torch.manual_seed(0)
    layers = [(nn.Conv2d(16, 16, 3, padding=1), nn.BatchNorm2d(16), nn.ReLU()) for _ in range(10)]
    model = nn.Sequential(*sum(layers, ()), nn.Flatten(), nn.Linear(16 * 64, 4))
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-5)
    for _ in range(20):
        with torch.autocast("cpu", torch.bfloat16):
            assert torch.is_autocast_enabled("cpu") or not args.needs_autocast
            loss = nn.functional.cross_entropy(model(torch.randn(4, 16, 8, 8)), torch.arange(4))
        optimizer.zero_grad()
        (args.scale * loss).backward()
        optimizer.step()
"""
# The largest gradient just fits in fp16 at the scaler's second scale.
AT_THE_EDGE = """
    import argparse, torch

    parser = argparse.ArgumentParser()
    parser.add_argument("--rounding", type=float, default=1.0)
    parser.add_argument("--scale", type=float, default=1.0)
    args = parser.parse_args()
    model = torch.nn.Linear(4, 1, bias=False)
    optimizer, scaler = torch.optim.SGD(model.parameters(), 0.01), torch.amp.GradScaler("cpu")
    for _ in range(20):
        with torch.autocast("cpu", torch.float16):
            loss = args.scale * model(torch.tensor([[1.999, 1.0, 0.5, 0.2]])).float().sum()
            loss = loss * (args.rounding if torch.is_autocast_enabled("cpu") else 1)
        optimizer.zero_grad()
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
"""
CHANNELS_LAST = {"channels_last": True}


@pytest.fixture
def verifier_of(jobs):
    script = str(jobs.script(SCRIPT))
    return lambda *flags: Verifier(Target.parse([script, *flags], None), jobs.new_folder())


@pytest.mark.slow
def test_a_harmless_change_passes_and_a_wrong_one_fails(verifier_of):
    verifier = verifier_of()
    harmless = verifier.check(CHANNELS_LAST)
    wrong = verifier.check(CHANNELS_LAST | {"script_args": {"scale": 1.05}})

    assert harmless.outcome == "same", harmless.verdict
    assert wrong.outcome == "different", wrong.verdict
    for result in (harmless, wrong):
        assert "Both runs had autocast and TF32 off" in result.verdict


@pytest.mark.slow
def test_a_script_that_cannot_run_in_float32_stays_inconclusive(verifier_of):
    result = verifier_of("--needs-autocast").check(CHANNELS_LAST)

    assert result.outcome == "inconclusive"
    assert "differs from its own repeat" in result.verdict


@pytest.mark.slow
def test_a_search_does_not_try_the_script_s_own_draws_first(jobs):
    launcher = Launcher(Target.parse([str(jobs.script(SCRIPT))], None), (), lambda target: None)
    runner, requests = Runner(launcher, jobs.new_folder(), 240, lambda title, progress: None), []

    def launch(title, config, request):
        requests.append(request)
        return runner.run(title, config, request)

    assert SearchVerifier(launch, {}).check(CHANNELS_LAST).passed
    assert {each.draws for each in requests} == {"fixed"}
    assert sum(not each.float32 for each in requests) == 3


@pytest.mark.slow
def test_one_overflow_more_is_no_difference_and_hides_none(jobs):
    verifier = Verifier(Target.parse([str(jobs.script(AT_THE_EDGE))], None), jobs.new_folder())
    tipped = verifier.check({"script_args": {"rounding": 1.001}})
    doubled = verifier.check({"script_args": {"scale": 2.0}})

    assert tipped.outcome == "same", tipped.verdict
    assert "at another loss scale" in tipped.verdict
    assert "the gradient is 2 times the reference's" in doubled.verdict


@pytest.mark.parametrize("draws", ["natural", "fixed"])
def test_such_a_run_shares_no_compiled_graph_with_another(tmp_path, draws):
    tags = set()
    for float32 in (False, True):
        with contextlib.closing(new_runtime()) as runtime:
            Recorder(runtime, Request(5, draws, float32=float32), tmp_path)
            tags.add(torch.compiler.config.cache_key_tag)
    assert len(tags) == 2


def test_such_a_run_has_no_tf32_whatever_the_script_has_set(tmp_path, request):
    cudnn = torch.backends.cudnn
    request.addfinalizer(lambda: setattr(cudnn, "allow_tf32", True))
    request.addfinalizer(lambda: torch.set_float32_matmul_precision("highest"))
    with VirtualGpu().installed() as gpu, contextlib.closing(new_runtime()) as runtime:
        recorder = Recorder(runtime, Request(5, float32=True), tmp_path)
        recorder.attach(lambda peers: None, lambda peers: None)
        torch.set_float32_matmul_precision("high")
        Script(gpu).step()

    assert (cudnn.allow_tf32, torch.backends.cuda.matmul.allow_tf32) == (False, False)
    assert cudnn.conv.fp32_precision == cudnn.rnn.fp32_precision == "ieee"
