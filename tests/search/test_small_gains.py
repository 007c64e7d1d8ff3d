"""Gains of a few percent, on a machine whose blocks differ by more."""

from types import SimpleNamespace

import pytest

from autotune.search.evidence import Evidence

FUSED, STATIC, WORKERS = {"fused_optimizer": True}, {"static_graph": True}, {"num_workers": 2}


def worth(**scales):
    def compute(config):
        scale = 1.0
        for key in config:
            scale *= scales.get(key, 1.0)
        return scale

    return compute


@pytest.mark.parametrize(("scale", "taken"), [(0.955, True), (0.98, False)])
def test_a_lossy_value_with_consent_needs_the_same_gain_as_any(machine, simulate, scale, taken):
    machine.compute = worth(static_graph=0.7, precision=scale)
    result = simulate(knobs=["static_graph", "precision"], accept=["lossy"])
    assert ("precision" in result.recommended.config) is taken


@pytest.mark.parametrize(("scale", "offered"), [(0.93, True), (0.955, False)])
def test_an_offer_needs_more(machine, simulate, scale, offered):
    machine.compute = worth(static_graph=0.7, precision=scale)
    result = simulate(knobs=["static_graph", "precision"])
    assert result.recommended.config == STATIC
    assert (result.offered is not None) is offered


@pytest.mark.parametrize("lead", [1.0, 0.8], ids=["alone", "beside a large one"])
@pytest.mark.parametrize(
    ("scales", "kept"),
    [
        ((0.975, 0.975, 0.975), 3),
        ((0.975, 0.975, 1), 2),
        ((0.975, 1, 1), 0),
        ((0.985, 0.985, 1), 0),
    ],
)
def test_small_gains_are_taken_where_they_reach_the_margin_together(
    machine, simulate, lead, scales, kept
):
    keys = [*STATIC, *FUSED, "gradient_as_bucket_view"]
    machine.compute = worth(bucket_cap_mb=lead, **dict(zip(keys, scales, strict=True)))
    chosen = simulate(knobs=keys, tune={"bucket_cap_mb": [5]}).recommended.config
    assert set(chosen) == {*keys[:kept], *["bucket_cap_mb"] * (lead < 1)}


def test_pairs_count_for_the_same_change_at_about_the_same_speed():
    def blocks_of(config):
        return [SimpleNamespace(ms=50.0 if "num_workers" in config else 100.0 - 5 * len(config))]

    evidence = Evidence(SimpleNamespace(of=blocks_of))
    evidence.add({}, FUSED, [1.02, 1.04])
    evidence.add(WORKERS, WORKERS | FUSED, [1.1])
    evidence.add_round([STATIC | FUSED, STATIC, {}], [80.0, 100.0, 110.0])
    assert evidence.earlier(STATIC, STATIC | FUSED) == [1.02, 1.04, 1.25]
    assert evidence.earlier(WORKERS | FUSED, WORKERS) == [1 / 1.1]
    assert evidence.earlier(STATIC, FUSED) == []


def test_changes_that_do_the_same_are_not_credited_with_each_others_pairs(machine, simulate):
    machine.compute = lambda config: 0.9 if config else 1.0
    result = simulate(knobs=[], tune={"static_graph": [True], "fused_optimizer": [True]})
    assert result.trials[-1].config == STATIC | FUSED
    assert result.trials[-1].step_ms == pytest.approx(result.trials[1].step_ms)
    assert len(result.recommended.config) == 1


def test_spare_time_goes_to_a_change_that_lost_to_noise(machine, simulate):
    def compute(config):
        runs = machine.runs.count(config)
        first = sum("fused_optimizer" in run for run in machine.runs) == 1
        fused = 1.0 if "fused_optimizer" not in config else 1.1 if first else 0.88
        return (0.83 if "static_graph" in config else 1.0) * fused * (0.96, 1.04)[runs % 2]

    machine.compute, machine.startup_s = compute, 5.0
    assert simulate(knobs=["static_graph", "fused_optimizer"]).recommended.config == STATIC | FUSED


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
