import pytest

from support.knobs import CLASSIFIER, declined, reports, same_weights, toy_script

WORKERS = {"num_workers": 2}
PERSISTENT = WORKERS | {"persistent_workers": True}

NUMBERS = """
    import os, random

    class Numbers(torch.utils.data.Dataset):
        offset = 0

        def __init__(self):
            self.generator = random.Random(0)

        def __len__(self):
            return 12

        def __getitem__(self, index):
            return index + self.offset, os.getpid(), self.generator.random()

    dataset = Numbers()
    model = DDP(nn.Linear(1, 1))
    optimizer = torch.optim.SGD(model.parameters(), 0.0)
"""


def looping(
    jobs, loader="DataLoader(dataset, 2, shuffle=True)", each_epoch="", each_step="", before=""
):
    return toy_script(
        jobs,
        NUMBERS,
        before,
        f"""
        loader, samples, pids, draws = {loader}, [], [], []
        for epoch in range(3):
            {each_epoch}
            pids.append(set())
            for step, (numbers, processes, drawn) in enumerate(loader):
                model(numbers[:, None].float()).sum().backward()
                optimizer.step()
                samples += numbers.tolist()
                pids[-1].update(processes.tolist())
                draws += drawn.tolist()
                {each_step}
        pids = [sorted(each) for each in pids]
        toy.report(samples=samples, pids=pids, draws=draws, after=torch.rand(()).item())
        """,
    )


def test_workers_load_and_the_weights_are_the_same(jobs):
    config = WORKERS | {"prefetch_factor": 3}
    plain, tuned = (reports(jobs, CLASSIFIER, config=each) for each in ({}, config))
    assert [rank["workers"] for rank in plain + tuned] == [0, 0, 2, 2]
    assert tuned[0]["weights"] == same_weights(plain[0], within=0)


def test_persistent_workers_keep_the_shuffles_and_see_a_change_between_epochs(jobs):
    script = looping(jobs, each_epoch="dataset.offset = 100 * (epoch == 2)")
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, PERSISTENT))
    assert plain["samples"][:12] != plain["samples"][12:24]
    assert (tuned["samples"], tuned["after"]) == (plain["samples"], plain["after"])
    first, second, third = tuned["pids"]
    assert len(first) == 2
    assert first == second != third
    # Each worker has a copy of the dataset's generator, and must not repeat another's draws.
    assert len(set(tuned["draws"])) == 36


@pytest.mark.parametrize("config", [PERSISTENT, pytest.param(WORKERS, marks=pytest.mark.slow)])
def test_a_change_in_the_middle_of_an_epoch_reaches_the_next_batch(jobs, config):
    script = looping(jobs, each_step="if (epoch, step) == (1, 0): dataset.offset = 100")
    plain, tuned = (reports(jobs, script, config=each)[0] for each in ({}, config))
    assert [sample >= 100 for sample in plain["samples"]] == [False] * 14 + [True] * 22
    assert (tuned["samples"], tuned["after"]) == (plain["samples"], plain["after"])
    # A worker and then the rank itself, and in the next epoch two new workers.
    before, during, after = map(set, tuned["pids"])
    assert len(before) == len(during) == len(after) == 2
    assert not after & (before | during)


@pytest.mark.slow
def test_a_change_that_the_scripts_own_workers_would_miss_stops_the_run(jobs):
    loader = "DataLoader(dataset, 2, num_workers=1, persistent_workers=True)"
    script = looping(jobs, loader, each_epoch="dataset.offset = epoch")
    message = declined(jobs, script, config={"persistent_workers": False})
    assert "`persistent_workers`: Numbers was changed, which the script's own" in message


@pytest.mark.slow
@pytest.mark.parametrize(
    ("own", "config"),
    [
        ("", WORKERS),
        ("", PERSISTENT),
        ("num_workers=1", {"num_workers": 0}),
        ("num_workers=1", PERSISTENT),
        ("num_workers=1, persistent_workers=True", {"num_workers": 0}),
        ("num_workers=1, persistent_workers=True", {"persistent_workers": False}),
    ],
)
def test_a_sampler_that_counts_its_own_epochs(jobs, own, config):
    counting = (
        "type('Counting', (), dict(epoch=0, __len__=lambda self: 12, __iter__=lambda self: "
        "setattr(self, 'epoch', self.epoch + 1) "
        "or iter(random.Random(self.epoch).sample(range(12), 12))))()"
    )
    script = looping(jobs, f"DataLoader(dataset, 2, sampler={counting}, {own})")
    plain, tuned = (reports(jobs, script, config=each)[0] for each in ({}, config))
    assert (tuned["samples"], tuned["after"]) == (plain["samples"], plain["after"])


