"""A script whose own rounding hides a difference, or feigns one, is compared with less of it."""

import contextlib
import itertools

import pytest
import torch

from autotune.launch.target import Target
from autotune.probes.fingerprint.format import Request
from autotune.probes.fingerprint.recorder import Recorder
from autotune.probes.runtime.sources import new_runtime
from autotune.reports.record import Steadying
from autotune.verification import Verifier
from autotune.verification.numerics import AmplifiedRounding
from autotune.verification.run_cache import RunCache
from autotune.verification.steadying import steadily
from support.jobs import SCRIPTS
from support.virtual_gpu import VirtualGpu
from support.virtual_training import Script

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
# Its scores share an offset beside which bf16 cannot tell the margin.
HINGE = """
    import torch
    from torch import nn

    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(32, 64), nn.Tanh(), nn.Linear(64, 1))
    nn.init.constant_(model[2].bias, 100.0)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(20):
        better, worse = model(torch.randn(64, 32)), model(torch.randn(64, 32))
        optimizer.zero_grad()
        (0.05 - better + worse).relu().mean().backward()
        optimizer.step()
"""
CHANNELS_LAST, BF16 = {"channels_last": True}, {"precision": "bf16"}
DEEP = SCRIPTS / "verification" / "deep.py"


def with_flags(**flags):
    return CHANNELS_LAST | {"script_args": flags}


@pytest.mark.slow
def test_under_autocast_a_harmless_change_passes_and_a_wrong_one_fails(verifier):
    deep = verifier("--autocast", DEEP, ranks=None)
    harmless, wrong = deep.check(CHANNELS_LAST), deep.check(with_flags(scale=1.05))

    assert harmless.outcome == "same", harmless.verdict
    assert wrong.outcome == "different", wrong.verdict
    for result in (harmless, wrong):
        assert "Both runs had autocast and TF32 off, and any ReLU" in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize(
    ("flags", "outcome"), [("", "same"), ("--fault needs-zeros", "inconclusive")]
)
def test_a_script_that_cannot_run_in_float32_is_only_smoothed(verifier, flags, outcome):
    result = verifier(f"--autocast --needs-autocast {flags}", DEEP, ranks=None).check(CHANNELS_LAST)

    assert result.outcome == outcome, result.verdict
    assert "differs from its own repeat" in result.verdict
    assert "TF32 off" not in result.verdict


@pytest.mark.slow
def test_a_script_that_cannot_be_smoothed_is_compared_in_float32(verifier):
    result = verifier("--autocast --lr 1e-7 --fault needs-zeros", DEEP, ranks=None).check(
        CHANNELS_LAST
    )

    assert result.outcome == "same", result.verdict
    assert "Both runs had autocast and TF32 off, since" in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize(("fault", "outcome"), [("none", "same"), ("stale-gradient", "different")])
def test_a_floor_that_rises_after_the_first_update_hides_nothing(verifier, fault, outcome):
    result = verifier("", DEEP, ranks=None).check(with_flags(fault=fault))

    assert result.outcome == outcome, result.verdict
    assert "smoothed" in result.verdict


def test_bf16_passes_on_a_deep_net_in_three_launches_of_a_search(search_check, jobs):
    result, launches = search_check(jobs.target(DEEP, ranks=None), BF16)

    assert (result.outcome, result.effect) == ("same", "lossy"), result.verdict
    assert "a gradient that this precision moves by" in result.verdict
    gradient = next(check for check in result.checks if check.name == "gradient")
    assert gradient.error < gradient.tolerance <= 0.25
    assert ["smoothed" in title for title in launches] == [False, True, True]


@pytest.mark.slow
@pytest.mark.parametrize("fault", ["offset-input", "lost-gradient"])
def test_what_bf16_does_spoil_still_fails(search_check, jobs, fault):
    result, _ = search_check(jobs.target(DEEP, "--fault", fault, ranks=None), BF16)

    assert result.outcome == "different", result.verdict


@pytest.mark.slow
def test_a_loss_is_not_smoothed(search_check, jobs):
    result, _ = search_check(jobs.target(jobs.script(HINGE), ranks=None), BF16)

    assert result.outcome == "different", result.verdict


@pytest.mark.slow
def test_a_search_does_not_try_the_script_s_own_draws_first(search_check, jobs):
    result, launches = search_check(jobs.target(DEEP, "--autocast", ranks=None), CHANNELS_LAST)

    assert result.passed, result.verdict
    assert all("noise fixed" in title for title in launches)
    assert ["in float32" in title for title in launches] == [False, False, True, True]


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
    for float32, smooth in itertools.product((False, True), repeat=2):
        with contextlib.closing(new_runtime()) as runtime:
            Recorder(runtime, Request(5, draws, float32=float32, smooth=smooth), tmp_path)
            tags.add(torch.compiler.config.cache_key_tag)
    assert len(tags) == 4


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


def test_a_floor_that_steadying_does_not_lower_leaves_the_runs_as_they_are():
    runs, ways = RunCache(None, {}, 5), []
    runs.rounds_coarsely = True

    def compare():
        ways.append(runs.steadying.describe())
        if runs.may_steady:
            raise AmplifiedRounding("differs from its own repeat")

    assert steadily(runs, compare, may_widen=True).way == Steadying()
    assert list(map(bool, ways)) == [False, True, False]
