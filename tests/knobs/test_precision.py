import math

import pytest

from support.knobs import CLASSIFIER, declined, fallen_back, reports, same_weights, toy_script

FP16 = {"precision": "fp16"}


def test_the_model_runs_in_the_chosen_type_and_clips_true_gradients(jobs):
    plain, *lossy = (
        reports(jobs, CLASSIFIER, config=config)[0] for config in ({}, {"precision": "bf16"}, FP16)
    )
    dtypes = [each["dtype"] for each in (plain, *lossy)]
    assert dtypes == ["torch.float32", "torch.bfloat16", "torch.float16"]
    for each in lossy:
        assert each["norm"] == pytest.approx(plain["norm"], rel=0.02)
        assert each["weights"] == same_weights(plain, within=5e-3)


def test_an_output_in_the_other_half_type_is_widened_too(jobs):
    script = toy_script(
        jobs,
        "",
        """
        class Recurrent(nn.Linear):
            def forward(self, inputs):
                with torch.autocast("cpu", torch.float16, torch.is_autocast_enabled("cpu")):
                    return super().forward(inputs)

        network = Recurrent(4, 4)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        output = network(torch.ones(2, 4))
        output.sum().backward()
        optimizer.step()
        assert output.dtype == torch.float32, output.dtype
        toy.report(network)
        """,
    )
    assert reports(jobs, script, ranks=1, config={"precision": "bf16"})


def weighted(jobs, weight, step="optimizer.step()", before=""):
    return toy_script(
        jobs,
        before,
        f"""
        network = toy.Network()
        model = DDP(network)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches, norms, moved = toy.epochs(toy.loader_of(toy.Points())), [], []
        for step in range(16):
            for index in range(2):
                (toy.loss_of(model, next(batches)) * ({weight})).backward()
            norms.append(nn.utils.clip_grad_norm_(model.parameters(), 1.0).item())
            head = network.head.weight.clone()
            {step}
            optimizer.zero_grad()
            moved.append(not torch.equal(head, network.head.weight))
        toy.report(network, norms=norms, moved=moved)
        """,
    )


def test_gradients_too_small_for_fp16_survive(jobs):
    script = weighted(jobs, "1e-7")
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, FP16))
    assert tuned["norms"] == pytest.approx(plain["norms"], rel=0.02, abs=0)


@pytest.mark.parametrize(
    "others", [{}, pytest.param({"defer_gradient_sync": True}, marks=pytest.mark.slow)]
)
def test_an_overflow_on_one_rank_skips_that_update_on_all(jobs, others):
    script = weighted(jobs, "1e6 if (rank, step, index) == (1, 3, 0) else 1")
    first, second = reports(jobs, script, config=FP16 | others)
    assert first["moved"] == second["moved"] == [step != 3 for step in range(16)]
    assert first["weights"] == second["weights"]
    assert all(map(math.isfinite, first["weights"]))


def test_a_loss_that_no_scale_can_hold_is_trained_on_in_float32(jobs):
    script = weighted(jobs, "1e9 if step else 1")
    (first, second), said = fallen_back(jobs, script, config=FP16)
    assert "without any loss scaling" in said
    # From 4096, the scale is halved twelve times.
    assert first["moved"] == [True, *[False] * 13, True, True]
    assert first["weights"] == second["weights"]
    assert all(map(math.isfinite, first["weights"]))


def test_an_activation_that_overflows_leaves_no_trace_in_batch_norm(jobs):
    script = toy_script(
        jobs,
        """
        network = toy.Network(norm=nn.BatchNorm1d)
        optimizer = torch.optim.SGD(network.parameters(), 0.1)
        for step, (points, labels) in enumerate(toy.loader_of(toy.Points(32))):
            optimizer.zero_grad()
            toy.loss_of(network, (points * (1e6 if step == 2 else 1), labels)).backward()
            optimizer.step()
        toy.report(network)
        """,
    )
    assert all(map(math.isfinite, reports(jobs, script, config=FP16, ranks=1)[0]["weights"]))


@pytest.mark.slow
def test_a_script_with_its_own_scaler_is_not_scaled_twice(jobs):
    script = weighted(
        jobs,
        "scaler.scale(torch.ones(()))",
        step="scaler.step(optimizer); scaler.update()",
        before="scaler = torch.amp.GradScaler('cpu')",
    )
    assert "scales its loss itself" in declined(jobs, script, config=FP16)


@pytest.mark.slow
def test_a_script_with_its_own_autocast_is_left_as_it_is(jobs):
    plain, tuned = (
        reports(jobs, CLASSIFIER, "--amp", config=config)[0]
        for config in ({}, {"precision": "bf16"})
    )
    assert tuned["weights"] == same_weights(plain, within=0)


@pytest.mark.slow
def test_a_compiled_model_is_cast_too(jobs):
    eager, compiled = (
        reports(jobs, CLASSIFIER, *words, config={"precision": "bf16"})[0]
        for words in ([], ["--compile"])
    )
    assert compiled["weights"] == same_weights(eager, within=1e-6)


def hooked(jobs, hook):
    return weighted(
        jobs,
        "1e6 if step == 3 else 1",
        before=f"""
            class Hooked(toy.Network):
                def __init__(self):
                    super().__init__()
                    for parameter in self.parameters():
                        parameter.{hook}
            toy.Network = Hooked
        """,
    )


def test_a_parameters_hook_gets_true_gradients_and_hides_no_overflow(jobs):
    script = hooked(jobs, "register_hook(lambda gradient: gradient.clamp(-0.1, 0.1))")
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, FP16))
    assert tuned["norms"][:3] == pytest.approx(plain["norms"][:3], rel=0.02)
    assert tuned["moved"] == [step != 3 for step in range(16)]


@pytest.mark.slow
def test_a_step_during_the_backward_pass_is_declined(jobs):
    script = hooked(jobs, "register_post_accumulate_grad_hook(lambda _: optimizer.step())")
    assert "during the backward pass" in declined(jobs, script, config=FP16)
