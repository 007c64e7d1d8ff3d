"""How many launches a search needs to verify a config, and that it misses nothing for it."""

import pytest

from support.changes import TAGGER

FUSED = {"fused_optimizer": True}
SCRIPT = """
    import random, sys, time, torch

    class Stream(torch.utils.data.IterableDataset):
        def __iter__(self):
            draw = random.Random(time.time_ns() if "clock" in sys.argv else 1)
            return (torch.full((4,), draw.random()) for _ in range(64))

    model = torch.nn.Linear(4, 4)
    if "nan" in sys.argv:
        model.bias.data.fill_(torch.nan)
    optimizer = torch.optim.Adam(model.parameters())
    for batch in torch.utils.data.DataLoader(Stream(), batch_size=4):
        optimizer.zero_grad()
        model(batch).square().sum().backward()
        optimizer.step()
"""
# The ranks read the same indices, and differ by their random seeds alone.
WINDOWS = """
    import random, torch, torch.distributed as dist

    class Windows(torch.utils.data.Dataset):
        def __len__(self):
            return 256

        def __getitem__(self, index):
            return torch.tensor([random.gauss(0, 1) for _ in range(4)])

    def clamp(parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    dist.init_process_group("gloo")
    random.seed(dist.get_rank())
    torch.manual_seed(0)
    model = torch.nn.Linear(4, 4)
    model.weight.register_post_accumulate_grad_hook(clamp)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    for number, batch in enumerate(torch.utils.data.DataLoader(Windows(), batch_size=2), 1):
        model(batch).square().mean().backward()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


def test_keys_that_leave_the_draws_alone_take_one_launch_in_spite_of_dropout(search_check, jobs):
    target = jobs.target(TAGGER, "--dropout", 0.2, "--augment", 0.2)

    result, launches = search_check(target, {"defer_gradient_sync": True, **FUSED})

    assert (result.passed, result.effect, launches) == (True, "exact", ["config, noise fixed"])
    assert "with dropout off" in result.verdict


def test_a_model_that_may_skip_layers_keeps_its_own_draws(search_check, jobs):
    result, launches = search_check(jobs.target(TAGGER, "--drop-path", 0.2), FUSED)

    assert (result.passed, result.effect, launches) == (True, "exact", ["reference", "config"])


def test_a_recomputation_with_other_dropout_masks_fails(search_check, jobs):
    target = jobs.target(TAGGER, "--dropout", 0.2, "--fault", "forgets-masks")

    result, _ = search_check(target, {"activation_checkpointing": True, **FUSED})

    assert result.outcome == "different", result.verdict


@pytest.mark.parametrize(
    "others", [{}, pytest.param({"num_workers": 1}, marks=pytest.mark.slow)], ids=["exact", "mixed"]
)
def test_a_wrong_sync_fails_where_fixed_draws_make_the_ranks_alike(search_check, jobs, others):
    result, _ = search_check(
        jobs.target(jobs.script(WINDOWS)), {"defer_gradient_sync": True, **others}
    )

    assert result.outcome == "different", result.verdict


@pytest.mark.parametrize(("seed", "count"), [("own", 1), ("clock", 3)])
def test_a_stream_is_seeded_only_if_it_does_not_repeat_itself(search_check, jobs, seed, count):
    result, launches = search_check(jobs.target(jobs.script(SCRIPT), seed, ranks=None), FUSED)

    assert (result.passed, result.effect, len(launches)) == (True, "exact", count), result.verdict


@pytest.mark.slow
def test_no_noise_floor_is_measured_for_weights_that_are_not_finite(search_check, jobs):
    script = jobs.script(SCRIPT.replace("DataLoader(Stream(),", "DataLoader(list(Stream()),"))

    result, launches = search_check(jobs.target(script, "nan", ranks=None), FUSED)

    assert (result.outcome, launches) == ("inconclusive", ["reference", "config"])
    assert "not finite" in result.verdict
