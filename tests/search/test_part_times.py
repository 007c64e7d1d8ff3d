"""A compute key is judged by the parts of the step that it acts on, where the rest jitters."""

import pytest

from autotune.search.blocks import Block, speedup_in

BF16, FUSED, STATIC = {"precision": "bf16"}, {"fused_optimizer": True}, {"static_graph": True}
SEARCHES = 20


@pytest.fixture
def taken(machine, simulate):
    """In how many searches a value joins a large gain. A step of 130 ms jitters by 10%."""

    def count(config, scale=1.0, waits_ms=0.0):
        def has(other):
            return config.keys() <= other.keys()

        machine.startup_s = 5.0
        machine.compute = lambda c: (0.7 if "static_graph" in c else 1) * (scale if has(c) else 1)
        machine.congestion_ms = lambda c: machine.draw.uniform(40, 85) + waits_ms * has(c)
        tune = {key: [value] for key, value in (STATIC | config).items()}
        results = (simulate(seed=seed, knobs=[], tune=tune) for seed in range(SEARCHES))
        return sum(has(each.recommended.config) for each in results)

    return count


def test_a_speed_up_in_some_parts_counts_the_rest_of_the_step_alike_in_both_blocks():
    before = Block({}, 1, 90.0, True, None, {"forward": 30.0, "comm_transfer": 60.0})
    after = Block(BF16, 1, 100.0, True, None, {"forward": 20.0, "comm_transfer": 80.0})
    assert speedup_in({"forward", "backward"}, before, after) == pytest.approx(100 / 90)


def test_a_gain_that_is_smaller_than_the_networks_jitter_is_taken(machine, taken):
    machine.optimizer_ms = lambda config: 4.0 if "fused_optimizer" in config else 8.0
    assert taken(FUSED) >= SEARCHES - 2


def test_the_jitter_does_not_pass_for_a_lossy_values_gain(taken):
    assert taken(BF16) == 0


@pytest.mark.parametrize(("scale", "waits_ms"), [(0.9, 60.0), (0.3, 50.0)])
def test_whole_steps_overrule_the_parts(taken, scale, waits_ms):
    assert taken(BF16, scale, waits_ms) == 0


def test_a_trials_step_time_shows_what_its_parts_save(machine, simulate):
    machine.congestion_ms = lambda config: machine.draw.uniform(20, 60)
    machine.compute = lambda config: 0.95 if config else 1.0
    results = (simulate(knobs=[], tune={"precision": ["bf16"]}) for _ in range(SEARCHES))
    speedups = [each.trials[0].step_ms / each.trials[1].step_ms for each in results]
    assert speedups.count(pytest.approx(130 / 126, abs=0.005)) >= SEARCHES * 0.7
