"""The verdicts, on real ranks."""

import pytest

from autotune.knobs import KNOBS
from autotune.verification import Verifier, verify
from support.changes import ALSO_WRONG, EXACT, MERGED, TAGGER, WRONG, flag

slow = pytest.mark.slow


def cases(table, *marks):
    return [pytest.param(value, id=name, marks=marks) for name, value in table.items()]


def failed(result):
    return [check.name for check in result.checks if not check.passed]


def named(result, name):
    return next(check for check in result.checks if check.name == name)


def assert_passes(result, effect):
    assert (result.passed, result.outcome, result.effect) == (True, "same", effect), result.verdict


@pytest.mark.parametrize("wrong", cases(WRONG) + cases(ALSO_WRONG, slow))
def test_a_wrong_change_fails_and_is_named(verifier, wrong):
    result = verifier(wrong.flags, updates=wrong.updates).check(wrong.config)

    assert (result.passed, result.outcome) == (False, "different"), result.verdict
    assert failed(result)[0] == wrong.check, result.verdict
    assert wrong.says in result.verdict


@pytest.mark.parametrize("config", cases(EXACT))
def test_an_exact_change_passes(verifier, config):
    assert_passes(verifier().check(config), "recounted" if config == MERGED else "exact")


@slow
@pytest.mark.parametrize(("flags", "ranks"), [("", 3), ("--bf16", 2)])
@pytest.mark.parametrize(
    "name", ["deferred sync", "small buckets, as views", "merged micro-batches"]
)
def test_an_exact_change_passes_where_sums_round_otherwise(verifier, name, flags, ranks):
    result = verifier(flags, ranks=ranks).check(EXACT[name])

    assert_passes(result, "recounted" if EXACT[name] == MERGED else "exact")
    assert result.world_size == ranks


@slow
def test_a_scripts_own_bf16_hides_no_small_fault(verifier):
    result = verifier("--bf16").check(flag(fault="slightly-scaled"))

    assert result.outcome == "different", result.verdict
    assert "is 1.002 times the reference's. It was compared with autocast off" in result.verdict


def test_the_verdict_says_what_was_compared_and_no_more(verifier):
    result = verifier().check(MERGED)

    assert result.updates == 5
    assert result.verdict.startswith("Over 5 updates the samples, global batch and learning rate")
    assert "This says nothing of final accuracy." in result.verdict
    assert not result.to_the_end
    assert named(result, "global batch").detail.startswith("16 samples")
    assert named(result, "ranks").detail == "all hold the same weights"
    gradient = named(result, "gradient")
    assert 0 < gradient.error < 1e-5
    assert (gradient.noise, gradient.tolerance) in ((None, 1e-4), (None, 1e-3))


def test_a_config_that_needs_no_noise_floor_costs_one_run(jobs):
    folder = jobs.new_folder()
    verifier = Verifier(jobs.target(TAGGER), folder)

    for config in ({"defer_gradient_sync": True}, MERGED):
        assert verifier.check(config).passed

    runs = ["01-reference", "02-config", "03-config"]
    assert sorted(path.name for path in folder.iterdir()) == runs


def test_enough_steps_reach_the_evaluation_and_the_save(verifier, jobs):
    to_the_end = verifier("--steps 4 --save model.pt")

    result = to_the_end.check({"defer_gradient_sync": True})

    assert_passes(result, "exact")
    assert (result.updates, result.to_the_end) == (4, True)
    assert "to the script's end" in result.verdict
    assert named(result, "checkpoints").detail.endswith("1 save")
    assert not list(jobs.project.iterdir())


@slow
def test_a_safetensors_file_is_compared_too(verifier):
    result = verifier("--steps 4 --save model.safetensors").check(flag(fault="stale-checkpoint"))

    assert failed(result) == ["checkpoints", "saved state"]
    assert "`head.weight` is not the weight that the run has then" in result.verdict


def test_a_crash_after_the_last_update_is_not_a_pass(verifier):
    result = verifier("--steps 4 --save model.pt").check(flag(fault="crash-at-the-end"))

    assert (result.passed, result.outcome) == (False, "error")
    assert "the evaluation went wrong" in result.verdict
    assert "Traceback" in result.detail


