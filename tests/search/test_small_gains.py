"""Gains of a few percent, on a machine whose blocks differ by more."""

from types import SimpleNamespace

import pytest

from autotune.knobs import KNOBS
from autotune.search.budget import Budget
from autotune.search.evidence import Evidence
from support.records import job, summary_of

FUSED, STATIC, WORKERS = {"fused_optimizer": True}, {"static_graph": True}, {"num_workers": 2}


def worth(**scales):
    def compute(config):
        scale = 1.0
        for key in config:
            scale *= scales.get(key, 1.0)
        return scale

    return compute


@pytest.mark.parametrize(("scale", "taken"), [(0.975, True), (0.99, False)])
def test_a_lossy_value_with_consent_needs_the_same_gain_as_any(machine, simulate, scale, taken):
    machine.compute = worth(static_graph=0.7, precision=scale)
    result = simulate(knobs=["precision"], tune={"static_graph": [True]}, accept=["lossy"])
    assert ("precision" in result.recommended.config) is taken


@pytest.mark.parametrize(("scale", "offered"), [(0.93, True), (0.955, False)])
def test_an_offer_needs_more(machine, simulate, scale, offered):
    machine.compute = worth(static_graph=0.7, precision=scale)
    result = simulate(knobs=["static_graph", "precision"])
    assert result.recommended.config == STATIC
    assert (result.offered is not None) is offered


@pytest.mark.parametrize(
    ("scales", "alone", "beside_a_large_one"),
    [
        ((0.975, 0.975, 0.975), 3, 3),
        ((0.975, 0.975, 1), 2, 2),
        ((0.975, 1, 1), 0, 1),
        ((0.99, 0.99, 0.99), 0, 0),
    ],
)
def test_small_gains_are_taken_where_the_whole_config_reaches_the_margin(
    machine, simulate, scales, alone, beside_a_large_one
):
    keys = [*STATIC, *FUSED, "gradient_as_bucket_view"]
    for lead, kept in ((1.0, keys[:alone]), (0.8, [*keys[:beside_a_large_one], "bucket_cap_mb"])):
        machine.compute = worth(bucket_cap_mb=lead, **dict(zip(keys, scales, strict=True)))
        assert {*simulate(knobs=keys, tune={"bucket_cap_mb": [5]}).recommended.config} == {*kept}


@pytest.mark.parametrize("key", ["compile", "channels_last", "cudnn_benchmark"])
def test_a_small_gain_is_not_worth_compiling_or_more_launches(machine, simulate, key):
    machine.compute = worth(static_graph=0.7, **{key: 0.972})
    result = simulate(knobs=[], tune={"static_graph": [True], key: [True]})
    assert result.recommended.config == STATIC
    both = next(trial for trial in result.trials if len(trial.config) == 2)
    assert both.passed_over == "Its lead is under 3%."


def test_a_key_that_needs_the_whole_margin_does_not_join_the_small_gains(
    machine, simulate, monkeypatch
):
    monkeypatch.setattr(Budget, "spare_s", lambda *arguments: -1.0)  # No mixes from the sampler.
    machine.compute = worth(static_graph=0.975, fused_optimizer=0.975, compile=0.975)
    result = simulate(knobs=[*STATIC, *FUSED, "compile"])
    assert result.trials[-1].config == result.recommended.config == STATIC | FUSED


def test_pairs_count_for_the_same_change_at_about_the_same_speed():
    def blocks_of(config):
        return [SimpleNamespace(ms=50.0 if "num_workers" in config else 100.0 - 5 * len(config))]

    blocks = SimpleNamespace(of=blocks_of, noise=lambda: 0.05, timed=[])
    evidence = Evidence(blocks, lambda *configs: 1.03)
    evidence.add({}, FUSED, [1.02, 1.04])
    evidence.add(WORKERS, WORKERS | FUSED, [1.1])
    evidence.add_round([STATIC | FUSED, STATIC, {}], [80.0, 100.0, 110.0])
    assert evidence.earlier(STATIC, STATIC | FUSED).ratios == [1.02, 1.04, 1.25]
    assert evidence.earlier(WORKERS | FUSED, WORKERS).ratios == [1 / 1.1]
    assert evidence.earlier(STATIC, FUSED).ratios == []


