"""`balance` on real ranks. Planted times are long sleeps, so that a busy machine hides none."""

import pytest

from autotune.config import check_config
from autotune.errors import UsageError
from autotune.verification import verify
from support.jobs import SCRIPTS
from support.knobs import (
    CLASSIFIER,
    FOLDER,
    declined,
    fallen_back,
    reports,
    same_weights,
    toy_script,
)

UNEVEN = FOLDER / "uneven.py"
SPEED, TOKENS = {"balance": "speed"}, {"balance": "tokens"}


def run(jobs, flags, config=None, **options):
    return reports(jobs, UNEVEN, *flags.split(), config=config, **options)


def global_batches(ranks):
    steps = zip(*(rank["samples"] for rank in ranks), strict=True)
    return [sorted(row for rows in step for row in rows) for step in steps]


def assert_same_training(found, plain):
    assert global_batches(found) == global_batches(plain)
    assert found[0]["samples"] != plain[0]["samples"]
    assert found[0]["weights"] == same_weights(plain[0])
    assert found[0]["collectives"] == plain[0]["collectives"]


def waiting_ms(ranks, since):
    steps = list(zip(*(rank["planted_ms"] for rank in ranks), strict=True))[since:]
    return sum(max(step) - sum(step) / len(step) for step in steps)


def test_it_follows_a_straggler_that_moves_through_prefetching_workers(jobs):
    flags = "--steps 22 --workers 1 --loss tokens"
    found = run(jobs, f"{flags} --slow-ms 25 --moves-at 11", SPEED)
    assert_same_training(found, run(jobs, flags))
    sizes = found[1]["sizes"]
    assert sizes[10] < 8 < sizes[21]


def test_it_sees_a_straggler_where_ddp_waits_inside_reentrant_checkpointing(jobs):
    flags = "--steps 11 --habit recomputes"
    found = run(jobs, f"{flags} --slow-ms 25", SPEED)
    assert_same_training(found, run(jobs, flags))
    assert found[1]["sizes"][10] < 8


@pytest.mark.parametrize(
    ("flags", "ranks"),
    [
        # The sampler pads, each epoch's last batch is short, and updates straddle epochs.
        ("--loss tokens --samples 100 --accumulate 2 --habit evaluates", 3),
        ("--loss sum --samples 120 --ahead 2 --workers 1", 2),
        # Each epoch's last batch is short on one rank only.
        ("--loss tokens --samples 93 --accumulate 2 --habit own-batches,evaluates", 3),
        ("--loss sum --samples 96 --ahead 2 --workers 1 --habit own-batches", 2),
    ],
)
def test_tokens_keeps_each_global_batch_and_the_weights(jobs, flags, ranks):
    found, plain = (run(jobs, flags, config, ranks=ranks) for config in (TOKENS, None))
    assert_same_training(found, plain)
    assert found[0]["evaluated"] == plain[0]["evaluated"]


@pytest.mark.slow
@pytest.mark.parametrize(("habit", "left"), [("none", 0.2), ("pays-for-padding", 0.5)])
def test_tokens_removes_the_waiting(jobs, habit, left):
    flags = f"--steps 20 --batch 12 --habit {habit} --ms-per-token 0.4"
    found, plain = run(jobs, flags, TOKENS), run(jobs, flags)
    assert_same_training(found, plain)
    assert waiting_ms(found, since=8) < left * waiting_ms(plain, since=8)


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--loss masked", "masked mean"),
        ("--loss padding", "counts padding"),
        ("--loss contrastive", "relates samples"),
        ("--habit sees-padding", "how far it is padded"),
        ("--habit own-data", "different samples"),
        ("--habit own-data,own-batches", "different samples"),
        ("--habit own-size,own-batches", "different sizes"),
        *(
            pytest.param(*case, marks=pytest.mark.slow)
            for case in (
                ("--loss time-first", "rows in order"),
                ("--loss spread", "relates samples"),
                ("--loss standardised", "rest of its batch"),
                ("--loss mixup", "rest of its batch"),
                ("--habit centres", "rest of its batch"),
                ("--habit own-seed", "one global batch"),
                ("--habit gathers", "all_gather"),
                ("--batch 1", "one sample"),
            )
        ),
    ],
)
def test_what_would_change_is_declined_by_the_first_update(jobs, flags, reason):
    said = declined(jobs, UNEVEN, "--steps=1", *flags.split(), config=SPEED)
    assert "`balance`" in said
    assert reason in said


