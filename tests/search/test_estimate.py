"""What the first estimate counts, and how a search keeps to it."""

from statistics import median
from types import SimpleNamespace

import pytest

from autotune.search.budget import Budget
from autotune.verification import streams


def on_a_cpu(summary):
    for rank in summary.ranks:
        rank.device = "cpu"


def test_the_first_estimate_covers_the_whole_search(two_faults, simulate):
    result = simulate(exact=True)
    assert result.estimate_s == pytest.approx(result.wall_s, rel=0.3)


@pytest.mark.parametrize("step", [1.0, 0.88], ids=["no gain", "a gain"])
@pytest.mark.parametrize("startup_s", [3.0, 30.0])
def test_the_first_estimate_is_near_whether_or_not_a_gain_turns_up(
    machine, simulate, step, startup_s
):
    machine.noise, machine.startup_s = 0.02, startup_s
    machine.compute = lambda config: step if "static_graph" in config else 1.0
    results = [simulate(knobs=["static_graph", "gradient_as_bucket_view"]) for _ in range(5)]
    assert {result.launches for result in results} == {1 if step == 1 else 2}
    assert median(each.wall_s / each.estimate_s for each in results) == pytest.approx(1, abs=0.3)


def test_the_first_estimate_leaves_out_the_repeats_that_a_short_script_will_not_get(
    machine, simulate
):
    machine.noise, machine.startup_s, machine.transfer_ms, machine.updates = 0.1, 6.0, 15.0, 45
    machine.describe = on_a_cpu
    results = [simulate(seed=seed) for seed in range(15)]
    errors = [each.estimate_s / each.wall_s - 1 for each in results]
    assert abs(median(errors)) < 0.3
    # In about one search of forty no trial leads, and so there is nothing to confirm.
    assert sorted(errors)[-2] < 0.5


def test_the_first_estimate_covers_the_reading_of_a_streams_epoch(machine, simulate):
    machine.load_ms = 250.0
    estimates = []
    for machine.streams in (False, True):
        estimates.append(simulate(knobs=["num_workers"]).estimate_s)
    assert estimates[1] > estimates[0] + streams.SECONDS


@pytest.mark.slow
def test_noise_alone_does_not_draw_a_search_out_far_beyond_its_estimate(machine, simulate):
    machine.noise, machine.drift, machine.startup_s = 0.08, 0.02, 3.0
    results = [simulate(seed=seed) for seed in range(20)]
    assert sum(result.wall_s > 1.6 * result.estimate_s for result in results) <= 2


def test_a_winner_to_come_is_expected_to_need_the_launches_that_the_script_calls_for(
    machine, simulate
):
    estimates = []
    for only_dropout in (True, False):
        machine.reference = SimpleNamespace(
            streams=[], ranks_alike=False, only_dropout=only_dropout, first_not_finite=lambda: None
        )
        estimates.append(simulate(knobs=["gradient_as_bucket_view"]).estimate_s)
    assert estimates[1] - estimates[0] == pytest.approx(machine.startup_s / 2, rel=0.15)


def test_with_more_keys_a_winner_to_verify_is_likelier(machine, simulate):
    machine.startup_s = 1e4
    keys = ["static_graph", "gradient_as_bucket_view", "fused_optimizer", "align_gc"]
    one, four = (simulate(knobs=[], tune={k: [True] for k in keys[:n]}) for n in (1, 4))
    assert one.estimate_s == pytest.approx(1.5e4, rel=0.01)
    assert four.estimate_s == pytest.approx(1.76e4, rel=0.01)


def test_a_key_that_needs_launches_is_counted_for_one_unless_it_is_tuned(machine, simulate):
    machine.micro_batches, machine.startup_s = 8, 1000.0
    flags = {"accumulation_args": ["batch", "accumulate"], "words": ("train.py", "--batch", "8")}
    named = simulate(knobs=["accumulation_steps"], **flags)
    one, two = (
        simulate(knobs=[], tune={"accumulation_steps": values}, **flags) for values in ([1], [1, 4])
    )
    assert named.estimate_s == pytest.approx(one.estimate_s, rel=0.05)
    assert two.estimate_s - one.estimate_s == pytest.approx(machine.startup_s, rel=0.05)


def test_two_keys_are_counted_for_one_mix_at_most(machine, simulate):
    knobs = ["static_graph", "gradient_as_bucket_view"]
    four, twenty = (simulate(knobs=knobs, trials=trials) for trials in (4, 20))
    assert len(twenty.trials) == 4
    assert twenty.estimate_s == pytest.approx(four.estimate_s)


def test_a_search_over_flags_alone_is_not_counted_for_blocks_in_pairs(machine, simulate):
    machine.startup_s, machine.noise = 1.0, 0.05
    machine.compute = lambda config: 0.7 if config else 1.0
    result = simulate(knobs=[], tune={"tile": [4]})
    assert result.estimate_s == pytest.approx(result.wall_s, rel=0.3)


