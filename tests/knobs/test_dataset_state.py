"""Datasets that change, and ordinary ones that do not, under the loader keys and the cache."""

import json
import subprocess
import sys

import pytest

from support.knobs import FOLDER, declined, fallen_back, reports, toy_script

PERSISTENT = {"num_workers": 2, "persistent_workers": True}


@pytest.mark.parametrize(
    ("first", "count"), [(0, 11), pytest.param(11, 22, marks=pytest.mark.slow)]
)
def test_random_changes_reach_training_or_the_key_is_declined_by_name(first, count):
    command = [sys.executable, FOLDER / "random_datasets.py", str(first), str(count)]
    output = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    cases = [json.loads(line) for line in output.splitlines()]
    assert [case for case in cases if case["fault"]] == []
    assert len(cases) == count
    assert "equal" in {case["outcome"] for case in cases if case["time"] != "never"}


@pytest.mark.slow
def test_ordinary_datasets_get_workers_that_persist(jobs):
    for package in ("datasets", "h5py", "pandas", "lightning"):
        pytest.importorskip(package)
    found = reports(jobs, FOLDER / "ordinary_datasets.py", config=PERSISTENT, ranks=1)[0]
    assert len(found) == 7
    # Two workers, neither of them the rank, for all three epochs.
    assert found == {name: {"workers": 2, "in_rank": False, "samples": 36} for name in found}


def epochs_of(jobs, dataset, loader="", each_step=""):
    return toy_script(
        jobs,
        "import os, random, numpy as np",
        dataset,
        f"""
        model = nn.Linear(1, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.0)
        dataset, values = Data(), []
        loader = DataLoader(dataset, 2, {loader})
        for epoch in range(3):
            for step, batch in enumerate(loader):
                model(batch[:, None].float()).sum().backward()
                optimizer.step()
                values += batch.tolist()
                {each_step}
        toy.report(values=values)
        """,
    )


@pytest.mark.parametrize(
    ("value", "loader"),
    [
        ("torch.utils.data.get_worker_info().seed", ""),
        ("self.seed", "worker_init_fn=lambda _: setattr(dataset, 'seed', np.random.randint(1e9))"),
    ],
)
def test_augmentation_that_follows_the_workers_seed_is_not_frozen(jobs, value, loader):
    dataset = f"""
        class Data:
            def __len__(self):
                return 8
            def __getitem__(self, index):
                return random.Random({value} + 100 * index).random()
    """
    script = epochs_of(jobs, dataset, f"num_workers=2, {loader}")
    tuned = reports(jobs, script, config={"persistent_workers": True}, ranks=1)[0]
    assert len(set(tuned["values"])) == 24


def test_a_change_that_is_found_late_says_for_how_many_batches(jobs):
    dataset = """
        class Data:
            def __init__(self):
                self.labels, self.paths = [0] * 20, [str(each) for each in range(1_000_000)]
            def __len__(self):
                return 20
            def __getitem__(self, index):
                return self.labels[index]
    """
    script = epochs_of(
        jobs, dataset, each_step="if step == 4: dataset.labels[:] = [epoch + 1] * 20"
    )
    (found,), said = fallen_back(jobs, script, config={"num_workers": 1}, ranks=1)
    expected = [epoch + (index >= 10) for epoch in range(3) for index in range(20)]
    wrong = sum(a != b for a, b in zip(found["values"], expected, strict=True)) // 2
    assert "`num_workers`" in said
    assert 0 < wrong <= int(said.partition("up to ")[2].split()[0]) < 10
    assert found["values"][20:] == expected[20:]


@pytest.mark.parametrize("each_step", ["", "if step == 8: break"], ids=["whole", "broken-off"])
def test_without_the_scripts_workers_a_change_late_in_an_epoch_is_found(jobs, each_step):
    dataset = """
        class Data:
            def __init__(self):
                self.visits, self.paths = [0], [str(each) for each in range(200_000)]
            def __len__(self):
                return 20
            def __getitem__(self, index):
                self.visits[0] += index == 15
                return self.visits[0]
    """
    script = epochs_of(jobs, dataset, "num_workers=1", each_step)
    _, said = fallen_back(jobs, script, config={"num_workers": 0}, ranks=1)
    assert "`num_workers`" in said
    assert "later batches may differ" in said


