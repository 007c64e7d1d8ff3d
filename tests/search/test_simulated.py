import json

import optuna
import pytest
from optuna.storages.journal import JournalFileBackend, JournalStorage

from autotune.config import load_config
from autotune.errors import AutotuneError, UsageError
from autotune.launch.local.failures import JobFailure
from autotune.search.space import identity
from support.records import GIB

BOTH = {"num_workers", "defer_gradient_sync"}
OUT_OF_MEMORY = JobFailure("out_of_memory", "rank 0 failed: CUDA out of memory")


def lucky_once(machine, key, usually):
    def compute(config):
        runs = sum(key in run for run in machine.runs)
        return 1.0 if key not in config else 0.85 if runs == 1 else usually

    return compute


def test_the_first_trial_is_all_that_the_diagnosis_asks_for(two_faults, simulate):
    result = simulate(trials=2)
    assert [set(trial.config) for trial in result.trials] == [set(), BOTH]
    assert result.recommended.speedup == pytest.approx(498.6 / 128.6, rel=0.01)


def test_no_config_is_tried_twice_and_the_budget_holds(two_faults, simulate):
    configs = [identity(trial.config) for trial in simulate(trials=12).trials]
    assert len(set(configs)) == len(configs) <= 12


def test_it_stops_when_nothing_worthwhile_is_left(machine, simulate):
    result = simulate(trials=500)
    assert len(result.trials) < 25
    assert result.verdict.startswith("Keep your settings")
    assert not any("num_workers" in trial.config for trial in result.trials)


def test_a_lossy_winner_has_the_best_exact_config_beside_it(two_faults, simulate, tmp_path):
    result = simulate("out", accept=["lossy"])
    assert (result.recommended.effect, result.offered) == ("lossy", None)
    assert set(result.best_exact.config) == BOTH
    assert result.recommended.speedup > result.best_exact.speedup > 3
    assert load_config(tmp_path / "out/recommended.yaml") == result.recommended.config
    assert load_config(tmp_path / "out/recommended-exact.yaml") == result.best_exact.config


@pytest.mark.parametrize(("beside_compression", "kept"), [(1.0, {"fused_optimizer"}), (1.2, set())])
def test_an_offer_builds_on_the_recommendation_unless_it_is_faster_without(
    two_faults, simulate, beside_compression, kept
):
    def compute(config):
        if "fused_optimizer" not in config:
            return 1.0
        return beside_compression if "gradient_compression" in config else 0.9

    two_faults.compute = compute
    result = simulate()
    assert set(result.recommended.config) == {*BOTH, "fused_optimizer"}
    assert set(result.offered.config) == {*BOTH, "gradient_compression", *kept}


def test_each_change_of_a_lossy_winner_is_weighed(two_faults, simulate):
    result = simulate(accept=["lossy"])
    worth = {change.key: change.worth for change in result.recommended.changes}
    exact = result.best_exact.step_ms / result.recommended.step_ms
    assert worth["gradient_compression"] == pytest.approx(exact)
    assert min(worth[key] for key in BOTH) > 1.25


def test_what_only_saves_memory_is_not_tried_for_speed_unless_it_is_named(machine, simulate):
    saving = {"activation_checkpointing", "accumulation_steps"}
    assert not any(saving & {*trial.config} for trial in simulate().trials)
    assert len(simulate(knobs=["accumulation_steps"]).trials) == 2


@pytest.mark.parametrize(("scale", "says"), [(0.75, "after 1500 steps"), (1.1, "never pays")])
def test_compile_time_is_given_apart_with_the_steps_after_which_it_pays(
    machine, simulate, scale, says
):
    machine.compute = lambda config: scale if config.get("compile") else 1.0
    result = simulate(knobs=["compile"])
    assert result.trials[1].compile_ms == 30_000
    assert any(says in note for note in result.notes), result.notes


def test_exact_tries_no_lossy_value(two_faults, simulate):
    result = simulate(exact=True)
    assert not any({"precision", "gradient_compression"} & set(run) for run in two_faults.runs)
    assert ("precision", "bf16") in [(each.key, each.value) for each in result.declined]


def test_a_lossy_value_loses_a_near_tie(machine, simulate):
    machine.load_ms = 200.0
    machine.compute = lambda config: 0.96 if "precision" in config else 1.0
    assert set(simulate().recommended.config) == {"num_workers"}


