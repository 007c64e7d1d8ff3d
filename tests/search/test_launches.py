"""What a search spends, in launches and in time, and what it has when it is stopped."""

import random

import pytest

from autotune.config import load_config
from autotune.launch.local.failures import JobFailure
from autotune.search.screening import Screening

BOTH = {"num_workers", "defer_gradient_sync"}
TILES = {"knobs": [], "tune": {"tile": [4]}}


def tiled(config):
    return "script_args" in config


def test_all_trials_share_one_launch_and_the_winner_has_another(two_faults, simulate):
    result = simulate(exact=True)
    assert len(result.trials) > 5
    assert (set(result.recommended.config), result.launches) == (BOTH, 2)


@pytest.mark.parametrize("kind", ["error", "hang", "out_of_memory"])
def test_a_trial_that_fails_costs_one_launch(two_faults, simulate, kind):
    failure = JobFailure(kind, "rank 1 failed", "a traceback")
    two_faults.fails = lambda config: "compile" in config and failure
    result = simulate(exact=True)
    assert [trial.detail for trial in result.trials if trial.detail] == ["a traceback"]
    assert (set(result.recommended.config), result.launches) == (BOTH, 3)


def test_it_costs_no_more_where_nothing_gains(machine, simulate):
    machine.fails = lambda config: "fused_optimizer" in config and JobFailure("error", "rank 1")
    result = simulate(knobs=["fused_optimizer", "static_graph"])
    assert [trial.state for trial in result.trials][:3] == ["complete", "failed", "complete"]
    assert (result.recommended.config, result.launches) == ({}, 2)


@pytest.mark.parametrize("after", [1, 2])
def test_a_neighbour_that_slows_the_machine_prunes_nothing(machine, simulate, after):
    machine.compute = lambda config: (
        (0.85 if config else 1.0) * (2.2 if len(machine.runs) > after else 1.0)
    )
    chosen = simulate(knobs=["static_graph"]).recommended
    assert chosen.config == {"static_graph": True}
    assert chosen.speedup == pytest.approx(1.166, abs=0.005)


def test_nor_does_it_prune_a_flag_that_has_a_launch_of_its_own(machine, simulate):
    machine.compute = lambda c: (0.7 if tiled(c) else 1.0) * (2.2 if machine.launches > 1 else 1.0)
    assert simulate(**TILES).trials[1].state == "complete"


@pytest.mark.parametrize("timeout_s", [None, 85, 100])
@pytest.mark.parametrize(
    ("tune", "steps"),
    [({"tile": [4]}, 8), ({"static_graph": [True]}, 2)],
    ids=["a flag", "a script too short to switch"],
)
def test_a_neighbour_that_leaves_between_two_launches_is_no_gain(
    machine, simulate, tune, steps, timeout_s
):
    machine.steps = steps
    machine.compute = lambda config: 2.0 if machine.launches == 1 else 1.0
    assert simulate(knobs=[], tune=tune, timeout_s=timeout_s).recommended.config == {}


def test_switchable_keys_are_tuned_on_inside_a_flags_launch(machine, simulate):
    def compute(config):
        if not tiled(config):
            return 1.0
        return 0.4 if "static_graph" in config else 0.6

    machine.compute = compute
    result = simulate(knobs=[], tune={"tile": [4], "static_graph": [True]})
    assert result.recommended.config == {"script_args": {"tile": 4}, "static_graph": True}
    # The baseline and the flag, twice each: the second time they are also compared.
    assert result.launches == 4


def test_a_slower_flag_does_not_ride_on_the_gain_of_a_key_that_switches(machine, simulate):
    def compute(config):
        lucky = 0.8 if machine.launches == 2 else 1.0
        return lucky * (0.5 if "static_graph" in config else 1.0) * (1.15 if tiled(config) else 1.0)

    machine.compute = compute
    for _ in ("first", "resumed"):
        result = simulate("out", knobs=["static_graph"], tune={"tile": [4]})
        assert result.trials[2].step_ms < result.trials[1].step_ms
        assert result.recommended.config == {"static_graph": True}
        assert "fewer changes give 1.81x" in result.notes[0]


