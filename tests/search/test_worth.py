"""What the report says of each change and of each trial agrees with the rest of it."""

import math
from types import SimpleNamespace

import pytest

from autotune.reports.search_outline import describe_trial
from autotune.search.evidence import Evidence

VIEW, STATIC = "gradient_as_bucket_view", "static_graph"


def scaled_by(gains):
    return lambda config: 1 / math.prod(gains.get(key, 1) for key in config)


def test_a_lossy_change_is_worth_what_it_adds_to_the_best_exact_config(machine, simulate):
    gains = {VIEW: 1.15, "precision": 1.1}
    machine.compute, machine.noise = scaled_by(gains), 0.05
    results = [simulate(knobs=[*gains], accept=["lossy"], seed=seed) for seed in range(6)]
    both = [each for each in results if set(each.recommended.config) == {VIEW, "precision"}]
    assert len(both) >= 4
    for result in both:
        worth = {change.key: change.worth for change in result.recommended.changes}
        added = result.recommended.speedup / result.best_exact.speedup
        assert worth["precision"] == pytest.approx(added)


@pytest.mark.parametrize(("noise", "worth"), [(0.07, 1.12), (0.01, 1.2)])
def test_other_configs_pairs_count_unless_the_change_acts_otherwise_there(noise, worth):
    blocks = SimpleNamespace(noise=lambda: noise, of=lambda config: [SimpleNamespace(ms=10)])
    evidence = Evidence(blocks, lambda before, after: 1.03)
    without, config = {STATIC: True}, {STATIC: True, VIEW: True}
    evidence.add({}, {VIEW: True}, [1.1] * 8)
    evidence.add(without, config, [1.2] * 2)
    assert evidence.overall(without, config).typical == pytest.approx(worth, abs=0.002)


def test_a_trial_between_the_recommended_one_and_its_source_has_its_reason(machine, simulate):
    def compute(config):
        is_lucky = STATIC in config and sum(STATIC in run for run in machine.runs) == 1
        return scaled_by({VIEW: 1.3, "align_gc": 1.005, STATIC: 1.15 if is_lucky else 1})(config)

    machine.compute = compute
    result = simulate(knobs=[], tune={VIEW: [True], "align_gc": [True], STATIC: [True]})
    ranked = sorted(result.trials, key=lambda trial: trial.step_ms)
    above = ranked[: [describe_trial(result, trial) for trial in ranked].index("recommended")]
    assert all(trial.passed_over for trial in above)
    assert any("was trimmed from" in trial.passed_over for trial in above)
