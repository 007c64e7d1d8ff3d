"""A script changes its habits after some updates. It must end with the plain run's weights."""

import pytest

from support.knobs import declined, fallen_back, reports, same_weights, toy_script

slow = pytest.mark.slow
STATIC, SPLIT = {"static_graph": True}, {"accumulation_steps": 4}
RECOMPUTE, LAYOUT = {"activation_checkpointing": True}, {"channels_last": True}


def changing(jobs, model, wrap="DDP(network)", before_step="pass", passes=1):
    """`late` is true from the fourth update on. Weight decay moves whatever has a gradient."""
    return toy_script(
        jobs,
        "import contextlib, random\nrandom.seed(rank)",
        model,
        f"""
        network = Network()
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters(), 0.1, 0.9, weight_decay=0.1)
        batches, seen = toy.epochs(toy.loader_of(toy.Points())), []
        for step in range(7):
            late = step >= 3
            {before_step}
            optimizer.zero_grad()
            for index in range({passes}):
                with model.no_sync() if index + 1 < {passes} else contextlib.nullcontext():
                    toy.loss_of(model, next(batches)).backward()
            optimizer.step()
        toy.report(network, seen=seen)
        """,
    )


def check_falls_back(jobs, script, config, reason, **options):
    plain = reports(jobs, script, **options)
    tuned, said = fallen_back(jobs, script, config=config, **options)
    assert f"`{next(iter(config))}` falls back" in said
    assert reason in said
    for own, other in zip(plain, tuned, strict=True):
        assert other["weights"] == same_weights(own)
        assert other["seen"] == pytest.approx(own["seen"], abs=1e-5)


def branching(jobs, uses_blocks, **options):
    model = f"""
        class Network(toy.Network):
            def forward(self, points):
                hidden = self.stem(points)
                return self.head(self.blocks(hidden) if {uses_blocks} else hidden)
    """
    return changing(jobs, model, "DDP(network, find_unused_parameters=True)", **options)


@pytest.mark.parametrize(
    ("uses_blocks", "options", "others"),
    [
        ("True", {"before_step": "network.stem.requires_grad_(late)"}, {}),
        ("not late", {}, {}),
        ("(rank, step) != (1, 3)", {}, {"gradient_as_bucket_view": True, "bucket_cap_mb": 0.002}),
        pytest.param(
            "True", {"before_step": "network.stem.requires_grad_(not late)"}, {}, marks=slow
        ),
        pytest.param("(rank, step, index) == (1, 3, 0)", {"passes": 2}, {}, marks=slow),
    ],
    ids=["unfreezes", "skips", "one-rank-skips", "freezes", "one-rank-adds-under-no-sync"],
)
def test_a_graph_that_changes(jobs, uses_blocks, options, others):
    script = branching(jobs, uses_blocks, **options)
    check_falls_back(jobs, script, STATIC | others, "other parameters than the first")


def test_a_graph_that_stays_is_not_searched_again(jobs):
    script = branching(jobs, "False", before_step="seen.append(toy.collectives())")
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, STATIC))
    # The search ends in an all-reduce of its own.
    assert [each["seen"][-1] - each["seen"][-2] for each in (plain, tuned)] == [2, 1]
    assert tuned["weights"] == same_weights(plain, within=0)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("self.calls.add_(1)", "updates `calls`"),
        pytest.param("return output.sum(0, True).expand(8, -1)", "no row", marks=slow),
    ],
)
def test_a_model_that_can_no_longer_be_split(jobs, habit, reason):
    model = f"""
        class Network(toy.Network):
            def __init__(self):
                super().__init__()
                self.register_buffer("calls", torch.zeros(()))

            def forward(self, points):
                output = super().forward(points)
                if late:
                    {habit}
                return output
    """
    check_falls_back(jobs, changing(jobs, model), SPLIT, reason)


@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("hidden * random.random()", "draws from `random`"),
        pytest.param("hidden.mul_(0.5)", "in place", marks=slow),
    ],
)
def test_a_block_that_can_no_longer_be_recomputed(jobs, habit, reason):
    model = f"""
        Network, forward = toy.Network, toy.Block.forward
        toy.Block.forward = lambda self, hidden: forward(self, {habit} if late else hidden)
    """
    check_falls_back(jobs, changing(jobs, model), RECOMPUTE, reason)


