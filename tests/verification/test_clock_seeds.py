"""A stream that seeds itself from the clock gets fixed seeds, which must hide no wrong sync."""

import pytest

from autotune.edits.against import against
from autotune.edits.recording import record
from autotune.edits.store import read_record
from autotune.launch.supervisor.launcher import Launcher
from autotune.verification import verify
from autotune.verification.run_cache import RunCache
from autotune.verification.runner import Runner

pytestmark = pytest.mark.slow

WRONG, RIGHT = {"defer_gradient_sync": True}, {"gradient_as_bucket_view": True}
# The clamp sees other gradients if their sync is deferred, but only where the ranks' differ.
SCRIPT = """
    import random, sys, time, torch, torch.distributed as dist

    class Resampled(torch.utils.data.IterableDataset):
        def __iter__(self):
            draw = random.Random(time.time_ns())
            for _ in range(256):
                jitter = 0.01 * torch.randn(4) if "jitter" in sys.argv else 0
                yield torch.tensor([draw.gauss(0, 1) for _ in range(4)]) + jitter

    def clamp(parameter):
        parameter.grad.clamp_(-0.1, 0.1)

    dist.init_process_group("gloo")
    torch.manual_seed(dist.get_rank())
    model = torch.nn.Linear(4, 4)
    model.weight.register_post_accumulate_grad_hook(clamp)
    model = torch.nn.parallel.DistributedDataParallel(model)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.1)
    loader = torch.utils.data.DataLoader(Resampled(), 2, num_workers=int("worker" in sys.argv))
    shared = random.Random(7)
    for number, batch in enumerate(loader, 1):
        model(batch).square().mean().backward()
        if shared.random() < 0.5:
            dist.barrier()
        if number % 4 == 0:
            optimizer.step()
            optimizer.zero_grad()
"""


@pytest.fixture
def target(jobs):
    return lambda *flags: jobs.target(jobs.script(SCRIPT), *flags)


def runner(target, folder):
    return Runner(Launcher(target, (), print), folder / "runs", 120, lambda *progress: None)


@pytest.mark.parametrize("flag", ["plain", "jitter", "worker"])
def test_a_search_fails_a_wrong_sync(search_check, target, flag):
    result, _ = search_check(target(flag), WRONG)

    assert result.outcome == "different", result.verdict


def test_ranks_keep_the_generator_that_they_share(search_check, target):
    result, launches = search_check(target(), RIGHT)

    assert (result.outcome, result.effect, len(launches)) == ("same", "exact", 3), result.verdict


def test_verify_fails_a_wrong_sync(jobs, target):
    assert verify(target("jitter"), WRONG, jobs.new_folder()).outcome == "different"


def test_a_record_fails_a_wrong_sync(jobs, target):
    script, folder = target("jitter"), jobs.new_folder()
    record(runner(script, folder), {}, 5)

    right, wrong = (
        against(read_record(folder), runner(script, jobs.new_folder()), config)
        for config in (RIGHT, WRONG)
    )

    assert (right.outcome, wrong.outcome) == ("same", "different")
    assert "again" not in right.verdict


def test_a_record_with_one_seed_for_all_ranks_still_matches_and_says_so(jobs, target, monkeypatch):
    script, folder, request = target(), jobs.new_folder(), RunCache.request

    def with_one_seed(cache, *arguments, **options):
        cache.kept_seeds = None
        return request(cache, *arguments, **options)

    with monkeypatch.context() as patch:
        patch.setattr(RunCache, "request", with_one_seed)
        record(runner(script, folder), {}, 5)
    result = against(read_record(folder), runner(script, jobs.new_folder()), {})

    assert result.outcome == "same", result.verdict
    assert "record the script again" in result.verdict
