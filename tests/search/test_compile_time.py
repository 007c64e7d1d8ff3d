"""`compile` takes far longer than a trial's steps. The order of trials and the budget heed that."""

import pytest

BF16, COMPILE = {"precision": "bf16"}, {"compile": True}


@pytest.fixture
def transformer(machine):
    """In float32 its products take the time. Only in bf16 is there much for compiling to fuse."""

    def compute(config):
        if config.get("precision") not in ("bf16", "fp16"):
            return 3.6 if config.get("compile") else 4.0
        return 0.6 if config.get("compile") else 1.0

    machine.compute, machine.startup_s, machine.compile_s = compute, 10.0, 25.0
    return machine


def test_compiling_comes_after_the_cheap_keys_and_is_tried_on_a_far_faster_offer(
    transformer, simulate
):
    result = simulate()

    configs = [trial.config for trial in result.trials]
    assert configs.index(BF16) < configs.index(COMPILE)
    assert {each.get("precision") for each in configs if "compile" in each} == {None, "bf16"}
    assert (result.recommended.config, result.offered.config) == (COMPILE, BF16 | COMPILE)


@pytest.mark.parametrize("compile_s", [10.0, 25.0, 150.0])
@pytest.mark.parametrize("timeout_s", [80, 130, 160, 200, 280])
def test_no_timeout_loses_the_cheap_gain_to_compiling(transformer, simulate, timeout_s, compile_s):
    transformer.compile_s = compile_s

    result = simulate(accept=["lossy"], timeout_s=timeout_s)

    assert result.recommended.config in (BF16, BF16 | COMPILE)
    assert result.wall_s <= timeout_s


def test_the_first_estimate_counts_compiling(machine, simulate):
    machine.compute = lambda config: 0.7 if config.get("compile") else 1.0
    machine.startup_s, machine.compile_s = 5.0, 12.0

    result = simulate(exact=True)

    assert result.recommended.config == COMPILE
    assert result.estimate_s == pytest.approx(result.wall_s, rel=0.3)


def test_workers_are_tried_where_only_bf16_leaves_the_gpu_waiting_for_data(transformer, simulate):
    measure = transformer.measure

    def hidden_in_float32(config):
        transformer.load_ms = 60.0 if config.get("precision") in ("bf16", "fp16") else 0.0
        return measure(config)

    transformer.measure = hidden_in_float32

    assert "num_workers" in simulate().offered.config
