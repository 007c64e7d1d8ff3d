import argparse
import sys

import pytest

from autotune import knobs
from autotune.config import check_config
from autotune.errors import Declined
from autotune.probes.runtime.patching import Patcher
from support.jobs import cli
from support.knobs import CLASSIFIER


@pytest.fixture
def prepare(monkeypatch):
    patcher = Patcher()
    monkeypatch.setenv("AUTOTUNE_REWRITTEN_FLAGS", "{}")

    def prepare(config, *words):
        monkeypatch.setattr(sys, "argv", ["train.py", *words])
        knobs.prepare(check_config(config), patcher)

    yield prepare
    patcher.undo()


def parse():
    parser = argparse.ArgumentParser()
    parser.add_argument("-b", "--batch-size", type=int, default=8)
    parser.add_argument("--accum", type=int, default=4)
    parser.add_argument("--kernel", choices=["flash", "math"], default="math")
    parser.add_argument("--sizes", type=int, nargs="+")
    parser.add_argument("--fused", action="store_true")
    return vars(parser.parse_args())


def test_values_arrive_as_the_parser_would_make_them(prepare):
    prepare({"script_args": {"kernel": "flash", "sizes": [1, "2"], "fused": True}}, "-b", "2")
    assert parse() == {
        "batch_size": 2,
        "accum": 4,
        "kernel": "flash",
        "sizes": [1, 2],
        "fused": True,
    }


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ({"kernel": "other"}, "its choices are flash, math"),
        ({"accum": "many"}, "does not take 'many'"),
        ({"accum": [1, 2]}, "takes a single value"),
        ({"fused": "yes"}, "is a switch"),
    ],
)
def test_a_value_that_the_flag_does_not_take(prepare, flags, reason):
    prepare({"script_args": flags})
    with pytest.raises(Declined, match=reason):
        parse()


@pytest.mark.parametrize("words", [[], ["-b", "8"], ["--batch-size", "8", "--accum=4"]])
def test_traded_flags_keep_their_product_however_they_were_given(prepare, words):
    prepare({"accumulation_steps": 2, "accumulation_args": ["batch_size", "accum"]}, *words)
    assert [(each["batch_size"], each["accum"]) for each in (parse(), parse())] == [(16, 2)] * 2


def test_without_argparse_the_command_line_is_rewritten(prepare):
    prepare({"script_args": {"model.tile": 4, "depth": 3}}, "model.tile=2", "--depth", "1", "x=1")
    assert sys.argv == ["train.py", "model.tile=4", "--depth", "3", "x=1"]


@pytest.mark.slow
def test_flags_are_traded_once_under_torchrun(tmp_path):
    config = tmp_path / "config.yaml"
    config.write_text("accumulation_steps: 4\naccumulation_args: [batch-size, accumulate]\n")
    words = "--batch-size", "12", "--gradient_accumulation_steps", "1", "--steps=3"
    result = cli("run", "--config", config, "--nproc-per-node", 2, CLASSIFIER, *words, cwd=tmp_path)
    assert result.stdout.count('"samples": 12, "passes": 4') == 2
