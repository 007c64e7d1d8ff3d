import pytest

from support.knobs import CLASSIFIER, declined, fallen_back, reports, same_weights, toy_script

DEFER = {"defer_gradient_sync": True}


def accumulating(jobs, passes="3", between="pass", wrap="DDP(network)", before=""):
    return toy_script(
        jobs,
        before,
        f"""
        network = toy.Network()
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches, norms = toy.epochs(toy.loader_of(toy.Points())), []
        for step in range(7):
            for index in range({passes}):
                toy.loss_of(model, next(batches)).backward()
                {between}
            optimizer.step()
            optimizer.zero_grad()
        toy.report(network, norms=norms)
        """,
    )


def test_one_all_reduce_for_each_update(jobs):
    words = CLASSIFIER, "--gradient_accumulation_steps=3"
    plain, tuned = (reports(jobs, *words, config=config)[0] for config in ({}, DEFER))
    assert (plain["collectives"], tuned["collectives"]) == (3, 1)
    assert tuned["weights"] == same_weights(plain)


def test_short_updates_and_late_reads_see_averaged_gradients(jobs):
    script = accumulating(
        jobs,
        passes="[3, 3, 1, 4, 3, 2, 3][step]",
        between="if step >= 4: norms.append(network.head.weight.grad.norm().item())",
    )
    plain, tuned = (reports(jobs, script, config=config, ranks=3) for config in ({}, DEFER))
    assert len(plain[0]["norms"]) == 8
    for own, other in zip(plain, tuned, strict=True):
        assert other["norms"] == pytest.approx(own["norms"], rel=1e-5)
        assert other["weights"] == same_weights(own)


def test_a_late_read_on_one_rank_ends_the_deferring_and_names_its_line(jobs):
    script = accumulating(
        jobs,
        before="""
            import datetime, autotune.knobs.common.agreement
            autotune.knobs.common.agreement.PATIENCE = datetime.timedelta(seconds=0.2)
        """,
        between="if (rank, step, index) == (0, 3, 0) or rank == 0 < step - 3: "
        "norms.append(network.head.weight.grad.norm().item())",
    )
    line = next(n for n, text in enumerate(script.read_text().split("\n"), 1) if ".grad." in text)
    plain = reports(jobs, script)[0]
    (first, second), said = fallen_back(jobs, script, config=DEFER)
    assert "`defer_gradient_sync` falls back" in said
    assert f"train.py:{line}" in said
    assert first["weights"] == second["weights"] == same_weights(plain)
    assert first["norms"][1:] == pytest.approx(plain["norms"][1:], rel=1e-5)
    assert len(first["norms"]) == 10


def test_rank_0_may_log_the_final_gradient_and_evaluate_alone(jobs):
    script = accumulating(
        jobs,
        passes="2 if step == 4 else 3",
        between=(
            "if rank == 0 and index == (1 if step == 4 else 2): "
            "norms += [network.head.weight.grad.norm().item(), "
            "network(torch.ones(12)).norm().item()]"
        ),
    )
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, DEFER))
    assert len(plain["norms"]) == 14
    assert tuned["norms"] == pytest.approx(plain["norms"], rel=1e-5)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ({"between": "nn.utils.clip_grad_norm_(model.parameters(), 1)"}, "between micro-batches"),
        (
            {
                "before": "import torch.distributed.algorithms.ddp_comm_hooks.default_hooks as d",
                "wrap": "DDP(network); model.register_comm_hook(None, d.allreduce_hook)",
            },
            "communication hook",
        ),
    ],
)
def test_declined(jobs, habit, reason):
    assert reason in declined(jobs, accumulating(jobs, **habit), config=DEFER)


@pytest.mark.slow
def test_parameters_that_only_some_passes_use(jobs):
    script = accumulating(
        jobs,
        before="""
            def forward(self, points):
                hidden = self.stem(points)
                return self.head(self.blocks(hidden) if (index + rank + step) % 4 == 0 else hidden)
            toy.Network.forward = forward
        """,
        passes="[3, 3, 3, 1, 3, 1, 3][step]",
        between="if (step, index) == (2, 1): model.zero_grad()",
        wrap="DDP(network, find_unused_parameters=True)",
    )
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, DEFER))
    assert tuned["weights"] == same_weights(plain)


@pytest.mark.slow
def test_under_torch_compile(jobs):
    plain = reports(jobs, CLASSIFIER)[0]
    tuned = reports(jobs, CLASSIFIER, "--compile", config=DEFER)[0]
    assert tuned["collectives"] == 1
    assert tuned["weights"] == same_weights(plain)


def test_a_direct_call_of_forward_is_named_as_the_reason(jobs):
    script = toy_script(
        jobs,
        """
        model = DDP(toy.Network())
        model.forward(torch.ones(2, toy.FEATURES)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """,
    )
    assert "`model.forward(...)`" in declined(jobs, script, config=DEFER, ranks=1)
