"""A search costs a script that manages its own checkpoints none of them."""

import shutil

import pytest
import torch
from torch import nn

from support.jobs import SCRIPTS
from support.profiles import check_search, snapshot
from support.searches import explore


@pytest.mark.slow
def test_a_search_leaves_the_folder_as_it_was_and_every_run_resumes_from_it(jobs):
    project = jobs.project
    (project / "checkpoints").mkdir(parents=True)
    shutil.copy(SCRIPTS / "frameworks" / "resuming.py", project / "train.py")
    weights = nn.Sequential(nn.Linear(16, 32), nn.ReLU(), nn.Linear(32, 16)).state_dict()
    for step in (90, 100):
        torch.save({"step": step, "model": weights}, project / f"checkpoints/step-{step:06}.pt")
    shutil.copy(project / "checkpoints/step-000090.pt", project / "best.pt")
    before = snapshot(project)

    _, result = explore(jobs, jobs.target("train.py"), trials=3, warmup=3, steps=6)

    assert snapshot(project) == before
    check_search(result, works=["num_workers"])
    logs = [path.read_text() for path in jobs.root.rglob("rank-0.log")]
    assert len(logs) >= len(result["trials"]) == 3
    assert all("resumed from step 100\n" in log for log in logs)
    # The trials did save, and deleted the user's checkpoints as far as they could tell.
    assert sum("deleted step-000100.pt" in log for log in logs) >= 3
