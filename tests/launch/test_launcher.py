import pytest

from autotune.launch.plan import Plan, log_path
from autotune.launch.supervisor.launcher import Launcher

SCRIPT = """
    import os, sys
    print("forked" if "torch" in sys.modules else "cold")
    if os.environ.get("EARLY"):
        os.environ["READ_BY_TORCH"] = "1"
    import torch
"""


@pytest.mark.parametrize(
    ("early", "starts"),
    [(["1", ""], ["cold", "cold"]), (["", "1", ""], ["forked", "cold", "forked"])],
    ids=["first", "later"],
)
def test_only_the_first_run_decides_how_the_others_start(jobs, monkeypatch, early, starts):
    launcher = Launcher(jobs.target(jobs.script(SCRIPT), ranks=None), [], print, jobs.warm)
    seen = []
    for value in early:
        monkeypatch.setenv("EARLY", value)
        outcome = launcher.run(Plan({}, str(jobs.new_folder())), lambda progress: None)
        seen.append(log_path(outcome.folder, 0).read_text().strip())
    assert seen == starts