@slow
def test_a_long_run_is_compared_to_its_last_update(verifier):
    result = verifier("--steps 45 --save model.pt", updates=1000).check(MERGED)

    assert_passes(result, "recounted")
    assert named(result, "gradient").through == result.updates == 45


@slow
def test_a_loader_that_is_read_ahead_has_the_same_samples(verifier):
    assert_passes(verifier("--read-ahead").check(MERGED), "recounted")


def test_a_declined_key_is_reported_as_such(verifier):
    result = verifier().check({"precision": "tf32"})

    assert (result.passed, result.outcome) == (False, "declined")
    assert "`precision`: TF32 needs a CUDA device" in result.verdict


def test_a_mask_of_infinities_is_compared_like_any_buffer(jobs):
    source = """
        import argparse, torch
        parser = argparse.ArgumentParser()
        parser.add_argument("--diagonal", type=int, default=1)
        model = torch.nn.Linear(4, 4)
        mask = torch.full((4, 4), -torch.inf).triu(parser.parse_args().diagonal)
        model.register_buffer("mask", mask)
        optimizer = torch.optim.Adam(model.parameters())
        for step in range(8):
            model(torch.ones(2, 4)).square().sum().backward()
            optimizer.step()
            torch.save(model.state_dict(), "model.pt")
    """
    verifier = Verifier(jobs.target(jobs.script(source), ranks=None), jobs.new_folder())
    assert_passes(verifier.check({"fused_optimizer": True}), "exact")
    assert not named(verifier.check({"script_args": {"diagonal": 2}}), "buffers").passed


def test_a_script_that_fails_by_itself_proves_nothing(jobs):
    script = jobs.script("raise SystemExit('no data')")

    result = verify(jobs.target(script), {"num_workers": 1}, jobs.new_folder())

    assert (result.passed, result.outcome) == (False, "inconclusive")
    assert "no data" in result.detail


class TestResampled:
    RANDOM = "--dropout 0.2 --augment 0.2"

    def test_other_draws_pass_as_resampled(self, verifier):
        result = verifier(self.RANDOM).check({"num_workers": 1, "accumulation_steps": 4})

        assert_passes(result, "resampled")
        assert named(result, "gradient").error < 1e-5
        assert "with dropout off" in result.verdict

    def test_the_same_draws_pass_as_exact(self, verifier):
        assert_passes(verifier(self.RANDOM).check({"defer_gradient_sync": True}), "exact")

    def test_keys_that_claim_to_leave_the_draws_alone_do(self, verifier):
        config = {key: knob.examples[0] for key, knob in KNOBS.items() if knob.leaves_draws}
        # These are declined without a GPU.
        del config["pin_memory"], config["non_blocking"]

        assert_passes(verifier(self.RANDOM).check(config), "exact")

    @slow
    @pytest.mark.parametrize(
        ("config", "check"),
        [(flag(dropout=0.3), "dropout"), (flag(average="tokens"), "gradient")],
    )
    def test_draws_excuse_nothing_else(self, verifier, config, check):
        result = verifier(self.RANDOM).check({"num_workers": 1, **config})

        assert failed(result)[0] == check

    def test_noise_inside_the_model_is_fixed_and_hides_no_fault(self, verifier):
        noisy = verifier("--jitter 0.1 --drop-path 0.2 --augment 0.2")

        result = noisy.check({**MERGED, "num_workers": 1})

        assert_passes(result, "recounted")
        assert named(result, "gradient").error < 1e-5
        assert "the model's own noise fixed" in result.verdict
        assert failed(noisy.check({**MERGED, **flag(average="tokens")}))[0] == "gradient"

    @slow
    @pytest.mark.parametrize(
        "config",
        [{"accumulation_steps": 4, "activation_checkpointing": True}, {"balance": "speed"}],
    )
    def test_stochastic_depth_is_the_same_in_any_part_of_a_batch(self, verifier, config):
        assert_passes(verifier("--drop-path 0.2").check(config), "resampled")

    @slow
    def test_mixup_is_exact_with_workers_and_proves_nothing_across_micro_batches(self, verifier):
        mixing = verifier(f"--mixup --lazy-sampler {self.RANDOM}")

        result = mixing.check({"num_workers": 1, "accumulation_steps": 4})
        assert_passes(result, "resampled")
        assert named(result, "gradient").error < 1e-5

        result = mixing.check(MERGED)
        assert (result.passed, result.outcome) == (False, "inconclusive"), result.verdict
        assert "cannot be pinned" in result.verdict

    @slow
    def test_exact_keys_are_also_checked_with_dropout_on(self, verifier):
        forgetful = verifier(f"--fault forgets-masks {self.RANDOM}")

        result = forgetful.check({"num_workers": 1, "activation_checkpointing": True})

        assert result.outcome == "different", result.verdict
        alone = "`activation_checkpointing` alone, and the script's own random draws"
        assert alone in result.verdict