def test_speed_works_with_a_batch_sampler_of_the_scripts_own(jobs):
    flags = "--loss tokens --habit own-batches"
    found = run(jobs, f"{flags} --slow-ms 25", SPEED)
    assert_same_training(found, run(jobs, flags))
    assert found[1]["sizes"][-1] < 8


def test_batch_norm_that_is_switched_on_later_ends_the_dealing(jobs):
    script = toy_script(
        jobs,
        """
        network = nn.Sequential(nn.Linear(1, 4), nn.BatchNorm1d(4)).eval()
        model = DDP(network)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        class Lines(list):
            lengths = [50 if index % 4 == 0 else 1 + index % 3 for index in range(96)]
        samples = Lines(torch.tensor([float(index)]) for index in range(96))
        sampler, moved = torch.utils.data.DistributedSampler(samples, shuffle=False), []
        for step, inputs in enumerate(DataLoader(samples, 4, sampler=sampler)):
            network.train(step >= 8)
            moved.append(sorted(inputs.flatten().tolist()) != list(sampler)[4 * step :][:4])
            model(inputs / 96).square().mean().backward()
            optimizer.step()
        toy.report(moved=moved)
        """,
    )
    found, said = fallen_back(jobs, script, config=TOKENS)
    assert "BatchNorm" in said
    for rank in found:
        assert any(rank["moved"][:8])
        assert rank["moved"][9:] == [False] * 3


GROUPED = """
    model = DDP(nn.Linear(4, 4))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    samples = [torch.full((4,), index / 64) for index in range(64)]
    batches = [list(range(start, start + 4)) for start in range(4 * rank, 64, 8)]
    collate = lambda rows: (torch.stack(rows), 0)
    {}
    loader = DataLoader(samples, batch_sampler=batches, collate_fn=lambda rows: collate(rows))
    for inputs, task in loader if batches else [collate(samples[:4])]:
        model(inputs).square().mean().backward()
        optimizer.step()
"""


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        ("samples[32:] = torch.ones(32, 2, 4)", "collated together"),
        ("collate = lambda rows: (torch.stack(rows), int(rows[0][0] > 0.5))", "its task"),
        ("batches = batches[rank:]", "different numbers of batches"),
        ("batches = batches * (rank == 0)", "only some ranks load"),
    ],
)
def test_batches_that_must_not_be_mixed_are_declined(jobs, change, reason):
    assert reason in declined(jobs, toy_script(jobs, GROUPED.format(change)), config=SPEED)


def test_batch_norm_and_samples_of_one_length_are_declined(jobs):
    assert "BatchNorm" in declined(jobs, CLASSIFIER, "--batch-norm", config=SPEED)
    assert "same length" in declined(jobs, CLASSIFIER, config=TOKENS)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("loop", "reason"),
    [
        (
            "for one, other in zip(*loaders): step(toy.loss_of(model, (one[0], other[1])))",
            "several loaders",
        ),
        (
            "for one in (it := iter(loaders[0])): "
            "step(toy.loss_of(model, one) + toy.loss_of(model, next(it)))",
            "several batches",
        ),
    ],
)
def test_a_step_must_train_on_one_batch(jobs, loop, reason):
    script = toy_script(
        jobs,
        """
        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loaders = [toy.loader_of(toy.Points()) for _ in range(2)]
        def step(loss):
            loss.backward()
            optimizer.step()
        """,
        loop,
    )
    assert reason in declined(jobs, script, config=SPEED)


