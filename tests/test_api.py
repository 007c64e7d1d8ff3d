import json
from pathlib import Path

import pytest

import autotune
from autotune.errors import Declined, UsageError

LOOP = """
    import contextlib, os, sys, time
    import autotune
    {top}
    import torch
    import torch.distributed as dist
    from torch.utils.data import DataLoader, DistributedSampler, get_worker_info

    class Slow:
        def __len__(self):
            return 400

        def __getitem__(self, index):
            time.sleep(0.02 * (os.environ.get("RANK") == "1"))
            return torch.full([4], index / 400), get_worker_info() is not None

    torch.manual_seed(0)
    model, sampler = torch.nn.Linear(4, 1), None
    if "RANK" in os.environ:
        dist.init_process_group("gloo")
        model = torch.nn.parallel.DistributedDataParallel(model)
        sampler = DistributedSampler(Slow())
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    with autotune.Probe("out", steps=6, warmup=3) as probe:
        for _, (inputs, in_worker) in zip(range(16), DataLoader(Slow(), 4, sampler=sampler)):
            with probe.step():
                model(inputs).square().mean().backward()
                {update}
    print("in worker:", bool(in_worker[0]), "| summary:", probe.summary is not None)
"""
STEP = "optimizer.step(); optimizer.zero_grad()"


def test_a_probe_gathers_every_rank_and_lets_training_go_on(jobs):
    first, second = jobs.train(jobs.script(LOOP.format(top="", update=STEP)))
    summary = json.loads(Path("out/summary.json").read_text())
    assert (summary["steps"], summary["world_size"], summary["global_batch"]) == (6, 2, 8)
    top = summary["findings"][0]
    assert (top["kind"], top["ranks"], top["cause"]) == ("straggler", [1], "data")
    assert all(rank["memory"]["peak_bytes"] for rank in summary["ranks"])
    assert sorted(path.name for path in Path("out/traces").iterdir()) == [
        "rank-0.json.gz",
        "rank-1.json.gz",
    ]
    assert "Rank 1 spends" in first
    assert "summary: True" in first
    assert "summary: False" in second


def test_a_probe_measures_a_loop_that_has_no_optimizer(jobs):
    by_hand = "model.weight.data -= 0.1 * model.weight.grad"
    jobs.train(jobs.script(LOOP.format(top="", update=by_hand)), ranks=None)
    (rank,) = json.loads(Path("out/summary.json").read_text())["ranks"]
    assert rank["budget_ms"]["backward"] > 0
    assert rank["budget_ms"]["optimizer"] is None


def test_an_error_in_the_loop_passes_and_what_was_measured_is_kept(jobs):
    script = jobs.script(LOOP.format(top="", update=f"{STEP}; assert _ < 7, 'boom'"))
    outcome = jobs.launch(script, ranks=None, allow_write=[jobs.project])
    assert "boom" in outcome.failure.headline
    assert json.loads(Path("out/summary.json").read_text())["steps"] == 4


def test_under_the_profile_command_a_probe_stands_back(jobs):
    (record,) = jobs.records(jobs.script(LOOP.format(top="", update=STEP)), ranks=None)
    assert len(record.steps) == 6


def test_apply_changes_the_script_and_warns_of_other_hardware(jobs):
    Path("config.yaml").write_text("num_workers: 1\n# Tuned on: 8 x NVIDIA H100\n")
    script = jobs.script(LOOP.format(top="autotune.apply('config.yaml')", update=STEP))
    (output,) = jobs.train(script, ranks=None)
    assert "in worker: True" in output
    assert "tuned on 8 x NVIDIA H100, and the job runs on 1 x cpu" in output
    summary = json.loads(Path("out/summary.json").read_text())
    assert summary["environment"]["config"] == {"num_workers": 1}


def test_apply_after_the_model_was_wrapped_is_declined(jobs):
    source = LOOP.format(top="", update=STEP).replace(
        "    optimizer = ", "    autotune.apply({'bucket_cap_mb': 1})\n    optimizer = "
    )
    assert jobs.launch(jobs.script(source)).failure.declined.key == "bucket_cap_mb"


def test_a_second_config_is_refused(jobs):
    script = jobs.script(LOOP.format(top="autotune.apply({'num_workers': 2})", update=STEP))
    outcome = jobs.launch(script, ranks=None, config={"num_workers": 1})
    assert "another config is applied already" in outcome.failure.headline


def test_misuse_is_explained(tmp_path):
    with pytest.raises(UsageError, match="Did you mean `num_workers`"):
        autotune.apply({"workers": 2})
    with pytest.raises(UsageError, match="belongs inside"), autotune.Probe().step():
        pass
    (tmp_path / "kept").touch()
    with pytest.raises(UsageError, match="not empty"), autotune.Probe(tmp_path):
        pass


def test_a_probe_with_no_step_warns_and_raises_nothing(tmp_path, capsys):
    with autotune.Probe(tmp_path / "out") as probe:
        pass
    assert probe.summary is None
    assert "no step ran" in capsys.readouterr().err


def test_a_declined_config_is_undone_and_declined_again(monkeypatch):
    undone = []

    def prepare(config, patcher):
        patcher.on_undo(lambda: undone.append(config))
        raise Declined("num_workers", "it cannot be done")

    monkeypatch.setattr("autotune.knobs.prepare", prepare)
    for _ in range(2):
        with pytest.raises(Declined):
            autotune.apply({"num_workers": 2})
    assert len(undone) == 2
