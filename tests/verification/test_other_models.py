"""Scripts that hold a model beside the one that they train."""

import gzip
import weakref

import msgspec
import pytest
import torch

from autotune.edits import timing
from autotune.edits.against import against
from autotune.edits.packing import Key, pack, unpack
from autotune.edits.recording import record
from autotune.edits.store import read_record
from autotune.launch.supervisor.launcher import Launcher
from autotune.probes.fingerprint.weight_copies import WeightCopies
from autotune.verification import verify
from autotune.verification.runner import Runner
from autotune.verification.runs import Run
from support.changes import flag

SCRIPT = """
import argparse, copy, torch
from torch._subclasses import FakeTensorMode

parser = argparse.ArgumentParser()
parser.add_argument("--decay", type=float, default=0.999)
parser.add_argument("--ema", default="module")
parser.add_argument("--frozen-copy", type=int, default=0)
parser.add_argument("--momentum", type=float, default=0.1)
parser.add_argument("--counts-flops")
parser.add_argument("--logs-steps", type=int, default=0)
args = parser.parse_args()

def make():
    norm = torch.nn.BatchNorm1d(16, momentum=args.momentum)
    return torch.nn.Sequential(torch.nn.Linear(8, 16), norm, torch.nn.Linear(16, 8))

torch.manual_seed(0)
model = make()
optimizer = torch.optim.SGD(model.parameters(), 0.1)
frozen = args.frozen_copy and copy.deepcopy(model)
shadows = {
    "module": lambda: list(copy.deepcopy(model).requires_grad_(False).parameters()),
    "list": lambda: [each.detach().clone() for each in model.parameters()],
    "none": list,
    "late": list,
    "bf16": lambda: [each.detach().bfloat16() for each in model.parameters()],
    # As from a checkpoint, in which it lags behind the weights.
    "loaded": lambda: [each.detach() + 0.02 * each.detach().flip(0) for each in model.parameters()],
}[args.ema]()
if args.counts_flops:
    with torch.device("meta") if args.counts_flops == "meta" else FakeTensorMode():
        make()(torch.ones(4, 8)).sum().backward()
previous = {}
for points in torch.utils.data.DataLoader(torch.randn(80, 8), 8):
    points = points.lerp(points.flip(0), torch.rand(()))
    optimizer.zero_grad()
    (model(points) - points).square().mean().backward()
    optimizer.step()
    if args.ema == "late" and not shadows:
        shadows = [each.detach().clone() for each in model.parameters()]
    for index, (shadow, weight) in enumerate(zip(shadows, model.parameters())):
        lerp = shadow.lerp if args.ema == "list" else shadow.lerp_
        shadows[index] = lerp(weight.detach().to(shadow), 1 - args.decay)
    for name, weight in model.named_parameters() if args.logs_steps else ():
        previous[name] = weight.detach().clone()
"""

# ZeRO leaves rank 0 only a part of ASGD's average, and all of the EMA.
AVERAGING = """
import torch

torch.distributed.init_process_group("gloo")
torch.manual_seed(0)
net = torch.nn.Sequential(*(torch.nn.Linear(8, 8) for _ in range(2)))
model = torch.nn.parallel.DistributedDataParallel(net)
optimizer, shadows = torch.optim.ASGD(model.parameters(), 0.1), []
for points in torch.randn(10, 2, 8, 8)[:, torch.distributed.get_rank()]:
    optimizer.zero_grad()
    (model(points) - points).square().mean().backward()
    optimizer.step()
    shadows = shadows or [each.detach().clone() for each in net.parameters()]
    for shadow, weight in zip(shadows, net.parameters()):
        shadow.lerp_(weight.detach(), 0.01)
"""


@pytest.fixture
def check(jobs):
    def run(config, *flags):
        target = jobs.target(jobs.script(SCRIPT), *flags, ranks=1)
        return verify(target, config, jobs.new_folder(), timeout_s=240)

    return run


@pytest.mark.parametrize(
    ("change", "says"),
    [({"decay": 0.99}, "9.9 times as fast"), ({"ema": "none"}, "in only one of the runs")],
)
def test_a_flag_that_changes_only_an_ema_fails(check, change, says):
    result = check(flag(**change))
    assert result.outcome == "different", result.verdict
    assert says in result.verdict


