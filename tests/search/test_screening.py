"""Changes that noise has left in doubt are timed several at once."""

import pytest

from autotune.knobs import KNOBS
from autotune.launch.local.failures import JobFailure
from autotune.search.finalist import Finalist
from autotune.search.intervals import Ratio
from autotune.search.screening import Screening

KEYS = ["static_graph", "fused_optimizer", "gradient_as_bucket_view"]


@pytest.fixture(autouse=True)
def only_whole_steps_tell(monkeypatch):
    """A key that acts on compute alone is not timed in mixes."""
    monkeypatch.setattr(KNOBS["fused_optimizer"], "relieves", ("optimizer", "other"))


@pytest.fixture
def rounds(machine, monkeypatch):
    """Of each round: the runs before it, its changes, and the speed-up that it gave each."""
    found, run = [], Screening.run

    def spy(self, plan):
        before = list(machine.runs)
        found.append((before, plan.changes, gains := {}))
        run(self, plan)
        for change in plan.changes:
            gains[change.name] = self._evidence.earlier(change.before, change.after).ratios[-1]

    monkeypatch.setattr(Screening, "run", spy)
    return found


@pytest.fixture
def noisy_at_first(machine, rounds):
    """Blocks differ by a tenth until the first round, and are exact from then on."""

    def set_scales(**scales):
        def compute(config):
            scale = 1.0 if rounds else (0.95, 1.05)[machine.runs.count(config) % 2]
            for key in config:
                scale *= scales.get(key, 1.0)
            return scale

        machine.compute, machine.startup_s = compute, 60.0

    return set_scales


def test_a_round_gives_each_change_its_own_speed_up(simulate, rounds, noisy_at_first):
    scales = dict(zip(KEYS, (0.95, 1.0, 1.02), strict=True))
    noisy_at_first(**scales)
    result = simulate(knobs=KEYS)
    _, changes, gains = rounds[0]
    assert len(changes) == len(KEYS)
    # The scales apply to nine tenths of the step.
    assert gains == pytest.approx({key: scale**-0.89 for key, scale in scales.items()}, abs=0.003)
    assert result.recommended.config == {"static_graph": True}


def test_every_key_has_its_first_trial_before_any_gets_a_third_pair(
    machine, simulate, rounds, noisy_at_first
):
    noisy_at_first()
    simulate(knobs=KEYS)
    before, _, _ = rounds[0]
    assert {key for config in before for key in config} == {*KEYS}
    assert max(before.count({key: True}) for key in KEYS) <= 2


def test_a_mix_that_fails_ends_the_rounds_and_not_the_search(
    machine, simulate, rounds, noisy_at_first
):
    noisy_at_first(static_graph=0.93)
    failure = JobFailure("error", "rank 1 failed: RuntimeError")
    machine.fails = lambda config: failure if {*config} >= {*KEYS[1:]} else None
    result = simulate(knobs=KEYS)
    assert (len(rounds), result.launches) == (1, 3)
    assert any({*config} >= {*KEYS[1:]} for config in machine.runs[len(rounds[0][0]) :])
    assert "static_graph" in result.recommended.config


def test_a_drift_within_a_round_is_no_changes_gain(machine, simulate, rounds, noisy_at_first):
    noisy_at_first()
    idle = machine.compute

    def compute(config):
        return idle(config) * (1.02 ** (len(machine.runs) - len(rounds[0][0])) if rounds else 1)

    machine.compute = compute
    simulate(knobs=KEYS)
    assert rounds[0][2] == pytest.approx(dict.fromkeys(KEYS, 1), abs=0.003)


def test_changes_that_clash_are_timed_one_by_one(machine, simulate, rounds, noisy_at_first):
    noisy_at_first(static_graph=0.95)
    alone = machine.compute
    machine.compute = lambda config: alone(config) * (1.8 if {*config} >= {*KEYS[:2]} else 1)
    result = simulate(knobs=KEYS)
    assert {len(changes) for _, changes, _ in rounds[1:]} == {1}
    assert result.recommended.config == {"static_graph": True}


@pytest.mark.parametrize(
    ("ratio", "to_beat", "wins"),
    [
        (Ratio(3.1, 2.3, 4.2), 2.35, True),
        (Ratio(2.5, 1.9, 3.3), 2.35, False),
        (Ratio(2.0, 0.9, 4.4), 1.1, False),
    ],
)
def test_a_proven_gain_from_a_launch_needs_only_a_likely_lead_over_another(ratio, to_beat, wins):
    assert Finalist(None, {}, None, ratio=ratio, to_beat=to_beat).wins is wins