def test_a_change_that_does_not_earn_its_place_is_taken_out(two_faults, simulate):
    two_faults.compute = lucky_once(two_faults, "static_graph", usually=0.98)
    result = simulate(exact=True)
    assert any("less the changes" in (trial.passed_over or "") for trial in result.trials)
    worth = {change.key: change.worth for change in result.recommended.changes}
    assert worth == pytest.approx({"num_workers": 2.94, "defer_gradient_sync": 1.93}, rel=0.02)


def test_the_last_change_left_is_worth_the_whole_gain(machine, simulate):
    lucky, real = lucky_once(machine, "static_graph", usually=1.0), "gradient_as_bucket_view"
    machine.compute = lambda config: lucky(config) * (0.7 if real in config else 1.0)
    result = simulate(knobs=[], tune={real: [True], "static_graph": [True]})
    assert any("less the changes" in (trial.passed_over or "") for trial in result.trials)
    (change,) = result.recommended.changes
    assert change.worth == pytest.approx(result.recommended.speedup)


@pytest.mark.parametrize("inference_ms", [8.0, 1075.0])
def test_the_verdict_says_what_frequent_evaluation_leaves_of_a_gain(
    machine, simulate, inference_ms
):
    machine.inference_ms = inference_ms
    machine.compute = lambda config: 0.5 if config else 1.0
    verdict = simulate(knobs=["static_graph"]).verdict
    assert verdict.startswith("1.81x faster")
    says = "take 75% of the run: unless they gain too, 1.81x is 1.13x in all."
    assert verdict.endswith(says if inference_ms > 100 else "ms.")


def test_a_faster_value_that_trains_another_model_is_never_recommended(two_faults, simulate):
    two_faults.is_wrong = lambda config: "defer_gradient_sync" in config
    result = simulate(exact=True)
    assert result.trials[1].state == "rejected"
    assert {t.state for t in result.trials if "defer_gradient_sync" in t.config} <= {
        "rejected",
        "pruned",
    }
    assert set(result.recommended.config) == {"num_workers"}
    assert result.recommended.verification.config == result.recommended.config
    assert "The gradients differ." in [each.reason for each in result.declined]


def test_a_declined_value_is_tried_once(two_faults, simulate, declining):
    two_faults.fails = lambda c: "defer_gradient_sync" in c and declining("defer_gradient_sync")
    result = simulate(exact=True)
    assert sum("defer_gradient_sync" in run for run in two_faults.runs) == 1
    assert set(result.recommended.config) == {"num_workers"}


def test_a_winner_that_crashes_when_run_again_gives_way_to_the_next(machine, simulate):
    machine.load_ms = 250.0
    machine.compute = lambda config: 0.5 if "static_graph" in config else 1.0
    crash = JobFailure("error", "rank 1 failed: RuntimeError")
    machine.fails = lambda c: "static_graph" in c and machine.runs.count(c) > 1 and crash
    result = simulate(knobs=["num_workers", "static_graph"], trials=3)
    assert set(result.recommended.config) == {"num_workers"}
    assert "when it was run again" in result.trials[2].reason


@pytest.mark.slow
def test_a_gain_as_large_as_the_noise_is_found_though_the_script_is_short(machine, simulate):
    machine.noise, machine.drift, machine.updates = 0.08, 0.02, 300
    machine.compute = lambda config: 0.87 if "static_graph" in config else 1.0
    keys = ["static_graph", "gradient_as_bucket_view", "precision"]
    results = [simulate(seed=seed, knobs=keys) for seed in range(30)]
    assert sum("static_graph" in result.recommended.config for result in results) >= 27
    assert max(result.launches for result in results) <= 10


@pytest.mark.slow
def test_noise_and_drift_alone_are_rarely_called_a_gain(machine, simulate):
    machine.noise = machine.drift = 0.06
    results = [simulate(seed=seed, trials=6) for seed in range(40)]
    assert sum(min(t.step_ms for t in r.trials) * 1.05 < r.trials[0].step_ms for r in results) > 5
    assert sum(bool(result.recommended.config) for result in results) <= 2


@pytest.mark.slow
def test_the_speedup_comes_from_fresh_blocks_and_its_interval_holds_the_truth(machine, simulate):
    machine.load_ms, machine.noise = 80.0, 0.03
    chosen = [simulate(trials=2).recommended for _ in range(100)]
    held = [low < 169.6 / 89.6 < high for low, high in (each.speedup_interval for each in chosen)]
    assert sum(held) >= 90