@pytest.mark.parametrize("ema", ["bf16", "late", "loaded"])
def test_an_ema_need_not_equal_the_first_weights(check, ema):
    result = check(flag(decay=0.5), "--ema", ema, "--decay", "0.9")
    assert result.outcome == "different", result.verdict
    assert "such as an EMA" in result.verdict


def test_a_snapshot_of_the_last_step_hides_no_ema(check):
    result = check(flag(decay=0.99), "--logs-steps", "1")
    assert "9.9 times as fast" in result.verdict


def test_a_snapshot_of_the_last_step_may_come_or_go(check):
    result = check(flag(**{"logs-steps": 1}))
    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict


@pytest.mark.slow
def test_an_optimizers_own_average_may_be_sharded(jobs):
    script = jobs.script(AVERAGING)
    result = verify(jobs.target(script, ranks=2), {"sharding": "zero1"}, jobs.new_folder())
    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict


def test_it_does_not_matter_how_an_ema_is_kept_or_whether_a_frozen_copy_is(check):
    result = check(flag(ema="list", **{"frozen-copy": 1}))
    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict
    assert "weight copies" in [each.name for each in result.checks]


def test_mixup_excuses_no_other_buffers_where_the_gradients_match(check):
    result = check(flag(momentum=0.5))
    assert result.outcome == "different", result.verdict
    assert "the buffers are off" in result.verdict


def test_a_tensor_without_values_is_passed_over():
    weight = torch.nn.Parameter(torch.randn(4, 4))
    shadows, copies = [weight.detach().clone(), torch.ones(4, 4)], WeightCopies()
    shadows.append(shadows[0].to_sparse())
    shadows[1].untyped_storage().resize_(0)
    copies.find([weight])
    shadows.pop(1)
    weight.data += 1
    shadows[0] += 0.25
    assert copies.pace() == pytest.approx(0.25)


def test_a_weight_that_is_computed_in_each_step_hides_no_ema():
    weight = torch.nn.Parameter(torch.randn(8, 8))
    held, copies = {"ema": weight.detach().clone(), "computed": weight * 1.01}, WeightCopies()
    copies.find([weight])
    weight.data += 1
    held["ema"] += 0.25
    held["computed"] = weight * 1.01
    assert copies.pace() == pytest.approx(0.25)


def test_a_late_snapshot_that_the_script_drops_is_not_kept_alive():
    weight, copies = torch.nn.Parameter(torch.randn(8, 8)), WeightCopies()
    copies.find([weight])
    best = {"weight": weight.detach().clone()}
    snapshot = weakref.ref(best["weight"])
    copies.updated(2, [weight])
    del best
    copies.updated(4, [weight])
    assert snapshot() is None


def test_a_record_keeps_the_pace_of_the_copies():
    run = Run(1, {"float32"}, {}, [], [0], False, None, {}, copies_pace=0.25, near_copies_pace=0.5)
    assert unpack(pack({Key("natural"): run}))[Key("natural")] == run


@pytest.mark.slow
def test_a_record_that_knows_only_copies_of_the_first_weights_still_holds(jobs, monkeypatch):
    monkeypatch.setattr(timing, "LAUNCHES", 1)
    script, folder = jobs.script(SCRIPT), jobs.new_folder()

    def runner(into, *flags):
        return Runner(Launcher(jobs.target(script, *flags, ranks=1), (), print), into, 120, print)

    # Such a record saw the EMA alone, whatever else the script kept.
    record(runner(folder / "runs"), {}, 5)
    stored = read_record(folder)
    runs = msgspec.msgpack.decode(gzip.decompress(pack(stored.runs)))
    for run in runs:
        del run["near_copies_pace"], run["backward_passes"]
    stored.runs = unpack(gzip.compress(msgspec.msgpack.encode(runs)))

    same = against(stored, runner(jobs.new_folder(), "--logs-steps", "1"), {})
    assert (same.outcome, same.effect) == ("same", "exact"), same.verdict
    edited = against(stored, runner(jobs.new_folder(), "--decay", "0.99"), {})
    assert "9.9 times as fast" in edited.verdict


@pytest.mark.parametrize("device", ["meta", pytest.param("fake", marks=pytest.mark.slow)])
def test_a_pass_that_only_counts_flops_is_no_training(check, device):
    result = check({"precision": "bf16"}, "--counts-flops", device)
    assert result.passed, result.verdict