@pytest.mark.parametrize(("tile", "fewest", "most"), [(1.0, 0, 1), (0.7, 10, 10)])
def test_a_flag_beside_such_a_gain_is_taken_for_its_own_worth(
    machine, simulate, tile, fewest, most
):
    def compute(config):
        pace = random.Random(machine.launches).lognormvariate(0, 0.05)
        return pace * (0.5 if "static_graph" in config else 1.0) * (tile if tiled(config) else 1.0)

    machine.compute = compute
    results = [simulate(knobs=["static_graph"], tune={"tile": [2, 4, 8]}) for _ in range(10)]
    assert all("static_graph" in each.recommended.config for each in results)
    assert fewest <= sum(tiled(each.recommended.config) for each in results) <= most


def test_a_key_that_tied_is_tried_again_once_a_flag_has_made_the_step_far_shorter(
    machine, simulate
):
    machine.compute = lambda c: (0.3 if tiled(c) else 1.0) - 0.02 * ("static_graph" in c)
    result = simulate(knobs=["static_graph"], tune={"tile": [4]})
    assert result.trials[1].config == {"static_graph": True}
    assert result.recommended.config == {"script_args": {"tile": 4}, "static_graph": True}


def test_a_live_figure_that_a_cold_start_does_not_bear_out_is_dropped(machine, simulate):
    machine.compute = lambda config: 0.5 if config and machine.launches == 1 else 1.0
    for _ in ("first", "resumed"):
        machine.launches = 0
        result = simulate("out", knobs=["static_graph"])
        assert result.recommended.config == {}
        assert "From a cold start" in result.notes[0]


@pytest.mark.parametrize("timeout_s", [70, 73], ids=["no second one", "one that is cut off"])
def test_one_slow_cold_start_does_not_overrule_the_pairs(machine, simulate, timeout_s):
    machine.compute = lambda config: (0.5 if config else 1.0) * (3 if machine.launches > 1 else 1)
    result = simulate(knobs=["static_graph"], timeout_s=timeout_s)
    assert result.recommended.speedup == pytest.approx(1.81, abs=0.01)
    assert "Its first took" in result.notes[0]


@pytest.mark.parametrize("timeout_s", [None, 28])
def test_a_resumed_search_that_is_cut_short_keeps_its_answer(
    two_faults, simulate, tmp_path, timeout_s
):
    def interrupt(count):
        raise KeyboardInterrupt

    before = simulate("out")
    two_faults.on_run = two_faults.on_run if timeout_s else interrupt
    after = simulate("out", timeout_s=timeout_s)
    assert (after.recommended, after.offered) == (before.recommended, before.offered)
    assert load_config(tmp_path / "out/offered.yaml") == before.offered.config
    assert load_config(tmp_path / "out/recommended.yaml") == before.recommended.config


def test_an_earlier_answer_does_not_outlast_the_consent_that_it_had(two_faults, simulate, tmp_path):
    before = simulate("out", accept=["lossy"])
    assert simulate("out", accept=["lossy"], timeout_s=10).recommended == before.recommended
    assert simulate("out", timeout_s=10).recommended.config == {}
    assert load_config(tmp_path / "out/recommended.yaml") == {}
    assert simulate("out").offered.config == before.recommended.config


def test_an_earlier_winner_that_now_fails_is_withdrawn_for_good(two_faults, simulate, tmp_path):
    assert simulate("out", exact=True, trials=2).recommended.config
    two_faults.fails = lambda config: config and JobFailure("out_of_memory", "rank 0 failed")
    for timeout_s in (70, 10):
        result = simulate("out", exact=True, timeout_s=timeout_s)
        assert (result.trials[1].state, result.recommended.config) == ("out_of_memory", {})
        assert load_config(tmp_path / "out/recommended.yaml") == {}


def test_a_resumed_search_that_is_cut_short_takes_a_new_offer(two_faults, simulate, tmp_path):
    assert simulate("out", trials=2).offered is None
    result = simulate("out", timeout_s=110)
    assert "The time ran out" in result.notes[0]
    assert set(result.recommended.config) == BOTH
    assert "gradient_compression" in load_config(tmp_path / "out/offered.yaml")