def test_the_scripts_own_flags_are_tuned_but_never_the_global_batch(machine, simulate):
    tiles = {2: 0.9, 4: 0.6, 8: 1.5}
    machine.compute = lambda config: tiles.get(config.get("script_args", {}).get("tile"), 1.0)
    result = simulate(knobs=[], tune={"tile": [2, 4, 8], "batch": [16]})
    assert result.recommended.config == {"script_args": {"tile": 4}}
    (batch,) = [t for t in result.trials if "batch" in t.config.get("script_args", {})]
    assert (batch.state, batch.reason) == ("rejected", "it changes the global batch from 16 to 32")


class TestMemory:
    def test_a_limit_that_the_baseline_breaks_gets_the_fastest_config_that_fits(self, simulate):
        result = simulate(memory_limit_bytes=41 * GIB, exact=True)
        assert result.trials[0].state == "out_of_memory"
        assert result.recommended.config == {"sharding": "zero1"}
        assert result.recommended.peak_bytes == 40 * GIB
        assert result.recommended.speedup < 1

    def test_what_cannot_fit_is_not_tried(self, simulate, tmp_path):
        result = simulate("out", memory_limit_bytes=10 * GIB)
        assert len(result.trials) == 1
        assert result.verdict.startswith("Nothing in 1 trial both fits in 10.0 GiB")
        assert not (tmp_path / "out/recommended.yaml").exists()

    def test_a_baseline_that_runs_out_is_never_compared_with(self, machine, simulate):
        machine.capacity_gib = 38
        result = simulate(exact=True)
        chosen = result.recommended
        assert (result.baseline.step_ms, chosen.speedup) == (None, None)
        assert chosen.peak_bytes <= 38 * GIB
        assert chosen.verification.passed
        assert all(reference not in ({}, config) for config, reference in machine.verified)

    def test_when_nothing_runs_it_says_so(self, machine, simulate):
        machine.capacity_gib = 1
        with pytest.raises(AutotuneError, match="runs out of memory"):
            simulate()


class TestResuming:
    @pytest.fixture
    def interrupted(self, two_faults, simulate, tmp_path):
        def interrupt(count):
            if count and len(json.loads((tmp_path / "out/search.json").read_text())["trials"]) == 3:
                two_faults.on_run = lambda count: None
                raise KeyboardInterrupt

        two_faults.on_run = interrupt
        return simulate("out", trials=6)

    def test_ctrl_c_keeps_the_finished_trials_and_recommends_nothing(self, interrupted, tmp_path):
        stored = json.loads((tmp_path / "out/search.json").read_text())
        assert (stored["interrupted"], len(stored["trials"])) == (True, 3)
        assert stored["recommended"]["config"] == {}
        storage = JournalStorage(JournalFileBackend(str(tmp_path / "out/study.journal")))
        study = optuna.load_study(study_name="autotune", storage=storage)
        assert study.best_value == min(trial.step_ms for trial in interrupted.trials)

    def test_it_goes_on_as_if_never_stopped(self, interrupted, simulate, tmp_path, monkeypatch):
        # Each run has its own estimate, and one that is late makes other trials.
        monkeypatch.setattr("autotune.search.budget.Budget.spare_s", lambda *arguments: 1.0)
        with (tmp_path / "out/study.journal").open("a") as journal:
            journal.write('{"op_code": 4, "torn')
        (tmp_path / "out/study.journal.lock").symlink_to("study.journal")
        resumed = simulate("out", trials=6)
        assert [t.step_ms for t in resumed.trials[:3]] == [t.step_ms for t in interrupted.trials]
        assert [t.config for t in resumed.trials] == [t.config for t in simulate(trials=6).trials]

    def test_a_changed_script_or_command_is_noticed(self, interrupted, simulate, tmp_path):
        with pytest.raises(UsageError, match="the command changed"):
            simulate("out", words=["train.py", "--lr=1"])
        with pytest.raises(UsageError, match="options changed"):
            simulate("out", exact=True)
        (tmp_path / "model.py").write_text("WIDTH = 2")
        with pytest.raises(UsageError, match="the script changed"):
            simulate("out")

    def test_another_machine_is_noticed(self, interrupted, simulate, monkeypatch):
        monkeypatch.setattr("autotune.probes.machine.cpus", lambda: 999)
        with pytest.raises(UsageError, match="the machine changed"):
            simulate("out")

    def test_a_journal_that_is_none_is_named_and_left_alone(self, simulate, tmp_path):
        (tmp_path / "out").mkdir()
        (tmp_path / "out/study.journal").write_text("one\ntwo\n")
        with pytest.raises(UsageError, match=r"cannot read .*study\.journal"):
            simulate("out")
        assert (tmp_path / "out/study.journal").read_text() == "one\ntwo\n"


