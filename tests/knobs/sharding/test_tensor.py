"""`sharding: tensor` against the plain run, and what it declines."""

from pathlib import Path

import pytest
import torch

from autotune.verification import Verifier
from support.jobs import SCRIPTS
from support.knobs import declined

TENSOR = {"sharding": "tensor"}
STYLES = SCRIPTS / "sharding" / "feed_forward.py"
EXAMPLE = Path(__file__).parents[3] / "examples" / "transformer.py"
slow = pytest.mark.slow


def saved(jobs, *words, ranks=2, **config):
    jobs.train(STYLES, "saved.pt", *words, ranks=ranks, config=config)
    return torch.load("saved.pt")


def assert_same(found, plain, split, tolerance=1e-5):
    assert found.pop("split") == split
    expected = {key: plain[key] for key in found}
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)


def test_the_example_trains_to_the_same_weights_with_half_of_each_pair_on_a_rank(jobs):
    width, depth = 32, 2
    words = (EXAMPLE, "--width", width, "--accumulate", 2, "--eval-every", 3, "--steps", 6)
    jobs.train(*words, "--save", "plain.pt")
    jobs.train(*words, "--save", "split.pt", config=TENSOR)
    plain, split = torch.load("plain.pt"), torch.load("split.pt")
    assert list(split) == list(plain)
    torch.testing.assert_close(split, plain, atol=1e-4, rtol=0)

    # All of a pair but the bias of its second layer.
    pairs = 4 * depth * (2 * width * 4 * width + 4 * width)
    held = sum(weight.nbytes for weight in plain.values()) - pairs / 2
    for record in jobs.records(*words, steps=1, warmup=2, config=TENSOR):
        assert record.model.parallelism == "tensor"
        assert record.memory.parameter_bytes == held
        assert record.memory.optimizer_bytes == pytest.approx(2 * held, rel=0.01)


def test_gradients_and_draws_are_those_of_the_plain_run_with_uneven_batches(jobs):
    words = ("Plain", "Gated", "Dropped", "Normed", "Recomputed", "Encoder")
    plain = saved(jobs, *words, ranks=3)
    split = [word != "Normed" for word in words]
    assert_same(saved(jobs, *words, ranks=3, **TENSOR), plain, split)


@slow
@pytest.mark.parametrize(
    ("others", "tolerance"),
    [
        ({"activation_checkpointing": True, "static_graph": True}, 1e-5),
        ({"precision": "bf16"}, 3e-2),
    ],
    ids=str,
)
def test_with_other_keys(jobs, others, tolerance):
    plain = saved(jobs, "Gated", "Dropped", **others)
    assert_same(saved(jobs, "Gated", "Dropped", **TENSOR, **others), plain, [True] * 2, tolerance)


@slow
def test_verify_passes_it_on_the_example_with_a_fused_optimizer(jobs):
    target = jobs.target(EXAMPLE, "--width", 32, "--accumulate", 2)
    verifier = Verifier(target, jobs.new_folder())
    result = verifier.check(TENSOR | {"fused_optimizer": True})
    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict


@slow
def test_the_class_does_the_same_in_an_edited_script(jobs):
    words = ("Gated", "Normed", "Dropped")
    assert_same(saved(jobs, *words, "by_hand"), saved(jobs, *words), [True, False, True])


@slow
def test_a_model_that_leaves_ddp_nothing(jobs):
    assert_same(saved(jobs, "Gated", **TENSOR), saved(jobs, "Gated"), [True])


@pytest.mark.parametrize(
    ("words", "reason"),
    [
        ("Normed", "the hidden tensor of `blocks.0.a` goes through `softmax`"),
        pytest.param("LoggedLater", "now goes through `mean`", marks=slow),
        pytest.param("ScaledByLength", "another rank does something else", marks=slow),
        pytest.param("SkippedOnOneRank Plain", "in the same order", marks=slow),
        pytest.param("Clamped", "changes a parameter in its forward pass", marks=slow),
        pytest.param("Plain compile", "torch.compile", marks=slow),
    ],
)
def test_what_does_not_fit_is_declined(jobs, words, reason):
    assert reason in declined(jobs, STYLES, "saved.pt", *words.split(), config=TENSOR)


@pytest.mark.gpu
@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")
def test_on_cuda(jobs):
    words = ("Plain", "Gated", "Dropped", "Recomputed", "cuda", "nccl")
    assert_same(saved(jobs, *words, **TENSOR), saved(jobs, *words), [True] * 4, tolerance=1e-4)