def test_a_change_without_which_the_others_fail_stays(two_faults, simulate):
    two_faults.fails = lambda config: {*config} == {"num_workers"} and JobFailure("error", "no")
    assert set(simulate(exact=True).recommended.config) == BOTH


def test_a_rival_whose_pace_jumps_in_every_block_gets_few_pairs(machine, simulate):
    machine.compute = lambda config: 1.2 if config else (1.0, 1.5)[len(machine.runs) // 2 % 2]
    simulate(knobs=["static_graph"])
    assert len(machine.runs) < 120


@pytest.mark.parametrize(("compute", "found", "most_launches"), [(0.8, 46, 8), (1.0, 0, 6)])
def test_a_short_script_is_started_again_to_prove_a_likely_gain(
    machine, simulate, compute, found, most_launches
):
    machine.noise, machine.startup_s, machine.updates = 0.1, 3.0, 60
    machine.compute = lambda config: compute if config else 1.0
    results = [simulate(knobs=["static_graph"], seed=seed) for seed in range(48)]
    assert sum(bool(each.recommended.config) for each in results) >= found
    # In about one search of a hundred, noise alone looks like a likely gain.
    assert sum(each.launches > most_launches for each in results) <= 2
    assert max(each.launches for each in results) <= 8


def test_a_gain_that_noise_hid_in_its_trial_is_found_with_the_time_kept_to_verify(
    machine, simulate
):
    def compute(config):
        unlucky = sum(map(bool, machine.runs)) <= 1
        return 0.9 if config and not unlucky else 1.0

    machine.compute, machine.noise = compute, 0.02
    for _ in ("first", "resumed"):
        result = simulate("out", knobs=["static_graph"])
        assert result.recommended.config == {"static_graph": True}
        assert result.trials[1].step_ms < 0.95 * result.trials[0].step_ms


def test_a_resumed_search_keeps_a_winner_that_a_lucky_trial_stands_above(machine, simulate):
    def compute(config):
        first = machine.runs.count(config) <= 1
        if "gradient_as_bucket_view" in config:
            return 0.8 if first else 1.02
        return 0.9 if config and not first else 1.0

    machine.compute, machine.noise = compute, 0.02
    for _ in ("first", "resumed"):
        result = simulate("out", knobs=["static_graph", "gradient_as_bucket_view"], trials=3)
        assert result.trials[2].step_ms < result.trials[1].step_ms
        assert result.recommended.config == {"static_graph": True}


def test_a_runner_up_that_fails_does_not_take_the_others_with_it(machine, simulate, monkeypatch):
    monkeypatch.setattr(Screening, "next_round", lambda *arguments, **options: None)

    def blocks(key):
        return sum(key in config for config in machine.runs)

    def fails(config):
        late = "gradient_as_bucket_view" in config and blocks("gradient_as_bucket_view") > 5
        return JobFailure("error", "rank 0 failed") if late else None

    def compute(config):
        unlucky = blocks("static_graph") <= 1 or blocks("gradient_as_bucket_view") <= 2
        return 1.0 if unlucky or not config else 0.7 if "static_graph" in config else 0.95

    machine.compute, machine.fails, machine.noise = compute, fails, 0.02
    result = simulate(knobs=["static_graph", "gradient_as_bucket_view"], trials=3)
    assert result.recommended.config == {"static_graph": True}


def test_a_trial_that_clearly_lost_gets_no_more_time(machine, simulate):
    machine.compute, machine.noise = lambda config: 1.2 if config else 1.0, 0.02
    simulate(knobs=["static_graph"])
    assert sum(map(bool, machine.runs)) == 1


def test_a_round_is_not_split_over_two_launches(machine, simulate):
    machine.compute = lambda config: (0.9 if config else 1.0) * 1.2 ** (machine.launches % 2)
    machine.updates, machine.startup_s = 110, 200.0
    result = simulate(knobs=["static_graph"])
    assert result.launches > 2
    assert result.recommended.speedup == pytest.approx(1.098, abs=0.01)


def test_a_block_at_the_end_of_an_epoch_is_timed_again(machine, simulate):
    machine.drains = lambda count: machine.runs[-1] and sum(map(bool, machine.runs)) == 1
    own, trial = simulate(knobs=["static_graph"]).trials
    assert trial.step_ms == pytest.approx(own.step_ms)


def test_a_cold_start_that_is_timed_again_counts_as_one(machine, simulate):
    def drains(count):
        assert machine.launches < 10
        first = machine.launches not in seen
        seen.add(machine.launches)
        return first and machine.launches > 2

    seen, machine.drains = set(), drains
    machine.compute = lambda config: 0.6 if config and machine.launches == 1 else 1.0
    assert simulate(knobs=["static_graph"]).recommended.config == {}


def test_workers_go_on_between_blocks_only_once_they_have_kept_ahead(machine, simulate):
    machine.load_ms = 250.0
    for workers, kept in ((8, True), (2, False)):
        del machine.runs[:], machine.windows[:]
        simulate(knobs=[], tune={"num_workers": [workers]})
        first, *later, _cold = (w for c, w in zip(machine.runs, machine.windows, strict=True) if c)
        assert not first.keeps_workers
        assert {window.keeps_workers for window in later} == {kept}


def test_a_block_that_gave_up_on_a_slow_start_is_no_gain(machine, simulate):
    machine.starts_slowly = lambda config: bool(config)
    own, trial = simulate(knobs=["static_graph"]).trials
    assert trial.step_ms == pytest.approx(own.step_ms)


@pytest.mark.parametrize(("timeout_s", "found"), [(40, set()), (55, set()), (85, BOTH)])
def test_a_timeout_is_a_ceiling(two_faults, simulate, tmp_path, timeout_s, found):
    result = simulate("out", timeout_s=timeout_s)
    assert result.wall_s <= timeout_s
    assert set(result.recommended.config) == found
    assert "The time ran out" in result.notes[0]
    assert set(load_config(tmp_path / "out/recommended.yaml")) == found
    assert not result.verdict.startswith("Keep your settings")


@pytest.mark.parametrize("timeout_s", [120, 160, 400])
def test_a_trial_that_hangs_leaves_time_to_verify_the_best(two_faults, simulate, timeout_s):
    two_faults.hangs = lambda config: "static_graph" in config
    result = simulate(exact=True, timeout_s=timeout_s)
    assert set(result.recommended.config) == BOTH
    assert any(map(two_faults.hangs, two_faults.runs))
    # One that was stopped for lack of time has not failed, and is tried again on resuming.
    assert any(trial.state == "failed" for trial in result.trials) is (timeout_s == 400)


def test_ctrl_c_keeps_what_has_been_verified(two_faults, simulate, tmp_path):
    def interrupt(count):
        if two_faults.verified:
            raise KeyboardInterrupt

    two_faults.on_run = interrupt
    result = simulate("out")
    assert (result.interrupted, result.offered) == (True, None)
    assert set(load_config(tmp_path / "out/recommended.yaml")) == BOTH
    assert "had been verified by then" in result.notes[0]


def test_a_change_that_another_depends_on_keeps_its_worth(machine, simulate):
    machine.load_ms = 250.0
    machine.compute = lambda config: 0.9 if "prefetch_factor" in config else 1.0
    chosen = simulate(knobs=[], tune={"num_workers": [8], "prefetch_factor": [4]}).recommended
    worth = {change.key: change.worth for change in chosen.changes}
    assert worth["prefetch_factor"] == pytest.approx(1.098, abs=0.01)
    assert worth["num_workers"] * worth["prefetch_factor"] == pytest.approx(chosen.speedup)


def test_each_trial_that_is_faster_than_the_winner_says_why_it_is_not_that(two_faults, simulate):
    result = simulate()
    faster = [t for t in result.trials if t.step_ms < result.recommended.step_ms - 1e-6]
    assert faster
    assert all("consent" in trial.passed_over for trial in faster)


def test_ctrl_c_right_after_the_baseline_keeps_it(machine, simulate):
    def interrupt(count):
        if count == 2:
            raise KeyboardInterrupt

    machine.on_run = interrupt
    result = simulate("out")
    assert (result.interrupted, len(result.trials), result.estimate_s) == (True, 1, None)
    assert result.baseline.step_ms == pytest.approx(result.trials[0].step_ms)

    machine.on_run = lambda count: None
    assert simulate("out").trials[0].step_ms == result.trials[0].step_ms