@pytest.mark.slow
def test_verify_moves_samples_without_a_straggler(jobs):
    # This loss passes for a mean until samples move: the rows' weights come from outside torch.
    script = toy_script(
        jobs,
        """
        import sys

        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for points, labels in toy.loader_of(toy.Points(16 * int(sys.argv[1]))):
            points = torch.from_numpy(points.numpy() - points.numpy().mean(0))
            toy.loss_of(model, (points, labels)).backward()
            optimizer.step()
            optimizer.zero_grad()
        """,
    )
    options = {"timeout_s": 120}
    for updates, outcome in ((20, "different"), (3, "inconclusive")):
        result = verify(jobs.target(script, updates), SPEED, jobs.new_folder(), **options)
        assert result.outcome == outcome, result.verdict
    result = verify(jobs.target(UNEVEN, "--loss=tokens"), TOKENS, jobs.new_folder(), **options)
    assert (result.outcome, result.effect) == ("same", "exact")


def test_the_sampler_by_hand(jobs):
    script = toy_script(
        jobs,
        """
        from autotune.remedies.balance import BalancedBatchSampler
        from torch.utils.data import DistributedSampler
        points, results = toy.Points(90), {}
        for balanced in (False, True):
            torch.manual_seed(0)
            model, sampler, sizes = DDP(toy.Network()), DistributedSampler(points), []
            optimizer = torch.optim.SGD(model.parameters(), 0.1)
            lengths = [1 + (index % 7) ** 2 for index in range(90)]
            batches = BalancedBatchSampler(sampler, 8, True, by="tokens", lengths=lengths)
            plain = dict(sampler=sampler, batch_size=8, drop_last=True)
            loader = DataLoader(points, **dict(batch_sampler=batches) if balanced else plain)
            for epoch in range(2):
                sampler.set_epoch(epoch)
                for batch in loader:
                    backward = batches.begin() if balanced else torch.Tensor.backward
                    backward(toy.loss_of(model, batch))
                    optimizer.step()
                    optimizer.zero_grad()
                    sizes.append(len(batch[0]))
            results[str(balanced)] = nn.utils.parameters_to_vector(model.parameters()).tolist()
        toy.report(sizes=sizes, **results)
        """,
    )
    found = reports(jobs, script)[0]
    assert len(found["sizes"]) == 10
    assert set(found["sizes"]) != {8}
    assert found["True"] == pytest.approx(found["False"], abs=1e-5)


def test_it_conflicts_with_sharded_parameters():
    assert check_config(SPEED | {"sharding": "zero1"})
    with pytest.raises(UsageError, match="every layer"):
        check_config(SPEED | {"sharding": "zero3"})


@pytest.mark.gpu
def test_on_cuda(jobs, monkeypatch):
    monkeypatch.setenv("TOY_DEVICE", "cuda")
    found = run(jobs, "--loss tokens --slow-ms 25", SPEED)
    assert_same_training(found, run(jobs, "--loss tokens"))
    assert found[1]["sizes"][-1] < 8


@pytest.mark.slow
@pytest.mark.usefixtures("trainer_jobs")
def test_under_trainer(jobs):
    # Two epochs, of which each ends in a short batch.
    words = (SCRIPTS / "frameworks" / "uneven_trainer.py", "--max_steps=9", "--eval_steps=4")
    words += ("--eval_strategy=steps",)
    found, plain = (reports(jobs, *words, config=config) for config in (TOKENS, None))
    assert global_batches(found) == global_batches(plain)
    assert found[0]["samples"] != plain[0]["samples"]
    assert found[0]["weights"] == same_weights(plain[0])
    said = declined(jobs, *words, "--average_tokens_across_devices=False", config=TOKENS)
    assert "which samples share a batch" in said