class TestLossy:
    @pytest.mark.parametrize(
        "config",
        [{"precision": "bf16"}, pytest.param({"gradient_compression": "fp16"}, marks=slow)],
    )
    def test_it_passes_within_a_stated_bound(self, verifier, config):
        result = verifier().check(config)

        assert_passes(result, "lossy")
        gradient = named(result, "gradient")
        assert 1e-5 < gradient.error < gradient.tolerance < 0.3
        assert "allowed" in result.verdict
        assert "finite loss" in result.verdict

    @pytest.mark.parametrize(
        ("fault", "check"), [("unscaled", "gradient"), pytest.param("nan", "loss", marks=slow)]
    )
    def test_the_bound_can_be_broken(self, verifier, fault, check):
        result = verifier().check({"precision": "bf16", **flag(fault=fault)})

        assert failed(result)[0] == check

    @slow
    def test_it_hides_no_other_key(self, verifier):
        config = {"gradient_compression": "bf16", **flag(entropy=1e-3)}

        result = verifier().check(config)

        assert (result.outcome, result.config) == ("different", config)
        assert "with `script_args` alone" in result.verdict


class TestNoise:
    def test_an_unseeded_script_is_given_a_seed(self, verifier):
        unseeded = verifier("--unseeded --dropout 0.1 --augment 0.2")

        result = unseeded.check({"defer_gradient_sync": True})

        assert_passes(result, "exact")
        assert named(result, "gradient").error < 1e-5

    @slow
    def test_noise_that_no_seed_controls_widens_the_tolerance(self, verifier):
        noisy = verifier("--entropy 0.001 --smooth")

        result = noisy.check({"defer_gradient_sync": True})

        assert_passes(result, "exact")
        assert named(result, "gradient").noise > 1e-4
        assert "run-to-run noise" in result.verdict
        assert failed(noisy.check(flag(fault="unscaled")))[0].startswith("gradient")

    @slow
    def test_too_much_noise_is_no_pass_and_hides_no_other_fault(self, verifier):
        noisy = verifier("--entropy 1")

        result = noisy.check({"defer_gradient_sync": True})

        assert (result.passed, result.outcome) == (False, "inconclusive")
        assert "differs from its own repeat" in result.verdict
        assert failed(noisy.check(flag(fault="shifted-schedule"))) == ["learning rate"]


class TestOutOfMemory:
    @staticmethod
    def verify(jobs, room, config):
        target = jobs.target(TAGGER, "--room", room, "--accumulate", 1, "--batch", 8)
        return verify(target, config, jobs.new_folder())

    @slow
    def test_the_least_part_that_fits_stands_in(self, jobs):
        result = self.verify(jobs, 4, {"accumulation_steps": 4, "defer_gradient_sync": True})

        assert result.passed, result.verdict
        assert result.reference == {"accumulation_steps": 4}
        assert "run out of memory, so the reference was accumulation_steps: 4" in result.verdict

    @slow
    def test_a_single_key_is_compared_with_a_milder_change(self, jobs):
        result = self.verify(jobs, 4, {"accumulation_steps": 8})

        assert result.passed, result.verdict
        assert result.reference == {"accumulation_steps": 2}

    @slow
    def test_a_config_is_never_its_own_reference(self, jobs):
        result = self.verify(jobs, 1, {"accumulation_steps": 8})

        assert (result.passed, result.outcome, result.reference) == (False, "inconclusive", {})
        assert "out of memory" in result.verdict
