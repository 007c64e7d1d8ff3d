"""Sharded runs of one script, each against the plain run."""

import pytest
import torch

from autotune.verification import Verifier
from support.knobs import reports, toy_script

slow = pytest.mark.slow


def assert_same(found, expected, tolerance=2e-5, seen=True):
    assert list(found["model"]) == list(expected["model"])
    assert found["optimizer"]["param_groups"] == expected["optimizer"]["param_groups"]
    assert found["schedule"] == expected["schedule"]
    found, expected = (
        [each["model"], each["optimizer"]["state"], each["seen"] if seen else {}]
        for each in (found, expected)
    )
    torch.testing.assert_close(found, expected, atol=tolerance, rtol=tolerance, check_device=False)


def test_trains_evaluates_and_saves_as_ddp_does(train):
    words = ("--habits", "average,batch_norm,clamp")
    plain = train(*words)
    assert_same(train(*words, sharding="zero1"), plain, tolerance=0)
    assert_same(train(*words, sharding="zero3"), plain)
    assert_same(train(*words, sharding="tensor"), plain)


@pytest.mark.parametrize(
    ("value", "habits"),
    [
        ("zero3", "wrap_first"),
        pytest.param("zero3", "", marks=slow),
        pytest.param("zero1", "wrap_first", marks=slow),
        pytest.param("zero1", "", marks=slow),
        pytest.param("tensor", "", marks=slow),
    ],
)
def test_plain_and_sharded_runs_resume_from_each_other(train, value, habits):
    train("--steps", 2, path="plain.pt")
    train("--steps", 4, "--resume", "plain.pt", "--habits", habits, path="next.pt", sharding=value)
    assert_same(train("--steps", 5, "--resume", "next.pt"), train("--steps", 5), seen=False)


@slow
@pytest.mark.parametrize(
    ("habits", "optimizer", "ranks", "values"),
    [
        ("own_clipping,barrier,recompute", "SGD", 3, ("zero1", "zero2", "zero3", "tensor")),
        ("two_call_clipping", "SGD", 2, ("zero2", "zero3", "tensor")),
        ("average,barrier,wrap_first,find_unused,default_device", "AdamW", 4, ("hybrid",)),
        ("scaler,wrap_first", "Adagrad", 2, ("zero1", "zero3", "tensor")),
        ("closure,find_unused", "RMSprop", 2, ("zero1", "zero2", "tensor")),
        ("compile", "Adam", 2, ("zero1", "zero3")),
        ("", "Adafactor", 2, ("zero1",)),
    ],
)
def test_habits_of_scripts(train, habits, optimizer, ranks, values):
    words = ("--habits", habits, "--optimizer", optimizer)
    plain = train(*words, ranks=ranks)
    for value in values:
        assert_same(train(*words, ranks=ranks, sharding=value), plain)


@slow
@pytest.mark.parametrize(
    ("value", "others"),
    [
        ("zero1", {"defer_gradient_sync": True, "gradient_as_bucket_view": True}),
        ("zero1", {"gradient_compression": "bf16", "accumulation_steps": 4}),
        ("zero3", {"precision": "bf16"}),
        ("zero3", {"precision": "fp16"}),
        ("zero3", {"accumulation_steps": 4}),
        ("tensor", {"accumulation_steps": 4, "gradient_as_bucket_view": True}),
    ],
    ids=str,
)
def test_with_other_keys(train, value, others):
    words = ("--habits", "sync", "--optimizer", "SGD")
    assert_same(train(*words, sharding=value, **others), train(*words, **others), tolerance=1e-4)


@pytest.mark.gpu
@pytest.mark.parametrize("value", ["zero1", "zero2", "zero3", "tensor"])
@pytest.mark.parametrize("backend", ["gloo", "nccl"])
def test_on_cuda(train, value, backend):
    if backend == "nccl" and torch.cuda.device_count() < 2:
        pytest.skip("needs two CUDA devices")
    words = ("--habits", f"average,scaler,barrier,{backend}", "--device", "cuda")
    if (backend, value) == ("gloo", "tensor"):
        with pytest.raises(AssertionError, match=r"cannot apply `sharding`.* Use NCCL"):
            train(*words, sharding=value)
    else:
        assert_same(train(*words, sharding=value), train(*words), tolerance=1e-4)


TWO_CALLS = """
    from autotune.knobs.sharding.full_state.tensors import FullTensors

    gathers, own = [], FullTensors.get
    FullTensors.get = lambda *args: gathers.append(step) or own(*args)
    blocks = [nn.Sequential(nn.Linear(8, 8), nn.Tanh()) for _ in range(2)]
    model = DDP(nn.Sequential(*blocks))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(7):
        optimizer.zero_grad()
        model(torch.randn(4, 8)).square().sum().backward()
        norm = nn.utils.get_total_norm([each.grad for each in model.parameters()])
        nn.utils.clip_grads_with_norm_(model.parameters(), 0.5, norm)
        optimizer.step()
    toy.report(gathered_in=sorted(set(gathers)))
"""


@slow
def test_clipping_as_accelerate_does_stays_on_the_shards_and_verifies(jobs):
    script, config = toy_script(jobs, TWO_CALLS), {"sharding": "zero3"}
    result = Verifier(jobs.target(script), jobs.new_folder()).check(config)

    assert result.outcome == "same", result.verdict
    assert reports(jobs, script, config=config) == [{"gathered_in": [0]}] * 2
