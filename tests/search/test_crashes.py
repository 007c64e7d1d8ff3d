"""Failures that come only after some training, such as at an epoch's end."""

import math

import pytest

from autotune.launch.local.failures import JobFailure
from autotune.search.blocks import Unusable
from autotune.search.budget import Budget
from autotune.search.exploring import Explorer
from autotune.search.journal import Journal
from autotune.search.options import Options
from support.searches import runner_for

CRASH = JobFailure("error", "rank 1 failed: RuntimeError: at step 7")
STATIC, FUSED = {"static_graph": True}, {"fused_optimizer": True}
BOTH = [*STATIC, *FUSED]
FAILS_LATER = """
import itertools, os, signal, sys, time, torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
for update in itertools.count():
    if update == 120 and (sys.argv[1] == "always" or optimizer.param_groups[0]["fused"]):
        assert sys.argv[2] == "killed", "no validation set"
        os.kill(os.getpid(), signal.SIGSEGV)
    time.sleep(0.005)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""


@pytest.fixture(autouse=True)
def two_gains(machine):
    machine.compute = lambda config: 0.85 ** len(config.keys() & BOTH)


def notes(result, words):
    return [note for note in [*result.script_faults, *result.notes] if words in note]


@pytest.mark.parametrize("update", [82, 90, 106])
def test_a_winner_that_fails_at_the_same_place_again_is_not_recommended(machine, simulate, update):
    machine.fails_at = lambda config: (CRASH, update if config else math.inf)
    result = simulate(knobs=[*STATIC])
    assert result.recommended.config == {}
    assert result.trials[1].reason == f"when it was run again, {CRASH.headline}"
    assert result.launches == 3


@pytest.mark.parametrize("update", [50, 70, 90])
def test_the_scripts_own_failure_is_named_and_costs_no_change(machine, simulate, update):
    machine.fails_at = lambda config: (CRASH, update)
    result = simulate(knobs=BOTH)
    assert result.recommended.config == STATIC | FUSED
    (note,) = result.script_faults
    assert f"The script fails by itself within {update} updates" in note
    assert CRASH.headline in note
    assert not notes(result, "before it had found the cause")
    failed = [trial.reason for trial in result.trials if trial.state == "failed"]
    assert failed == [f"the script's own failure cut it off: {CRASH.headline}"] * (update == 70)


def test_a_failure_that_does_not_come_again_is_forgiven_and_told(machine, simulate):
    machine.fails = lambda config: config and machine.runs.count(config) == 3 and CRASH
    result = simulate(knobs=[*STATIC])
    assert (result.recommended.config, result.launches) == (STATIC, 3)
    (note,) = notes(result, "failed once with static_graph: true")
    assert CRASH.headline in note


@pytest.mark.parametrize("launch", [2, 3], ids=["the config's replay", "the script's own"])
def test_a_failure_is_told_if_the_search_ends_while_checking_it(machine, simulate, launch):
    def interrupt(count):
        if machine.launches == launch - 1 and machine.runs.count(STATIC) >= 3:
            raise KeyboardInterrupt

    machine.fails = lambda config: machine.runs.count(STATIC) >= 3 and CRASH
    machine.on_run = interrupt
    (note,) = notes(simulate(knobs=[*STATIC]), "before it had found the cause")
    assert CRASH.headline in note


def test_the_scripts_own_error_far_earlier_in_the_run_is_the_configs_fault(machine, simulate):
    machine.fails_at = lambda config: (CRASH, 50)
    machine.fails = lambda config: config and CRASH
    result = simulate(knobs=[*STATIC])
    assert notes(result, "The script fails by itself")
    assert [trial.reason for trial in result.trials] == [None, CRASH.headline]
    assert machine.runs.count(STATIC) == 1


def test_the_scripts_own_hang_is_known_again_at_another_stage(machine, simulate):
    def hang(config):
        when = "warming up after 15" if config else "measuring after 52.5"
        return JobFailure("timeout", f"still {when} s, so it was stopped"), 90

    machine.fails_at = hang
    result = simulate(knobs=BOTH)
    assert result.recommended.config == STATIC | FUSED
    assert notes(result, "The script fails by itself")


def test_the_failure_of_the_baselines_stand_in_is_not_the_scripts_own(two_faults, simulate):
    two_faults.capacity_gib = 44
    two_faults.fails_at = lambda c: (CRASH, 35 if c.get("sharding") == "zero1" else math.inf)
    result = simulate(knobs=["sharding", "num_workers"])
    assert not notes(result, "The script fails by itself")
    assert result.trials[1].reason == f"when it was run again, {CRASH.headline}"


def test_the_scripts_own_failure_in_the_only_trial_does_not_hide_its_gain(machine, simulate):
    machine.fails_at = lambda config: (CRASH, 70)
    result = simulate(knobs=[*STATIC])
    assert result.recommended.config == STATIC
    assert result.trials[1].reason == f"the script's own failure cut it off: {CRASH.headline}"


@pytest.mark.parametrize("declines", [False, True])
def test_a_value_that_has_failed_late_does_not_win_in_another_config(
    two_faults, simulate, declining, declines
):
    failure = declining("num_workers") if declines else CRASH
    two_faults.noise = 0.02
    two_faults.fails_at = lambda c: (failure, 100 if c.get("num_workers") else math.inf)
    assert "num_workers" not in simulate(trials=10).recommended.config


@pytest.mark.slow
@pytest.mark.parametrize(
    ("when", "how"), [("always", "raised"), ("fused", "raised"), ("fused", "killed")]
)
def test_real_ranks_are_run_as_far_again_to_find_the_culprit(jobs, when, how):
    runner, folder = runner_for(jobs, jobs.target(jobs.script(FAILS_LATER), when, how, ranks=None))
    options = Options(trials=1, warmup=3, steps=20)
    explorer, blamed = Explorer(runner, Journal(folder), options, folder, Budget()), None
    try:
        explorer.prepare()
        # On a busy machine, a killed rank's last pulse may be too old for the first replay.
        while runner.launches < 8 and not explorer.blocks.crashes.script_faults:
            explorer.blocks.ms("", FUSED)
    except Unusable as error:
        blamed = error.config
    finally:
        runner.stop(at_once=True)
    faults = explorer.blocks.crashes.script_faults.values()
    own = [note for note in faults if "by itself within 120 updates" in note]
    assert (blamed, len(own)) == ((None, 1) if when == "always" else (FUSED, 0))
