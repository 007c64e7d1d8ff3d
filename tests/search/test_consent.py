"""What a search recommends, what it only offers, and what it says of each family."""

import json

import pytest

from autotune.config import load_config
from autotune.errors import UsageError
from autotune.search.options import parse_accept
from support.records import GIB

BOTH = {"num_workers", "defer_gradient_sync"}


def said(result):
    return {each.name: (each.status, each.reason) for each in result.families}


def test_a_faster_lossy_config_is_offered_and_not_recommended(two_faults, simulate, tmp_path):
    result = simulate("out")
    assert set(result.recommended.config) == BOTH
    assert set(result.offered.config) == {*BOTH, "gradient_compression"}
    assert result.offered.verification.passed
    assert result.offered.speedup > result.recommended.speedup > 3
    assert "if you accept that it is lossy" in result.verdict
    assert load_config(tmp_path / "out/recommended.yaml") == result.recommended.config
    assert load_config(tmp_path / "out/offered.yaml") == result.offered.config
    assert "The offered config is lossy" in (tmp_path / "out/offered.yaml").read_text()
    assert "compress_gradients" in (tmp_path / "out/by_hand_offered.py").read_text()
    assert "compress_gradients" not in (tmp_path / "out/by_hand.py").read_text()
    stored = json.loads((tmp_path / "out/search.json").read_text())
    assert stored["offered"]["needs"] == ["lossy"]
    assert stored["launches"] == two_faults.launches == 3


@pytest.mark.parametrize(
    ("first", "later", "why"), [(0.97, 0.97, "under 3%"), (0.7, 1.0, "not confirmed")]
)
def test_consent_is_not_said_to_hold_back_a_trial_where_nothing_is_offered(
    machine, simulate, first, later, why
):
    machine.compute = lambda c: 1.0 if not c else first if machine.runs.count(c) == 1 else later
    result = simulate(knobs=["precision"], trials=2)
    assert result.offered is None
    assert why in result.trials[1].passed_over


def test_a_faster_trial_that_there_was_no_time_to_offer_says_so(two_faults, simulate):
    def interrupt(config):
        if "gradient_compression" in config:
            raise KeyboardInterrupt

    two_faults.is_wrong = interrupt
    result = simulate()
    assert (set(result.recommended.config), result.offered) == (BOTH, None)
    assert "ended before" in min(result.trials, key=lambda trial: trial.step_ms).passed_over


def test_accepting_in_the_same_folder_takes_the_offer_away(two_faults, simulate, tmp_path):
    offered = simulate("out").offered
    result = simulate("out", accept=["lossy"])
    assert (result.recommended.config, result.offered) == (offered.config, None)
    assert not (tmp_path / "out/offered.yaml").exists()


def test_accepting_one_effect_accepts_no_other(two_faults, simulate):
    result = simulate(accept=["reordered", "recounted"])
    assert (set(result.recommended.config), result.offered.needs) == (BOTH, ["lossy"])


def test_a_value_that_the_user_names_has_their_consent_but_for_exact(machine, simulate):
    machine.compute = lambda config: 0.5 if "precision" in config else 1.0
    named = {"knobs": ["precision"], "tune": {"precision": ["bf16"]}}
    assert simulate(**named).recommended.config == {"precision": "bf16"}
    assert simulate(**named, exact=True).recommended.config == {}
    unnamed = simulate(knobs=["precision"])
    assert (unnamed.recommended.config, unnamed.offered.config) == ({}, {"precision": "bf16"})
    assert "Keep your settings" not in unnamed.verdict


def test_what_fits_only_with_a_loss_is_not_recommended(machine, simulate, tmp_path):
    machine.capacity_gib = 1000
    fits = machine.measure

    def measure(config):
        summary = fits(config)
        for rank in summary.ranks:
            rank.memory.peak_bytes -= 8 * GIB * ("precision" in config)
        return summary

    machine.measure = measure
    result = simulate("out", knobs=["precision"], memory_limit_bytes=45 * GIB)
    assert result.verdict.startswith("It fits only with precision: bf16")
    assert load_config(tmp_path / "out/offered.yaml") == {"precision": "bf16"}
    assert not (tmp_path / "out/recommended.yaml").exists()