CONVOLVING = """
    class Network(nn.Module):
        def __init__(self):
            super().__init__()
            self.stem, self.head = nn.Conv2d(3, 6, 3, padding=1), nn.Linear(24, toy.CLASSES)

        def forward(self, points):
            hidden = self.stem(points.view(-1, 3, 2, 2)).relu()
            return self.head(hidden.view(len(hidden), -1) if late else hidden.flatten(1))
"""


def test_late_views_across_channels_read_and_write_what_they_should(jobs):
    views = (
        "if late: weight = network.stem.weight; seen += weight.view(-1).tolist(); "
        "seen += weight.grad.view(-1).tolist(); weight.data.view(-1)[::2] = 0"
    )
    check_falls_back(jobs, changing(jobs, CONVOLVING, before_step=views), LAYOUT, "`.view`")


@slow
@pytest.mark.parametrize(
    ("habit", "reason"),
    [
        ("network.stem.weight.data[0].view(-1).zero_()", "keeps a view or slice"),
        ("kept = network.stem.weight.view(-1)", "keeps a view or slice"),
        ("network.stem.weight.grad[0].view(-1).zero_()", "writes through"),
    ],
)
def test_a_view_that_another_layout_cannot_share_stops_the_run(jobs, habit, reason):
    script = changing(jobs, CONVOLVING, before_step=f"if late: {habit}")
    assert reason in declined(jobs, script, config=LAYOUT)


@slow
def test_a_late_failure_to_compile_runs_no_layer_twice(jobs):
    model = """
        def backend(graph, inputs):
            assert not late, "no kernel for this"
            return graph

        torch.compiler.set_stance(force_backend=backend)

        class Network(toy.Network):
            def __init__(self):
                super().__init__(norm=nn.BatchNorm1d)

            def forward(self, points):
                hidden = self.blocks(self.stem(points))
                torch._dynamo.graph_break()
                return self.head(hidden.tanh() if late else hidden)
    """
    check_falls_back(jobs, changing(jobs, model), {"compile": True}, "torch.compile failed")


@slow
def test_a_hook_that_the_script_registers_late_replaces_the_compression(jobs):
    model = """
        from torch.distributed.algorithms.ddp_comm_hooks.default_hooks import allreduce_hook

        Network = toy.Network

        def hook(state, bucket):
            seen.append(step)
            return allreduce_hook(state, bucket)
    """
    script = changing(jobs, model, before_step="if step == 3: model.register_comm_hook(None, hook)")
    (first, second), said = fallen_back(jobs, script, config={"gradient_compression": "bf16"})
    assert "own communication hook" in said
    assert first["seen"] == [3, 4, 5, 6]
    assert first["weights"] == second["weights"]


@slow
def test_a_late_group_that_cannot_be_fused(jobs):
    script = toy_script(
        jobs,
        """
        real, phase = torch.ones(2, requires_grad=True), torch.ones(2, dtype=torch.cfloat)
        optimizer = torch.optim.Adam([real])
        for step in range(3):
            if step == 1:
                optimizer.add_param_group({"params": [phase.requires_grad_()]})
            (real * phase).abs().sum().backward()
            optimizer.step()
        fused = [bool(group["fused"]) for group in optimizer.param_groups]
        toy.report(fused=fused, moved=bool(phase[0] != 1))
        """,
    )
    seen, said = fallen_back(jobs, script, config={"fused_optimizer": True}, ranks=1)
    assert seen == [{"fused": [True, False], "moved": True}]
    assert "no fused kernel" in said


def test_our_own_split_does_not_count_as_the_scripts_checkpointing(jobs):
    script = changing(jobs, "Network = toy.Network")
    config = SPLIT | {"activation_checkpointing": False}
    assert reports(jobs, script, config=config)[0]["weights"] == same_weights(
        reports(jobs, script)[0]
    )