# For the same crop of an image and its mask, where only some samples have one.
PAIRED = "s = random.getrandbits(32); torch.manual_seed(s); torch.rand(()); torch.manual_seed(s)"


def seeding(statement):
    return f"""
        class Data:
            def __len__(self):
                return 12
            def __getitem__(self, index):
                {statement}
                return random.random() + np.random.rand() + torch.rand(()).item()
    """


@pytest.mark.parametrize(
    "seed", ["np.random.seed", "random.seed", "torch.manual_seed", "random.seed(1); random.seed"]
)
def test_a_dataset_that_seeds_at_its_first_index_gets_no_workers(jobs, seed):
    script = epochs_of(jobs, seeding(f"if index == 0: {seed}(1)"))
    message = declined(jobs, script, config={"num_workers": 2}, ranks=1)
    assert "Data seeds a global random generator" in message


def test_a_dataset_that_seeds_later_keeps_the_samples_that_follow(jobs):
    # Past what the workers load before the first update, when the key could still be declined.
    dataset = seeding("if index == 10: random.seed(1), np.random.seed(1), torch.manual_seed(1)")
    script = epochs_of(jobs, dataset)
    (found,), said = fallen_back(jobs, script, config={"num_workers": 2}, ranks=1)
    assert "seeds a global random generator" in said
    assert found["values"][10:] == reports(jobs, script, ranks=1)[0]["values"][10:]


@pytest.mark.parametrize("workers", [0, 3])
def test_a_dataset_that_seeds_at_one_index_keeps_its_own_workers(jobs, workers):
    script = epochs_of(jobs, seeding("if index == 0: np.random.seed(1)"), "num_workers=2")
    command = {"config": {"num_workers": workers}, "ranks": 1}
    said = declined(jobs, script, **command) if workers else fallen_back(jobs, script, **command)[1]
    assert "seeds a global random generator" in said


@pytest.mark.parametrize(
    ("statement", "loader"),
    [
        ("np.random.seed(index)", ""),
        ("random.seed(random.getrandbits(32))", ""),
        ("if index == 0: s = np.random.get_state(); np.random.seed(1); np.random.set_state(s)", ""),
        ("if not vars(self): np.random.seed(os.getpid()); self.seeded = True", "num_workers=1"),
        (f"if index == 6: {PAIRED}", ""),
        ("if index == 6: np.random.seed()", ""),
        ("random.seed(index); index == 5 and random.setstate(random.getstate())", ""),
    ],
    ids=["by index", "from a draw", "restored", "once a worker", "paired", "entropy", "rewound"],
)
def test_seeding_that_no_other_batch_depends_on_takes_workers(jobs, statement, loader):
    script = epochs_of(jobs, seeding(statement), loader)
    (log,) = jobs.train(script, config={"num_workers": 2}, ranks=1)
    assert "`num_workers`" not in log


def test_loaders_in_two_threads_leave_the_seeding_functions_as_they_were(jobs):
    script = toy_script(
        jobs,
        """
        import random, threading
        began, overtaken, ended = (threading.Event() for _ in range(3))

        class Data:
            def __len__(self):
                return 1
            def __getitem__(self, index):
                torch.wait_for_the_other()
                return 1.0

        def load():
            began.wait()
            list(DataLoader(Data(), num_workers=1))

        def wait():
            is_main = threading.current_thread() is threading.main_thread()
            (began if is_main else overtaken).set()
            (overtaken if is_main else ended).wait()

        # Where the dataset's state is not followed, since an event cannot be compared.
        torch.wait_for_the_other = wait
        seed, thread = random.seed, threading.Thread(target=load)
        thread.start()
        model = nn.Linear(1, 1)
        (batch,) = DataLoader(Data(), num_workers=1)
        ended.set()
        thread.join()
        model(batch.float()).backward()
        torch.optim.SGD(model.parameters(), 0.0).step()
        assert random.seed is seed
        """,
    )
    jobs.train(script, config={"num_workers": 0}, ranks=1)