@pytest.mark.parametrize(("exposed_ms", "offered"), [(0.0, True), (4.0, False)])
def test_faster_compute_that_only_exposes_the_transfer_is_not_offered(
    machine, simulate, exposed_ms, offered
):
    def congestion_ms(config):
        return 16.0 * (machine.runs.count(config) % 2) + exposed_ms * ("precision" in config)

    machine.congestion_ms = congestion_ms
    machine.compute = worth(static_graph=0.5, precision=0.88)
    result = simulate(knobs=["precision"], tune={"static_graph": [True]})
    assert (result.offered is not None) is offered


def test_a_key_that_lost_is_tried_again_once_the_micro_batches_are_merged(machine, simulate):
    def compute(config):
        merged = config.get("accumulation_steps") == 1
        precision = 1.0 if "precision" not in config else 0.8 if merged else 1.2
        return precision * (0.6 if merged else 1.0)

    machine.micro_batches, machine.compute = 4, compute
    flags = {"accumulation_args": ["batch", "accumulate"], "words": ("train.py", "--batch", "8")}
    machine.capacity_gib = 200.0
    result = simulate(knobs=["accumulation_steps", "precision"], accept=["lossy"], **flags)
    assert result.trials[1].config == {"precision": "bf16"}
    assert result.recommended.config.keys() >= {"accumulation_steps", "precision"}


def test_buckets_can_hide_a_deferred_transfer_only_behind_the_last_backward_pass():
    def gain(syncs):
        summary = summary_of(job(transfer_ms=100.0, micro_batches=4, syncs=syncs))
        return KNOBS["bucket_cap_mb"].gain(1, summary) * summary.step_ms

    assert (gain(4), gain(1)) == pytest.approx((50.0, 12.5))


def test_changes_that_do_the_same_are_not_credited_with_each_others_pairs(machine, simulate):
    machine.compute = lambda config: 0.9 if config else 1.0
    result = simulate(knobs=[], tune={"static_graph": [True], "fused_optimizer": [True]})
    assert result.trials[-1].config == STATIC | FUSED
    assert result.trials[-1].step_ms == pytest.approx(result.trials[1].step_ms)
    assert len(result.recommended.config) == 1


def test_spare_time_goes_to_a_change_that_lost_to_noise(machine, simulate):
    key = "gradient_as_bucket_view"

    def compute(config):
        runs = machine.runs.count(config)
        first = sum(key in run for run in machine.runs) == 1
        scale = 1.0 if key not in config else 1.1 if first else 0.88
        return (0.83 if "static_graph" in config else 1.0) * scale * (0.96, 1.04)[runs % 2]

    machine.compute, machine.startup_s = compute, 5.0
    assert simulate(knobs=["static_graph", key]).recommended.config == STATIC | {key: True}


def test_on_a_quiet_machine_one_pair_weighs_a_change_that_has_won_its_trial(machine, simulate):
    machine.compute = worth(static_graph=0.85, fused_optimizer=0.8)
    result = simulate(knobs=["static_graph", "fused_optimizer"])
    assert result.recommended.config == STATIC | FUSED
    assert STATIC not in [trial.config for trial in result.trials]
    assert machine.runs.count(STATIC) == 1


@pytest.mark.slow
def test_a_small_gain_is_mostly_taken_and_an_idle_lossy_value_rarely(machine, simulate):
    machine.noise, machine.startup_s = 0.07, 5.0
    options = {"knobs": ["static_graph", "fused_optimizer"], "tune": {"precision": ["bf16"]}}

    def taken(scale):
        machine.compute = worth(static_graph=0.7, precision=scale)
        results = (simulate(seed=seed, **options) for seed in range(20))
        return sum("precision" in each.recommended.config for each in results)

    assert taken(0.93) >= 16
    assert taken(1.0) <= 2
