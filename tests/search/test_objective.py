import pytest

from autotune.probes.schedule import decide
from autotune.search.intervals import speedup
from autotune.search.judging import judge
from autotune.search.objective import period_of, sustained_ms, trial_window
from autotune.search.options import Options
from autotune.search.trial_runner import Measurement
from support.records import job, summary_of


@pytest.mark.parametrize("first", range(8))
def test_a_stall_on_every_eighth_step_is_in_every_trial(first):
    summary = summary_of(
        job(lambda rank, step: {"data": 400.0} if step % 8 == first else {}, steps=16)
    )
    window = trial_window(Options(), summary, summary, 140.0, traced=False)
    schedule = decide(window, [1.0, *[0.091] * 4])
    assert (schedule.trace - schedule.start) % 8 == 0


def test_two_hiccups_are_no_period():
    assert period_of(summary_of(job(lambda rank, step: {"data": 400.0 * (step in (3, 5))}))) == 1


def test_a_draining_queue_is_not_timed():
    summary = summary_of(job())
    window = trial_window(Options(), summary, summary, None, traced=False)
    assert decide(window, [1.0, *[0.01] * 6], queued_steps=8) is None


def test_a_noisy_job_is_measured_for_longer():
    steady = summary_of(job())
    noisy = summary_of(job(lambda rank, step: {"forward": 30.0 + step * 7 % 20}))
    short, long = (trial_window(Options(), steady, each, None, False) for each in (steady, noisy))
    assert long.seconds > 2 * short.seconds


def test_an_epochs_restart_counts_at_its_true_rate_and_evaluation_not_at_all():
    def times(rank, step):
        return {5: {"data": 500.5}, 12: {"inference": 900.0}}.get(step, {})

    records = job(times)
    for record in records:
        record.steps[5].restarts, record.loaders[0].batches_per_epoch = [0], 100
    assert sustained_ms(summary_of(records)) == pytest.approx(91 + 5)


def test_a_drift_that_both_sides_share_leaves_the_interval_narrow():
    ratio = speedup([100, 150, 200], [50, 75, 100])
    assert (ratio.low, ratio.estimate, ratio.high) == pytest.approx((2, 2, 2))


def test_the_interval_is_students():
    ratio = speedup([110, 100, 120, 105], [100] * 4)
    assert (ratio.low, ratio.high) == pytest.approx((0.9589, 1.2277), abs=1e-3)


@pytest.mark.parametrize(("steps", "state"), [(4, "rejected"), (30, "complete")])
def test_a_script_that_ends_before_the_queue_drains_shows_no_gain(steps, state, tmp_path):
    baseline = summary_of(job(lambda rank, step: {"data": 400.0}, steps=steps))
    measured = Measurement(tmp_path, 1.0, summary_of(job(steps=steps, workers=8)))
    window = trial_window(Options(), baseline, baseline, None, traced=True)
    assert judge(1, {"num_workers": 8}, window, measured, baseline, None).trial.state == state


def test_a_config_that_is_run_again_is_timed_as_soon_as_it_is_as_quick_as_before():
    summary = summary_of(job())
    window = trial_window(Options(), summary, summary, None, traced=False, config={})
    assert decide(window, [1.0, 0.091]).start == 3
    assert decide(window, [1.0, 0.2]) is None
    assert decide(window, [1.0, 0.091], queued_steps=8) is None


@pytest.mark.parametrize(
    ("config", "ends"), [({"static_graph": True}, 5), ({"compile": True}, None)]
)
def test_a_hopeless_trial_ends_at_once_unless_it_may_be_compiling(config, ends):
    summary = summary_of(job())
    schedule = decide(trial_window(Options(), summary, summary, 91.0, True, config), [1.0] * 3)
    assert (schedule and schedule.end) == ends
