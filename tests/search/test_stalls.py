"""One block that stalls by chance, as for a save or a flushed log, in a simulated search."""

import pytest

FUSED = {"fused_optimizer": True}
# Of a step's 91.5 ms, 80 are compute.
GAIN = 91.5 / (91.5 - 80 * 0.2)


def stall(machine, stalled, block, fused):
    """In that block of that config, counted from its first one beside the other."""

    def compute(config):
        since = machine.runs.index(FUSED) if FUSED in machine.runs else len(machine.runs)
        stalls = config == stalled and machine.runs[since:].count(config) == block
        return (fused if config else 1.0) * (3 if stalls else 1)

    machine.noise, machine.compute = 0.03, compute


@pytest.mark.parametrize("block", [2, 3, 4])
def test_a_stall_in_the_winners_first_rounds_does_not_lose_the_gain(machine, simulate, block):
    stall(machine, FUSED, block, fused=0.8)
    assert simulate(knobs=[*FUSED]).recommended.config == FUSED


@pytest.mark.parametrize("block", [2, 3, 4])
def test_a_stall_in_the_baselines_rounds_does_not_pass_for_gain(machine, simulate, block):
    stall(machine, {}, block, fused=0.8)
    result = simulate(knobs=[*FUSED])
    assert result.recommended.speedup == pytest.approx(GAIN, rel=0.03)
    shown = result.baseline.step_ms / result.recommended.step_ms
    assert shown == pytest.approx(result.recommended.speedup)


def test_a_stall_beside_a_trial_does_not_make_it_look_fast(machine, simulate):
    stall(machine, {}, 1, fused=0.97)
    baseline, trial = simulate(knobs=[*FUSED]).trials
    assert trial.step_ms == pytest.approx(baseline.step_ms, rel=0.1)


@pytest.mark.parametrize("stall_ms", [200.0, 2000.0])
def test_a_stall_in_a_trials_first_block_does_not_lose_the_gain(machine, simulate, stall_ms):
    machine.compute = lambda config: 0.8 if config else 1.0
    machine.stall_ms = lambda config: stall_ms * (machine.runs.count(FUSED) == 1 and bool(config))
    assert simulate(knobs=[*FUSED]).recommended.speedup == pytest.approx(GAIN, rel=0.01)


def test_a_config_that_stalls_in_every_block_is_pruned_after_its_second(machine, simulate):
    machine.compute = lambda config: 0.8 if config else 1.0
    machine.stall_ms = lambda config: 2000.0 * bool(config)
    assert simulate(knobs=[*FUSED]).trials[1].state == "pruned"
    assert machine.runs.count(FUSED) == 2


def test_a_config_that_keeps_stalling_is_not_recommended(machine, simulate):
    machine.noise = 0.03
    machine.compute = lambda c: 1.0 if not c else 0.8 if machine.runs.count(c) % 3 else 2.4
    assert simulate(knobs=[*FUSED]).recommended.config == {}


@pytest.mark.parametrize("turn", range(3))
def test_a_config_that_ends_the_baselines_recurring_stalls_is_recommended(machine, simulate, turn):
    def compute(config):
        if config:
            return 0.9 if machine.runs.count(config) == 1 else 1.0
        return 3.0 if FUSED in machine.runs and machine.runs.count({}) % 3 == turn else 1.0

    machine.compute = compute
    assert simulate(knobs=[*FUSED]).recommended.config == FUSED
