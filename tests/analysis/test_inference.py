"""What the verdict says of passes without gradients."""

import re

import pytest

from autotune.probes.records import LineRecord, Place, Span
from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment
from support.records import job, summary_of

GENERATES = """
import time, torch

model = torch.nn.Linear(4, 4)
optimizer = torch.optim.SGD(model.parameters())
while True:
    token = torch.ones(4)
    with torch.no_grad():
        for _ in range(6):
            token = model(token)
            time.sleep(0.01)
    model(token).sum().backward()
    optimizer.step()
"""


def generating(steps, times=lambda rank, step: {}):
    """An ordinary step takes 91 ms. Generating takes 90, and its reward 9 more."""
    records = job(times)
    for record in records:
        record.sampled.lines = [LineRecord(Place("train.py:7", "model(x)"), "forward", 30.0)]
        for step in steps:
            phases = ["inference", "other", "inference", "gc", "inference", "other", "inference"]
            times_ms = [20.0, 10.0, 10.0, 0.0, 20.0, 10.0, 20.0]
            spans = [Span(phase, ms, None) for phase, ms in zip(phases, times_ms, strict=True)]
            record.steps[step].spans[:0] = [*spans, Span("other", 9.0, None)]
    return summary_of(records)


@pytest.mark.parametrize(
    ("steps", "says"),
    [
        (range(20), "take 47% of the time: 3 in every step."),
        (range(0, 20, 2), "take 32% of the time: 3 in each of 10 steps out of 20."),
    ],
)
def test_generation_is_named_with_its_sampling_and_such_a_job_is_not_called_healthy(steps, says):
    verdict = generating(steps).verdict
    assert verdict.startswith("Passes without gradients")
    assert says in verdict
    assert "No bottleneck" not in verdict


def test_a_finding_still_comes_first():
    summary = generating(range(20), lambda rank, step: {"data": 100.0})
    assert summary.verdict.startswith(f"{summary.findings[0].message} Passes without gradients")


def test_a_small_share_is_not_named():
    assert generating([3, 13]).verdict.startswith("No bottleneck")


def test_one_long_evaluation_is_not_taken_for_a_share_of_the_run():
    records = job(lambda rank, step: {"inference": 9000.0} if step == 9 else {})
    assert "without gradients" not in summary_of(records).verdict


def test_the_passes_of_a_real_loop_are_counted(jobs):
    window = Window(warmup=3, steps=4, traced_steps=0)
    outcome = jobs.launch(jobs.script(GENERATES), window=window, ranks=None)
    verdict = summarize_folder(outcome.folder, Environment()).verdict
    assert re.search(r"without gradients .* of the time: 6 in every step", verdict)
