"""Runs the knobs' test scripts, and reads what they report."""

import json
import shutil
import textwrap

import pytest

from .jobs import SCRIPTS

FOLDER = SCRIPTS / "knobs"
CLASSIFIER = FOLDER / "classifier.py"
FLAGS = ["batch-size", "accumulate"]

_IMPORTS = """\
import torch, toy
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader
rank = toy.start()
"""


def toy_script(jobs, *parts):
    """A script that has joined its group, and has `toy` and the usual names at hand."""
    shutil.copy(FOLDER / "toy.py", jobs.project)
    return jobs.script(_IMPORTS + "\n".join(map(textwrap.dedent, parts)))


def reports(jobs, *words, **options):
    """What each rank passed to `toy.report`."""
    return [_report_in(log) for log in jobs.train(*words, **options)]


def fallen_back(jobs, *words, **options):
    """Each rank's report, and the one line with which the job said that a key fell back."""
    logs = jobs.train(*words, **options)
    (said,) = (line for log in logs for line in log.splitlines() if "falls back" in line)
    return [_report_in(log) for log in logs], said


def _report_in(log):
    return json.loads(log.partition("REPORT ")[2].splitlines()[0])


def declined(jobs, *words, **options):
    """The message with which the job stopped."""
    failure = jobs.launch(*words, timeout_s=120, **options).failure
    assert failure is not None, "the job ran to its end"
    assert failure.kind == "declined", failure.as_error()
    return failure.headline


def same_weights(report, within=1e-5):
    return pytest.approx(report["weights"], abs=within, rel=0)
