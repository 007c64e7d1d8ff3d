from pathlib import Path

import pytest
import torch

from support.knobs import CLASSIFIER, FLAGS, declined, reports, same_weights, toy_script

LANGUAGE_MODEL = Path(__file__).parents[3] / "shared" / "workloads" / "language_model.py"
SPLIT = {"accumulation_steps": 4}


def traded(steps):
    return {"accumulation_steps": steps, "accumulation_args": FLAGS}


def test_other_micro_batches_make_the_same_update(jobs):
    plain, *others = (
        reports(jobs, CLASSIFIER, config=config)[0] for config in ({}, traded(1), traded(8), SPLIT)
    )
    seen = [(each["passes"], each["rows"], each["samples"]) for each in (plain, *others)]
    assert seen == [(2, 8, 16), (1, 16, 16), (8, 2, 16), (2, 4, 16)]
    for other in others:
        assert other["weights"] == same_weights(plain)


def with_model(jobs, forward, loss="model(points).square().mean()"):
    return toy_script(
        jobs,
        f"""
        import random

        class Model(toy.Network):
            def forward(self, points):
                output = super().forward(points)
                return {forward}

        network = Model(dropout=0.1)
        model = DDP(network)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, (points, labels) in enumerate(toy.loader_of(toy.Points())):
            {loss}.backward()
            optimizer.step()
        """,
    )


