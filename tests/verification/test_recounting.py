"""Other micro-batches, which a short run cannot show to be harmless."""

import pytest

from autotune.edits import timing
from autotune.edits.against import against
from autotune.edits.recording import record
from autotune.edits.store import read_record
from autotune.launch.supervisor.launcher import Launcher
from autotune.launch.target import Target
from autotune.verification.runner import Runner
from support.changes import MERGED, flag

# The penalty compares a micro-batch's samples, and is clamped at 0 until the outputs have spread.
SCRIPT = """
import argparse, torch

parser = argparse.ArgumentParser()
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--accumulate", type=int, default=4)
parser.add_argument("--log-every", type=int, default=1)
args = parser.parse_args()

torch.manual_seed(0)
model = torch.nn.Linear(4, 1)
torch.nn.init.zeros_(model.weight)
optimizer = torch.optim.SGD(model.parameters(), 0.01)
loader = torch.utils.data.DataLoader(torch.randn(320, 4), args.batch)
for step, points in enumerate(loader, 1):
    output = model(points)[:, 0]
    penalty = (output.var(correction=0) - 0.5).clamp(min=0)
    loss = (output - points.sum(1)).square().mean() + penalty
    (loss / args.accumulate).backward()
    if step % args.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
"""


@pytest.fixture(scope="module")
def script(tmp_path_factory):
    path = tmp_path_factory.mktemp("recounting") / "train.py"
    path.write_text(SCRIPT)
    return path


@pytest.mark.parametrize("config", [MERGED, flag(batch=8, accumulate=1)])
def test_other_micro_batches_are_never_called_exact(verifier, script, config):
    result = verifier(script=script, ranks=1).check(config)

    assert (result.outcome, result.effect, result.recounts) == ("same", "recounted", True)
    assert "compares a micro-batch's samples" in result.verdict


def test_a_flag_that_leaves_the_micro_batches_is_exact(verifier, script):
    result = verifier(script=script, ranks=1).check(flag(**{"log-every": 2}))

    assert (result.outcome, result.effect, result.recounts) == ("same", "exact", False)


@pytest.mark.slow
def test_a_longer_run_shows_the_term(verifier, script):
    assert verifier(script=script, ranks=1, updates=39).check(MERGED).outcome == "different"


@pytest.mark.slow
def test_a_lossy_key_does_not_hide_that_a_config_is_recounted(verifier, script):
    result = verifier(script=script, ranks=1).check({**MERGED, "precision": "bf16"})

    assert (result.outcome, result.effect, result.recounts) == ("same", "lossy", True)
    assert result.verdict.count("recounted") == 1


@pytest.mark.slow
def test_against_a_record_a_config_or_an_edit_is_recounted_too(jobs, script, monkeypatch):
    monkeypatch.setattr(timing, "LAUNCHES", 1)
    launcher, folder = Launcher(Target.parse([str(script)], 1), (), print), jobs.new_folder()
    record(Runner(launcher, folder / "runs", 120, print), {}, 5)
    edited = Launcher(Target.parse([str(script), "--batch=8", "--accumulate=1"], 1), (), print)

    for each, config in ((launcher, MERGED), (edited, {})):
        result = against(read_record(folder), Runner(each, jobs.new_folder(), 120, print), config)

        assert (result.outcome, result.effect) == ("same", "recounted"), result.verdict
        assert result.verdict.count("recounted") == 1


def test_a_search_tells_from_its_profile_whether_the_flags_matter(search_check, script):
    result, _ = search_check(Target.parse([str(script)], 1), MERGED)

    assert (result.outcome, result.effect) == ("same", "resampled"), result.verdict
