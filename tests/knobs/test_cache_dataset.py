import json
import os
from collections import Counter

import pytest

from autotune.search.options import Options
from autotune.search.space import dimensions_of
from support.knobs import CLASSIFIER, declined, reports, toy_script
from support.records import job, summary_of

MEMORY = {"cache_dataset": "memory"}

SCRIPT = """
import json, sys, torch, toy
import torch.distributed as dist

options = json.loads(sys.argv[1])


class Slow(toy.Points):
    shift = 0

    def __getitem__(self, index):
        with open("loads", "a") as log:
            log.write(f"{index}\\n")
        point, label = super().__getitem__(index)
        return point + self.shift, label


if __name__ == "__main__":
    rank = toy.start()
    dataset = Slow(64)
    loader = toy.loader_of(dataset, **options.get("loader", {}))
    noisy = toy.loader_of(toy.Points(8, noise=1.0))
    model = torch.nn.parallel.DistributedDataParallel(toy.Network())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for epoch in range(3):
        loader.sampler.set_epoch(epoch)
        if epoch == 2:
            vars(dataset).update(options.get("later", {}))
        for batch in loader:
            toy.loss_of(model, batch).backward()
            optimizer.step()
            optimizer.zero_grad()
        with torch.no_grad():
            score = sum(toy.loss_of(model, batch).item() for batch in noisy)
        dist.barrier()
    toy.report(model, score=score)
"""


def run(jobs, options, config):
    toy_script(jobs)
    (jobs.project / "loads").write_text("")
    logs = jobs.train(jobs.script(SCRIPT), json.dumps(options), config=config)
    report = json.loads(logs[0].partition("REPORT ")[2].splitlines()[0])
    return report, Counter((jobs.project / "loads").read_text().split()), "".join(logs)


@pytest.mark.parametrize(
    ("loader", "config", "readers"),
    [
        ({}, MEMORY, 2),
        ({"num_workers": 1, "persistent_workers": True}, {"cache_dataset": "disk"}, 2),
        pytest.param({}, MEMORY | {"num_workers": 2}, 4, marks=pytest.mark.slow),
        pytest.param(
            {"num_workers": 1, "persistent_workers": True, "multiprocessing_context": "spawn"},
            MEMORY,
            2,
            marks=pytest.mark.slow,
        ),
    ],
    ids=["ranks", "workers", "added", "spawned"],
)
def test_a_node_loads_each_sample_once(jobs, loader, config, readers):
    plain, _, _ = run(jobs, {}, {})
    cached, loads, log = run(jobs, {"loader": loader}, config)
    assert cached["weights"] == plain["weights"]
    assert len(loads) == 64
    assert loads.total() == 64 + 3 * readers  # Each checks one sample in each epoch.
    first, later = log.rpartition("First epoch: ")[2].split("2 later epochs: ")
    assert " 0% from the cache" in first
    assert " 100% from the cache" in later
    assert not [name for name in os.listdir("/dev/shm") if name.startswith("autotune-cache")]


def test_augmentation_from_a_later_epoch_stays_random(jobs):
    options = {"later": {"noise": 0.5, "shift": 1}}
    cached, _, log = run(jobs, options, MEMORY)
    assert cached == run(jobs, options, {})[0]
    assert "Slow draws random numbers from torch" in log


@pytest.mark.parametrize("workers", [0, 1])
def test_random_augmentation_is_declined(jobs, workers):
    said = declined(jobs, CLASSIFIER, "--noise=0.1", f"--workers={workers}", config=MEMORY)
    assert "`cache_dataset`: Points draws random numbers from torch" in said


def test_ranks_whose_datasets_differ_do_not_share_and_the_limit_is_heeded(jobs, monkeypatch):
    monkeypatch.setenv("AUTOTUNE_CACHE_LIMIT", "1KiB")
    script = toy_script(
        jobs,
        """
        class Own(toy.Points):
            def __getitem__(self, index):
                return self.inputs[index], dist.get_rank()

        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        loader, labels = DataLoader(Own(16), 8), set()
        for batch in (batch for _ in range(2) for batch in loader):
            labels.update(batch[1].tolist())
            toy.loss_of(model, batch).backward()
            optimizer.step()
        from autotune.remedies.cache.store import node_store
        toy.report(labels=list(labels), full=node_store("memory").full)
        """,
    )
    seen = reports(jobs, script, config=MEMORY)
    assert seen == [{"labels": [rank], "full": True} for rank in range(2)]


def test_it_is_proposed_where_workers_cannot_help_and_searched_when_named():
    records = job(lambda rank, step: {"data": 180.0})
    (finding,) = summary_of(records).findings
    assert finding.config == {"num_workers": 3}
    assert "cache_dataset" not in finding.advice
    for record in records:
        record.cpus, record.loaders[0].cpu_ms = 2, record.loaders[0].fetch_ms
        record.cpu_ms = sum(step.ms for step in record.steps)
    summary = summary_of(records)
    assert summary.findings[0].config == MEMORY
    assert summary.findings[0].predicted_speedup == pytest.approx(270.5 / 91.3, rel=0.01)
    assert "cache_dataset" not in dimensions_of(summary, Options()).values
    named = dimensions_of(summary, Options(knobs=["cache_dataset"]))
    assert named.values == {"cache_dataset": ["memory", "disk"]}
    for record in records:
        record.loaders[0].iterable = True
    (finding,) = summary_of(records).findings
    assert (finding.config, finding.declined[0].key) == ({}, "cache_dataset")
