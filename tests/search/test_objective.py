import math
import random

import pytest

from autotune.knobs import KNOBS
from autotune.probes.schedule import decide
from autotune.reports.search import Trial
from autotune.search.intervals import FEWEST_ROUNDS, MOST_ROUNDS, paired, unpaired
from autotune.search.judging import judge
from autotune.search.objective import block_window, period_of, sustained_ms
from autotune.search.options import Options
from autotune.search.trial_runner import Measurement
from support.records import job, summary_of


@pytest.mark.parametrize("first", range(8))
def test_a_stall_on_every_eighth_step_is_in_every_trial(first):
    summary = summary_of(
        job(lambda rank, step: {"data": 400.0} if step % 8 == first else {}, steps=16)
    )
    window = block_window(Options(), summary, {}, 140.0)
    schedule = decide(window, [1.0, *[0.091] * 4])
    assert (schedule.trace - schedule.start) % 8 == 0


@pytest.mark.parametrize(
    ("extra_ms", "period"),
    [
        ({6: 400, 14: 400, 22: 400, 30: 400, 16: 40}, 8),
        ({6: 400, 14: 400, 22: 400, 30: 400, 16: 900}, 8),
        ({6: 400, 22: 400, 16: 40}, 16),
        ({step: 100 if step % 8 else 500 for step in range(0, 32, 4)}, 8),
        (dict.fromkeys(range(1, 32, 2), 100), 2),
        ({3: 50, 10: 45, 21: 55, 23: 50}, 1),
    ],
    ids=["a small hiccup", "a large one", "two turns", "two stalls", "every other", "noise"],
)
def test_a_recurring_stall_is_told_from_noise(extra_ms, period):
    records = job(lambda rank, step: {"data": 0.5 + extra_ms.get(step, 0)}, steps=32)
    assert period_of(summary_of(records), {}) == period


def test_two_hiccups_are_no_period():
    summary = summary_of(job(lambda rank, step: {"data": 400.0 * (step in (3, 5))}))
    assert period_of(summary, {}) == 1


@pytest.mark.parametrize(
    ("restart_ms", "config", "period"),
    [(1.0, {}, 1), (200.0, {}, 20), (1.0, {"num_workers": 2}, 20)],
)
def test_a_block_is_a_whole_epoch_only_where_its_start_may_cost(restart_ms, config, period):
    records = job(lambda rank, step: {"data": restart_ms} if step == 5 else {})
    for record in records:
        record.steps[5].restarts, record.loaders[0].batches_per_epoch = [0], 20
    assert block_window(Options(), summary_of(records), config).period == period


def test_a_draining_queue_is_not_timed():
    summary = summary_of(job())
    window = block_window(Options(), summary, {})
    assert decide(window, [1.0, *[0.01] * 5], queued_steps=8) is None


def test_an_epochs_restart_counts_at_its_true_rate_and_evaluation_not_at_all():
    def times(rank, step):
        return {5: {"data": 500.5}, 12: {"inference": 900.0}}.get(step, {})

    records = job(times)
    for record in records:
        record.steps[5].restarts, record.loaders[0].batches_per_epoch = [0], 100
    assert sustained_ms(summary_of(records)) == pytest.approx(91 + 5)


def test_a_drift_that_both_sides_share_leaves_the_interval_narrow():
    ratio = paired([100, 150, 200], [50, 75, 100], noise=0)
    assert (ratio.low, ratio.estimate, ratio.high) == pytest.approx((2, 2, 2))


