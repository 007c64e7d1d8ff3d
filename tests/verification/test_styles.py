"""However a script trains, a harmless change passes and a doubled loss behind clipping fails."""

import re

import pytest

from autotune.launch.plan import Plan, log_path
from autotune.launch.supervisor.job import run_job
from autotune.probes.fingerprint.format import Request
from autotune.verification import Verifier
from support.changes import STYLES, flag

slow = pytest.mark.slow


def first_failure(result):
    assert result.outcome == "different", result.verdict
    return next(check for check in result.checks if not check.passed)


def assert_tells_right_from_wrong(verifier):
    result = verifier.check(flag(unused=1))
    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict
    compared = {check.name for check in result.checks}
    assert {"samples", "global batch", "gradient", "weight change", "ranks"} <= compared

    failure = first_failure(verifier.check(flag(gain=2)))
    assert failure.detail == "the gradient is 2 times the reference's"


@slow
@pytest.mark.parametrize(
    "style", ["fsdp", "closure", "two-optimizers", "scaler", "fused-scaler", "zero", "compiled"]
)
def test_style(verifier, style):
    assert_tells_right_from_wrong(verifier(f"--style {style}", STYLES))


@slow
@pytest.mark.parametrize(("style", "ranks"), [("fsdp", 3), ("hybrid", 4)])
def test_shards_add_up_to_what_ddp_holds_whole(verifier, style, ranks):
    result = verifier("", STYLES, ranks).check(flag(style=style))

    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict


@slow
def test_the_second_optimizer_is_compared_too(verifier):
    result = verifier("--style two-optimizers", STYLES).check(flag(late_rate=0.02))

    assert first_failure(result).name == "learning rate"


@slow
@pytest.mark.parametrize("style", ["scaler", "fused-scaler"])
def test_gradients_are_compared_unscaled(verifier, style):
    result = verifier(f"--style {style}", STYLES).check(flag(first_scale=1024))

    assert result.passed, result.verdict


@slow
def test_updates_that_a_scaler_skips_are_outlasted(verifier):
    overflowing = verifier(f"--style scaler --first-scale {2**24}", STYLES)

    result = overflowing.check({"bucket_cap_mb": 0.001})

    assert result.passed, result.verdict
    assert result.updates == 21
    assert first_failure(overflowing.check(flag(gain=1.1))).name == "gradient"


@slow
@pytest.mark.parametrize("style", ["no-loader", "stream"])
def test_samples_without_an_index_are_known_by_content(verifier, style):
    unindexed = verifier(f"--style {style}", STYLES)

    assert unindexed.check({"bucket_cap_mb": 0.001}).passed
    assert first_failure(unindexed.check(flag(offset=2))).name == "samples"


@slow
def test_ranks_that_the_script_spawns(jobs):
    target = jobs.target(STYLES, "--style", "spawn", ranks=None)

    result = Verifier(target, jobs.new_folder(), updates=2).check({"bucket_cap_mb": 0.001})

    assert (result.passed, result.world_size) == (True, 2), result.verdict


@pytest.mark.gpu
@pytest.mark.parametrize("style", ["ddp", "fused-scaler"])
def test_on_a_gpu(jobs, style):
    target = jobs.target(STYLES, "--style", style, "--device", "cuda")

    assert_tells_right_from_wrong(Verifier(target, jobs.new_folder()))


@pytest.mark.parametrize(
    "stage", [*(pytest.param(stage, marks=slow) for stage in ("zero1", "zero2")), "zero3"]
)
def test_a_sharded_config_is_compared_through_its_save(verifier, stage):
    result = verifier("--steps 4 --save model.pt").check({"sharding": stage})

    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict
    assert {"gradient", "checkpoints", "saved state"} <= {check.name for check in result.checks}


@slow
def test_sharding_hides_no_wrong_gradient(verifier):
    result = verifier().check({"sharding": "zero3", **flag(fault="unscaled")})

    assert first_failure(result).detail == "the gradient is 2 times the reference's"


@slow
@pytest.mark.parametrize(("style", "config"), [("fsdp", {}), ("ddp", {"sharding": "zero3"})])
def test_recording_adds_no_collective(jobs, style, config):
    counts = []
    for request in (None, Request(updates=100)):
        plan = Plan(config, str(jobs.new_folder()), fingerprint=request)
        outcome = run_job(jobs.target(STYLES, "--style", style), plan)
        assert outcome.failure is None, outcome.failure.as_error()
        counts.append(re.findall(r"(\d+) collectives", log_path(outcome.folder, 0).read_text()))

    assert counts[0] == counts[1]
    assert int(counts[0][0]) > 60