class TestStreams:
    @pytest.fixture(autouse=True)
    def stream(self, machine):
        machine.streams, machine.load_ms = True, 250.0

    def test_one_worker_is_recommended_and_more_are_offered(self, simulate):
        result = simulate()
        assert result.recommended.config == {"num_workers": 1}
        assert result.offered.config["num_workers"] > 1
        assert (result.offered.needs, result.offered.effect) == (["reordered"], "reordered")

    def test_exact_tries_one_worker_alone(self, machine, simulate):
        assert simulate(exact=True).offered is None
        assert {run.get("num_workers") for run in machine.runs} == {None, 1}

    def test_one_that_does_not_split_still_gets_one_worker(self, machine, simulate, declining):
        machine.fails = lambda c: c.get("num_workers", 0) > 1 and declining("num_workers")
        result = simulate()
        assert (result.recommended.config, result.offered) == ({"num_workers": 1}, None)

    def test_one_worker_needs_consent_if_verification_finds_so(self, machine, simulate):
        machine.reorders = lambda config: "num_workers" in config
        for _ in ("first", "resumed"):
            result = simulate("out")
            assert (result.recommended.config, result.offered.needs) == ({}, ["reordered"])

    def test_exact_offers_nothing_even_so(self, machine, simulate, tmp_path):
        machine.reorders = lambda config: "num_workers" in config
        for _ in ("first", "resumed"):
            result = simulate("out", exact=True)
            assert (result.recommended.config, result.offered) == ({}, None)
            assert not (tmp_path / "out" / "offered.yaml").exists()
            declined = {(each.key, each.value): each.reason for each in result.declined}
            assert declined["num_workers", 1] == "reordered, and --exact"
            assert result.trials[1].reason == "reordered, and --exact"


def test_each_family_is_accounted_for(two_faults, simulate):
    families = said(simulate())
    assert list(families) == ["buckets", "workers", "precision", "sharding", "accumulation"]
    assert families["workers"][0] == families["accumulation"][0] == "tried"
    assert "defer_gradient_sync: true is recommended" in families["accumulation"][1]
    tried = "precision: bf16, tf32, fp16; it brought no reliable gain"
    assert families["precision"] == ("tried", tried)
    tuned = said(simulate(tune={"precision": ["bf16", "fp16"]}))
    assert tuned["precision"][1].startswith("precision: bf16, fp16;")
    assert families["sharding"] == ("skipped", "by the diagnosis, it could save under 3% of a step")


@pytest.mark.parametrize(
    ("options", "status", "reason"),
    [
        ({"exact": True}, "declined", "lossy, and --exact"),
        ({"knobs": ["num_workers"]}, "skipped", "--knobs leaves it out"),
        ({"trials": 1}, "skipped", "--trials 1 left no trial for it"),
    ],
)
def test_a_family_that_is_not_tried_says_why(simulate, options, status, reason):
    assert said(simulate(**options))["precision"] == (status, reason)


def test_a_family_that_declines_or_fails_in_its_trial_says_so(machine, simulate, declining):
    machine.fails = lambda config: "precision" in config and declining("precision")
    status, reason = said(simulate())["precision"]
    assert (status, reason) == ("declined", "the script does something that it cannot follow")

    machine.fails = lambda config: None
    machine.compute = lambda config: 0.5 if "precision" in config else 1.0
    machine.is_wrong = lambda config: "precision" in config
    assert "is ruled out: The gradients differ." in said(simulate())["precision"][1]


def test_a_slow_trial_with_more_workers_is_called_slow(machine, simulate):
    machine.steps, machine.compute = 3, lambda config: 5.0 if config else 1.0
    trial = simulate(knobs=[], tune={"num_workers": [8]}).trials[1]
    assert (trial.state, trial.reason[:11]) == ("pruned", "slower than")


def test_accept_reads_as_people_type_it():
    assert parse_accept(" Recounted, lossy,") == ["lossy", "recounted"]
    for text in ("", "all", "lossy,exact"):
        with pytest.raises(UsageError, match="lossy,reordered,recounted"):
            parse_accept(text)
