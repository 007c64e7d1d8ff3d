"""What a verdict says of a run that failed."""

import pytest

from autotune.launch.local.failures import JobFailure
from autotune.reports.verification import Verification
from autotune.verification import verdicts, verify
from support.changes import flag

SCRIPT = """
import argparse, torch

parser = argparse.ArgumentParser()
parser.add_argument("--lines", type=int, default=0)
if count := parser.parse_args().lines:
    raise ValueError("\\n\\t".join(f"line {number}." for number in range(count)))
model = torch.nn.Linear(2, 1)
model(torch.ones(2)).backward()
torch.optim.SGD(model.parameters(), 0.1).step()
"""


@pytest.mark.parametrize(
    ("lines", "says"),
    [
        (1, "line 0."),
        (3, "line 0. line 1. line 2."),
        (9, "line 0. line 1. line 2. ... line 8."),
    ],
)
def test_the_verdict_has_the_last_line_of_an_exception(jobs, lines, says):
    target = jobs.target(jobs.script(SCRIPT), ranks=1)

    result = verify(target, flag(lines=lines), jobs.new_folder(), timeout_s=240)

    assert result.outcome == "error"
    assert result.verdict.endswith(f"failed: ValueError: {says}"), result.verdict


def test_a_long_list_of_missing_keys_is_cut_short():
    first = "RuntimeError: Error(s) in loading state_dict for Net:"
    keys = ", ".join(f'"blocks.{number}.weight"' for number in range(500))
    detail = f"{first}\n\tMissing key(s) in state_dict: {keys}."
    blank = Verification(passed=False, updates=0, verdict="", config={})

    result = verdicts.did_not_run(blank, JobFailure("error", f"rank 0 failed: {first}", detail))

    assert 'Missing key(s) in state_dict: "blocks.0.weight"' in result.verdict
    assert len(result.verdict) < 400