@pytest.mark.slow
def test_rank_0_may_evaluate_on_a_stream_that_does_not_split_itself(jobs):
    stream = (
        "type('Stream', (torch.utils.data.IterableDataset,), "
        "dict(__iter__=lambda self: iter([-1, -2])))()"
    )
    script = looping(jobs, each_step=f"if rank == 0: samples += map(int, DataLoader({stream}))")
    plain, tuned = (reports(jobs, script, config=config)[0] for config in ({}, WORKERS))
    assert tuned["samples"] == plain["samples"]
    assert len(tuned["pids"][0]) == 2


@pytest.mark.slow
def test_a_dataset_with_an_open_file_gets_no_workers(jobs):
    script = looping(jobs, each_epoch="dataset.file = open(__file__)")
    assert "Numbers holds an open" in declined(jobs, script, config=WORKERS)


def test_a_generator_in_another_module_is_reseeded_and_its_settings_are_watched(jobs):
    jobs.script("import random\nOFFSET, GENERATOR = 0, random.Random(0)", "augment.py")
    script = looping(
        jobs,
        each_epoch=(
            "import augment; augment.OFFSET = 100 * (epoch == 2); Numbers.__getitem__ = read"
        ),
        loader="DataLoader(dataset, 2)",
        before="""
            def read(self, index):
                draws = [augment.GENERATOR.random() for _ in range(1)]
                return index + augment.OFFSET, os.getpid(), draws[0]
        """,
    )
    tuned = reports(jobs, script, config=PERSISTENT)[0]
    assert tuned["samples"] == [*range(12), *range(12), *range(100, 112)]
    assert len(set(tuned["draws"])) == 36


def test_a_tensor_with_other_values_at_the_same_address_is_a_change(jobs):
    script = looping(
        jobs,
        each_epoch="dataset.shard.numpy()[:] = epoch",
        before="""
            dataset.shard = torch.zeros(12, 2, dtype=torch.int64).T
            Numbers.__getitem__ = lambda self, index: (self.shard[0, index], 0, 0)
        """,
    )
    assert reports(jobs, script, config=PERSISTENT)[0]["samples"] == [0] * 12 + [1] * 12 + [2] * 12


def test_ranks_that_drew_differently_still_do_in_added_workers(jobs):
    script = looping(
        jobs,
        loader="DataLoader(dataset, 2, generator=torch.Generator().manual_seed(0))",
        before="""
            import numpy as np
            random.seed(rank), np.random.seed(rank)
            streams = random.random, np.random.rand, lambda: torch.rand(()).item()
            Numbers.__getitem__ = lambda self, index: (index, 0, streams[index % 3]())
        """,
    )
    first, second = reports(jobs, script, config=WORKERS)
    assert len({*first["draws"], *second["draws"]}) == 72


def test_a_dataset_that_counts_its_samples_gets_no_workers(jobs):
    counting = """
        class Counting(Numbers):
            def __getitem__(self, index):
                sample = super().__getitem__(index)
                self.offset += 1
                return sample
        dataset = Counting()
    """
    message = declined(jobs, looping(jobs, before=counting), config=WORKERS)
    assert "Counting changes itself as it loads" in message


def test_a_loader_that_only_evaluates_is_not_enough(jobs):
    script = toy_script(
        jobs,
        """
        model = toy.Network()
        for batch in DataLoader(toy.Points(16), 8):
            with torch.no_grad():
                toy.loss_of(model, batch)
        model(torch.ones(2, toy.FEATURES)).sum().backward()
        torch.optim.SGD(model.parameters()).step()
        """,
    )
    assert "trains on no DataLoader" in declined(jobs, script, config=WORKERS, ranks=1)
