"""The findings that rest on the time of a GPU's kernels, on made-up traces."""

import pytest

from autotune.probes.records import (
    ANNOTATION,
    CENSUS_ANNOTATION,
    PLACE_ANNOTATION,
    Place,
    TokenRecord,
)
from autotune.profiling import summarize_records
from autotune.reports.summary import Environment
from support.records import job
from support.traces import Rank

H100 = "NVIDIA H100 80GB HBM3"
PASSES_MS = {"forward": 30, "backward": 50}


@pytest.fixture
def diagnose(tmp_path):
    def findings(
        kind="tensor_cores_unused",
        products=0.9,
        others=0.1,
        dtype="float",
        device=H100,
        tf32=False,
        autocast=None,
        lines=True,
        tokens=None,
        evaluation_ms=0,
    ):
        """The first two are the shares of each pass in which such kernels run."""
        rank = Rank()
        inputs = {"Input Dims": [[512, 512]] * 2, "Input type": [dtype] * 2}
        for step in range(4):
            with rank.scope(f"ProfilerStep#{step}"):
                if step == 1:
                    rank.spend(CENSUS_ANNOTATION, 0.01, "user_annotation")
                rank.spend(f"{PLACE_ANNOTATION}0", 0.01, "user_annotation")
                for phase, ms in PASSES_MS.items():
                    with rank.scope(ANNOTATION + phase):
                        rank.op("aten::mm", 0.1, products * ms, **inputs)
                        rank.op("aten::gelu", ms - 0.1, others * ms)
                if step == 2 and evaluation_ms:
                    with rank.scope(ANNOTATION + "inference"):
                        rank.op("aten::gelu", 0.1, evaluation_ms)
                        rank.sync()
                with rank.scope(ANNOTATION + "optimizer"):
                    rank.op("aten::add_", 8, 8)
        (record,) = job(ranks=1, host_ms={})
        record.trace, record.marks = rank.write(tmp_path).name, [Place("train.py:9", "model(x)")]
        record.marks *= lines
        record.device_name, record.tf32 = device, (tf32, True)
        record.model.autocast_dtype, record.sampled.tokens = autocast, tokens
        summary = summarize_records(tmp_path, [record], Environment())
        return [each for each in summary.findings if each.kind == kind]

    return findings


@pytest.mark.parametrize("lines", [True, False], ids=["a profile", "a search's baseline"])
def test_products_in_float32_get_their_kernels_time_and_autocast(diagnose, lines):
    (finding,) = diagnose(lines=lines)

    assert finding.evidence["float32_ms"] == pytest.approx(72)
    assert finding.config == {"precision": "bf16"}
    assert finding.predicted_speedup == pytest.approx(89 / (89 - 72 + 72 / 7.38), rel=0.01)


def test_products_that_the_script_keeps_out_of_its_autocast_get_no_config(diagnose):
    (finding,) = diagnose(autocast="bfloat16")

    assert not finding.config
    assert "TF32" in finding.advice


@pytest.mark.parametrize(
    "job",
    [
        {"dtype": "c10::BFloat16"},
        {"tf32": True},
        {"device": "Quadro P5000"},
        {"products": 0.2, "others": 0.8},
        {"products": 0.5, "others": 0.01},
    ],
    ids=["bf16", "tf32", "no known tensor cores", "few products", "an idle GPU"],
)
def test_nothing_is_reported_where_they_would_not_help(diagnose, job):
    assert not diagnose(**job)


def test_padding_costs_only_what_its_kernels_take(diagnose):
    tokens = TokenRecord(real=30, padded=100, to_longest=60, costs_compute=True, place=None)

    (busy,) = diagnose("padding_waste", tokens=tokens)

    assert busy.cost_ms == pytest.approx(0.7 * 80)
    assert not diagnose("padding_waste", products=0.05, others=0.01, tokens=tokens)


@pytest.mark.parametrize("evaluation_ms", [0, 300])
def test_an_evaluation_among_the_traced_steps_hides_no_idle_gpu(diagnose, evaluation_ms):
    (finding,) = diagnose("launch_bound", products=0.05, others=0.0, evaluation_ms=evaluation_ms)

    assert finding.cost_ms == pytest.approx(76, abs=1.5)