def test_a_lossy_value_by_itself_must_earn_its_loss_too(machine, simulate):
    machine.compute = lucky_once(machine, "precision", usually=0.96)
    result = simulate(knobs=["precision"], trials=2)
    assert result.recommended.config == {}
    assert "too little" in result.notes[0]


class TestStandIn:
    def test_it_is_not_tried_again_under_another_spelling(self, machine, simulate):
        machine.capacity_gib = 38
        configs = [trial.config for trial in simulate(exact=True).trials]
        spelled = [identity({k: v for k, v in each.items() if v != []}) for each in configs]
        assert len(set(spelled)) == len(spelled)

    def test_its_precision_is_not_taken_for_the_scripts_own(self, machine, simulate):
        machine.load_ms = 250.0
        machine.fails = lambda config: config.get("precision") != "bf16" and OUT_OF_MEMORY
        chosen = simulate(knobs=["precision", "num_workers"]).offered
        assert set(chosen.config) == {"precision", "num_workers"}

    def test_a_declined_key_leaves_the_rest_of_a_mix(self, machine, simulate, declining):
        def fails(config):
            if "sharding" in config:
                return declining("sharding")
            return not {"accumulation_steps", "precision"} <= set(config) and OUT_OF_MEMORY

        machine.fails = fails
        assert {"accumulation_steps", "precision"} <= set(simulate().offered.config)

    def test_checkpointing_is_tried_where_nothing_else_fits(self, machine, simulate):
        machine.fails = lambda config: "activation_checkpointing" not in config and OUT_OF_MEMORY
        assert simulate(exact=True).recommended.config["activation_checkpointing"]

    def test_with_no_trial_left_it_asks_for_more(self, machine, simulate):
        machine.capacity_gib = 41
        with pytest.raises(AutotuneError, match="raise --trials"):
            simulate(trials=1)


class TestShortScript:
    def test_the_result_says_what_could_not_be_measured(self, machine, simulate):
        machine.steps, machine.is_traced = 2, lambda config: False
        short, unchecked = simulate(trials=1, memory_limit_bytes=GIB).notes
        assert "only 2 steps" in short
        assert "--memory-limit was not checked" in unchecked

    def test_a_config_whose_memory_is_unknown_is_not_said_to_fit(self, machine, simulate):
        machine.is_traced = lambda config: not config
        result = simulate(trials=3, memory_limit_bytes=41 * GIB)
        assert result.recommended.config == {}
        assert "may not fit" in result.trials[1].reason


def test_a_gain_whose_first_block_was_unlucky_gets_more(machine, simulate):
    def compute(config):
        if not config:
            return (0.93, 1.07)[machine.runs.count({}) % 2]
        return 1.08 if machine.runs.count(config) == 1 else 0.85

    machine.compute = compute
    assert simulate(knobs=["static_graph"]).recommended.config == {"static_graph": True}


def test_on_a_quiet_machine_a_change_that_does_nothing_gets_one_block(machine, simulate):
    simulate(knobs=["static_graph"])
    assert machine.runs.count({"static_graph": True}) == 1


def test_only_a_trials_first_block_may_give_up(machine, simulate):
    machine.noise = 0.1
    simulate(knobs=["static_graph"])
    assert machine.runs.count({"static_graph": True}) > 2
    assert sum(bool(window.give_up_ms) for window in machine.windows) == 1


@pytest.mark.parametrize("load_ms", [0.0, 200.0])
@pytest.mark.parametrize("faster", ["precision", "accumulation_steps", "sharding", "compile"])
def test_each_named_key_gets_a_trial_before_any_gets_a_second(machine, simulate, faster, load_ms):
    machine.load_ms, machine.micro_batches = load_ms, 2
    machine.compute = lambda config: 0.6 if faster in config else 1.0
    keys = {"num_workers", "accumulation_steps", "defer_gradient_sync", "static_graph", faster}
    trials = simulate(knobs=sorted(keys), trials=len(keys) + 1).trials
    assert keys <= {key for trial in trials for key in trial.config}