@pytest.mark.parametrize(
    ("forward", "reason"),
    [
        ("output - output.mean(0)", "depends on the rest of its batch"),
        pytest.param("output.sum()", "no row", marks=pytest.mark.slow),
        pytest.param("output * random.random()", "cannot repeat", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_cannot_be_split(jobs, forward, reason):
    message = declined(jobs, with_model(jobs, forward), config=SPLIT)
    assert "`accumulation_steps`" in message
    assert reason in message


def test_reentrant_checkpointing_under_ddp_is_not_split(jobs):
    script = toy_script(
        jobs,
        """
        from torch.utils.checkpoint import checkpoint

        class Recomputing(toy.Network):
            def forward(self, points):
                return self.head(checkpoint(self.blocks, self.stem(points), use_reentrant=True))

        model = DDP(Recomputing())
        toy.loss_of(model, next(iter(toy.loader_of(toy.Points())))).backward()
        torch.optim.SGD(model.parameters()).step()
        """,
    )
    assert "use_reentrant=False" in declined(jobs, script, config=SPLIT)


def test_a_split_keeps_fewer_activations_and_a_loss_across_the_batch(jobs):
    script = toy_script(
        jobs,
        """
        network = toy.Network()
        model = DDP(network)
        optimizer = torch.optim.SGD(model.parameters(), 0.01)
        for points, _ in toy.loader_of(toy.Points(400), 64):
            saved = []
            with torch.autograd.graph.saved_tensors_hooks(
                lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor
            ):
                output = model(points)
            if len(points) == 64:
                kept = sum(t.nbytes for t in saved if t.dim() == 2 and t.shape[1] == 32 != len(t))
            similar = output @ output.T
            nn.functional.cross_entropy(similar, torch.arange(len(points))).backward()
            optimizer.step()
            optimizer.zero_grad()
        toy.report(network, kept=kept)
        """,
    )
    plain, split = (reports(jobs, script, config=config)[0] for config in ({}, SPLIT))
    assert split["kept"] == plain["kept"] / 4 > 0
    assert split["weights"] == same_weights(plain)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("config", "reason"),
    [
        (traded(3), "16 samples do not divide into 3"),
        ({"accumulation_steps": 3}, "3 is no multiple"),
        ({"accumulation_steps": 1}, "name its flags in `accumulation_args`"),
        (traded(4) | {"accumulation_args": ["batch-size", "log-every"]}, "does not have 4"),
    ],
)
def test_counts_that_do_not_fit(jobs, config, reason):
    assert reason in declined(jobs, CLASSIFIER, config=config)


def test_a_batch_flag_that_counts_the_whole_update_is_not_traded(jobs):
    script = toy_script(
        jobs,
        """
        import sys
        flags = dict(word.split("=") for word in sys.argv[1:])
        batch, accumulate = int(flags["batch_size"]), int(flags["accumulate"])
        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        batches = toy.epochs(toy.loader_of(toy.Points(), batch // accumulate))
        for _ in range(accumulate):
            toy.loss_of(model, next(batches)).backward()
        optimizer.step()
        """,
    )
    message = declined(jobs, script, "batch_size=32", "accumulate=2", config=traded(4))
    assert "the global batch would change" in message


@pytest.mark.slow
@pytest.mark.skipif(not LANGUAGE_MODEL.exists(), reason="needs the reference workloads")
def test_a_language_model_evaluates_and_saves_on_rank_0(jobs):
    def saved(config):
        words = "--accumulate=2", "--steps=20", "--eval-every=5", "--save=model.pt"
        assert '"validation"' in jobs.train(LANGUAGE_MODEL, *words, config=config)[0]
        return torch.load("model.pt")["model"]

    plain = saved({})
    for config in ({"defer_gradient_sync": True}, SPLIT):
        tuned = saved(config)
        torch.testing.assert_close(tuned, plain, atol=1e-4, rtol=0)


@pytest.mark.parametrize(
    "kept",
    [
        "output.square().mean()",
        pytest.param("getattr(self, 'kept', 0) + 1", marks=pytest.mark.slow),
    ],
)
def test_a_model_that_keeps_an_extra_loss_or_a_counter_is_not_split(jobs, kept):
    script = with_model(jobs, f"setattr(self, 'kept', {kept}) or output")
    assert "the forward pass sets `kept`" in declined(jobs, script, config=SPLIT)


def with_flags(jobs, update):
    return toy_script(
        jobs,
        """
        import sys
        batch, accumulate = (int(word.partition("=")[2]) for word in sys.argv[1:])
        model = toy.Network()
        optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)
        batches = toy.epochs(toy.loader_of(toy.Points(), batch))

        def closure():
            optimizer.zero_grad()
            for each in taken:
                toy.loss_of(model, each).backward()
                (loss := toy.loss_of(model, each)).backward()
            return loss
        """,
        f"taken = [next(batches) for _ in range({update})]",
        "optimizer.step(closure)\ntoy.report(rows=[len(each[0]) for each in taken])",
    )


def test_a_script_that_overrides_its_flag_is_told_from_one_that_repeats_a_batch(jobs):
    words, options = ("batch_size=4", "accumulate=2"), {"config": traded(1), "ranks": 1}
    assert reports(jobs, with_flags(jobs, "accumulate"), *words, **options) == [{"rows": [8]}]
    assert "global batch would change" in declined(jobs, with_flags(jobs, "2"), *words, **options)


def test_the_scripts_own_count_changes_nothing(jobs):
    plain, tuned = (
        reports(jobs, CLASSIFIER, "--batch-size=1", config=config, ranks=1)
        for config in ({}, {"accumulation_steps": 2})
    )
    assert tuned == plain


@pytest.mark.parametrize(
    ("call", "reason"),
    [
        ("model(Padded(points))", "in an object of the script's own"),
        ("model(points[:1])", "a single sample"),
        pytest.param("points @ model.weight", "calls no trained module", marks=pytest.mark.slow),
    ],
)
def test_the_reason_for_splitting_nothing_is_the_true_one(jobs, call, reason):
    script = toy_script(
        jobs,
        f"""
        class Padded:
            def __init__(self, points):
                self.points = points

        class Model(nn.Linear):
            def forward(self, batch):
                return super().forward(getattr(batch, "points", batch))

        model, points = Model(4, 4), torch.ones(8, 4)
        ({call}).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """,
    )
    assert reason in declined(jobs, script, config=SPLIT, ranks=1)
