"""How many launches a search needs to verify a config, and that it misses nothing for it."""

import pytest

from autotune.launch.supervisor.launcher import Launcher
from autotune.probes.fingerprint.format import Request
from autotune.verification import SearchVerifier
from autotune.verification.runner import Runner
from autotune.verification.verifier import UPDATES
from support.changes import TAGGER

FUSED = {"fused_optimizer": True}
SCRIPT = """
    import random, sys, time, torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            draw = random.Random(time.time_ns() if "clock" in sys.argv else 1)
            return (torch.full((4,), draw.random()) for _ in range(64))

    model = torch.nn.Linear(4, 4)
    if "nan" in sys.argv:
        model.bias.data.fill_(torch.nan)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(Stream(), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
"""


@pytest.fixture
def check(jobs):
    def verify(target, config):
        """Also the launches that it takes, beyond the one in which a search times its trials."""
        launcher = Launcher(target, (), lambda target: None)
        runner = Runner(launcher, jobs.new_folder(), 240, lambda title, progress: None)
        launches = []

        def launch(title, config, request):
            if (config, request) != ({}, Request(UPDATES, "fixed")):
                launches.append(title)
            return runner.run(title, config, request)

        return SearchVerifier(launch, {}).check(config), launches

    return verify


def test_keys_that_leave_the_draws_alone_take_one_launch_in_spite_of_dropout(check, jobs):
    target = jobs.target(TAGGER, "--dropout", 0.2, "--augment", 0.2)

    result, launches = check(target, {"defer_gradient_sync": True, **FUSED})

    assert (result.passed, result.effect, launches) == (True, "exact", ["config, noise fixed"])
    assert "with dropout off" in result.verdict


def test_a_model_that_may_skip_layers_keeps_its_own_draws(check, jobs):
    result, launches = check(jobs.target(TAGGER, "--drop-path", 0.2), FUSED)

    assert (result.passed, result.effect, launches) == (True, "exact", ["reference", "config"])


def test_a_recomputation_with_other_dropout_masks_fails(check, jobs):
    target = jobs.target(TAGGER, "--dropout", 0.2, "--fault", "forgets-masks")

    result, _ = check(target, {"activation_checkpointing": True, **FUSED})

    assert result.outcome == "different", result.verdict


@pytest.mark.parametrize(("seed", "count"), [("own", 1), ("clock", 3)])
def test_a_stream_is_seeded_only_if_it_does_not_repeat_itself(check, jobs, seed, count):
    result, launches = check(jobs.target(jobs.script(SCRIPT), seed, ranks=None), FUSED)

    assert (result.passed, result.effect, len(launches)) == (True, "exact", count), result.verdict


@pytest.mark.slow
def test_no_noise_floor_is_measured_for_weights_that_are_not_finite(check, jobs):
    script = jobs.script(SCRIPT.replace("DataLoader(Stream(),", "DataLoader(list(Stream()),"))

    result, launches = check(jobs.target(script, "nan", ranks=None), FUSED)

    assert (result.outcome, launches) == ("inconclusive", ["reference", "config"])
    assert "not finite" in result.verdict