@pytest.mark.parametrize(
    ("drift", "strays"), [(0, 0), (0.1, 0), (0, 0.1)], ids=["steady", "drifting", "stray blocks"]
)
def test_the_interval_holds_after_every_round_at_once(drift, strays):
    draw, missed = random.Random(0), 0
    for _ in range(300):
        pace, times = 0.0, ([], [])
        for number in range(MOST_ROUNDS):
            for each in times[:: 1 if number % 2 else -1]:
                pace += draw.gauss(0, drift)
                stray = 0.6 if draw.random() < strays else 1
                each.append(stray * draw.lognormvariate(pace, 0.05))
        # Earlier blocks have shown the noise, though not well.
        noise = math.hypot(0.05, drift / math.sqrt(2)) * draw.lognormvariate(0, 0.3)
        rounds = range(FEWEST_ROUNDS, MOST_ROUNDS + 1)
        ratios = (paired(times[0][:count], times[1][:count], noise) for count in rounds)
        missed += not all(ratio.low < 1 < ratio.high for ratio in ratios)
    assert missed / 300 <= 0.05


def test_pairs_that_err_in_runs_get_a_wider_interval():
    in_runs, mixed = (
        paired(ms, [100] * 12, 0.01) for ms in ([104] * 6 + [100] * 6, [104, 100] * 6)
    )
    assert in_runs.low < 1
    assert in_runs.high / in_runs.low > 1.05 * mixed.high / mixed.low


def test_three_pairs_that_agree_by_chance_prove_nothing_on_a_noisy_job():
    assert paired([105] * 3, [100] * 3, 0.05).low < 1 < paired([105] * 3, [100] * 3, 0.002).low


def test_stray_blocks_hide_no_gain_but_a_rare_stall_counts_against_it():
    before, after = [118, 120, 122] * 4, [100, 102, 98, 101] * 3
    before[3], after[8] = 70, 60
    assert paired(before, after, 0.02).low > 1.1
    after[8] = 500
    assert paired(before, after, 0.02).low < 1


def test_launches_that_agree_by_chance_do_not_prove_a_small_gain():
    assert unpaired([105, 105], [100, 100]).low < 1 < unpaired([150, 150], [100, 100]).low


@pytest.mark.parametrize(("steps", "state"), [(4, "rejected"), (30, "complete")])
def test_a_script_that_ends_before_the_queue_drains_shows_no_gain(steps, state):
    baseline = summary_of(job(lambda rank, step: {"data": 400.0}, steps=steps))
    measured = Measurement(1, 1.0, summary_of(job(steps=steps, workers=8)), cut_short=True)
    trial = Trial(number=1, config={"num_workers": 8}, state="complete", step_ms=measured.step_ms)
    assert judge(trial, measured, baseline, None).trial.state == state


@pytest.mark.parametrize(
    ("config", "ends"), [({"static_graph": True}, 4), ({"compile": True}, None)]
)
def test_a_hopeless_trial_ends_at_once_unless_it_may_be_compiling(config, ends):
    window = block_window(Options(), summary_of(job()), config, 91.0, traced=True)
    schedule = decide(window, [1.0] * 2)
    assert (schedule and schedule.end) == ends


def test_a_full_queue_is_timed_at_once_where_the_workers_keep_ahead():
    window = block_window(Options(), summary_of(job()), {}, known_ms=91.0)
    window.keeps_workers = True
    schedule = decide(window, [0.091], queued_steps=16, period=8)
    assert (schedule.start, schedule.trace) == (2, 5)


@pytest.mark.parametrize("switch_s", [0.015, 0.1])
def test_a_block_is_as_long_however_long_its_switch_takes(switch_s):
    window = block_window(Options(), summary_of(job()), {}, known_ms=15.0)
    schedule = decide(window, [switch_s]) or decide(window, [switch_s, 0.015])
    assert schedule.trace - schedule.start == 8


@pytest.mark.parametrize(("data_ms", "helps"), [(1.0, False), (30.0, True)])
def test_a_longer_queue_is_worth_nothing_to_workers_that_keep_ahead(data_ms, helps):
    summary = summary_of(job(lambda rank, step: {"data": data_ms}, workers=2))
    assert (KNOBS["prefetch_factor"].gain(4, summary) > 0) == helps