def test_a_search_with_nothing_to_try_is_over_after_its_baseline(machine, simulate):
    result = simulate(knobs=[])
    assert result.estimate_s == pytest.approx(result.wall_s)


@pytest.mark.parametrize("late", [False, True])
def test_a_search_that_is_late_gives_a_key_that_tied_no_second_trial(
    machine, simulate, monkeypatch, late
):
    monkeypatch.setattr(Budget, "spare_s", lambda *arguments: -1.0 if late else 1.0)
    machine.transfer_ms = 15.0
    machine.compute = lambda config: 0.8 if config.get("fused_optimizer") else 1.0
    result = simulate(knobs=["bucket_cap_mb", "fused_optimizer"])
    assert result.recommended.config == {"fused_optimizer": True}
    assert (sum("bucket_cap_mb" in trial.config for trial in result.trials) == 1) is late


def test_a_search_that_is_late_still_tries_fp16_where_bf16_is_declined(
    machine, simulate, monkeypatch, declining
):
    monkeypatch.setattr(Budget, "spare_s", lambda *arguments: -1.0)
    machine.fails = lambda c: c.get("precision") in ("bf16", "tf32") and declining("precision")
    machine.compute = lambda config: 0.5 if config else 1.0
    assert simulate(knobs=["precision"]).offered.config == {"precision": "fp16"}


def as_a_deep_net(summary):
    summary.setup.convolutions = summary.setup.batch_norm = True
    on_a_cpu(summary)


def test_a_winner_to_come_is_expected_to_round_otherwise_if_a_key_may(machine, simulate):
    machine.describe, machine.startup_s = as_a_deep_net, 1000.0
    plain, rounding = (
        simulate(knobs=[], tune={key: [True]}) for key in ("static_graph", "channels_last")
    )
    assert rounding.estimate_s - plain.estimate_s > 1.4 * machine.startup_s


def test_a_timeout_leaves_the_launches_that_verify_a_deep_net(machine, simulate):
    machine.describe, machine.more_launches = as_a_deep_net, 3
    machine.noise, machine.startup_s, machine.transfer_ms = 0.05, 10.0, 15.0
    machine.compute = lambda config: 0.7 if "channels_last" in config else 1.0
    results = [simulate(seed=seed, timeout_s=90) for seed in range(12)]

    assert all("channels_last" in each.recommended.config for each in results)


def test_the_first_estimate_counts_what_blocks_take_beside_their_steps(machine, simulate):
    machine.startup_s, machine.between_blocks_s = 3.0, 3.0
    machine.compute = lambda config: 0.8 if config else 1.0
    result = simulate(knobs=["static_graph"])
    assert result.estimate_s == pytest.approx(result.wall_s, rel=0.3)


@pytest.mark.slow
def test_a_lead_that_may_be_luck_is_left_the_rounds_of_a_small_gain(machine, simulate):
    machine.startup_s, machine.noise, machine.transfer_ms = 12.0, 0.07, 15.0
    machine.describe = on_a_cpu
    machine.congestion_ms = lambda config: machine.draw.uniform(0, 20)
    machine.optimizer_ms = lambda config: 2.0 if "fused_optimizer" in config else 12.0
    results = [simulate(seed=seed) for seed in range(30)]
    assert median(each.wall_s / each.estimate_s for each in results) < 1.22
    assert sum("fused_optimizer" in each.recommended.config for each in results) >= 28


@pytest.mark.slow
def test_a_small_gain_beside_large_ones_does_not_make_a_search_late(machine, simulate):
    machine.startup_s, machine.noise, machine.updates = 5.0, 0.04, 150
    machine.transfer_ms, machine.micro_batches, machine.describe = 80.0, 4, on_a_cpu
    machine.compute = lambda config: 0.95 if "bucket_cap_mb" in config else 1.0
    knobs = ["bucket_cap_mb", "defer_gradient_sync", "gradient_compression"]
    results = [simulate(knobs=knobs, accept=["lossy"], seed=seed) for seed in range(30)]
    assert sum(each.estimate_s < 0.7 * each.wall_s for each in results) <= 1
    assert sum("bucket_cap_mb" in each.recommended.config for each in results) >= 22


@pytest.mark.parametrize("late", [False, True])
def test_a_search_that_is_very_late_leaves_changes_in_doubt(machine, simulate, monkeypatch, late):
    monkeypatch.setattr(Budget, "is_late", lambda *arguments: late)
    machine.noise = 0.08
    simulate(knobs=["static_graph", "gradient_as_bucket_view", "align_gc"])
    assert ("Timing the changes in doubt" in machine.titles) is not late
