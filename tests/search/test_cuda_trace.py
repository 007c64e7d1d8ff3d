"""What only a trace shows of a job on GPUs, in a simulated search."""

import math

import pytest

from autotune.reports.summary import Finding, Network, Operator

KERNELS = [Operator(name="gemm", calls=900, ms=20, most_ms=20, most_on_rank=0)]


def finding(kind):
    return Finding(kind=kind, severity="warning", ranks=[0, 1], message="")


@pytest.fixture
def launch_bound(machine):
    def describe_trace(summary):
        summary.kernels = KERNELS
        summary.findings.append(finding("launch_bound"))

    machine.describe_trace = describe_trace
    return machine


def test_cuda_graphs_are_tried_on_a_job_that_is_bound_by_its_launches(launch_bound, simulate):
    steps = {None: 1.0, True: 0.8, "reduce-overhead": 0.4}
    launch_bound.compute = lambda config: steps[config.get("compile")]
    assert simulate(exact=True).recommended.config == {"compile": "reduce-overhead"}


def test_the_trace_costs_one_launch(launch_bound, simulate):
    launches = []

    def compute(config):
        launches.append(launch_bound.launches)
        return 0.7 if config else 1.0

    launch_bound.compute = compute
    result = simulate(knobs=["fused_optimizer"])
    assert launches.count(1) == 1
    assert (result.recommended.config, result.launches) == ({"fused_optimizer": True}, 3)


def test_the_first_estimate_has_the_launch_that_follows_the_trace(launch_bound, simulate):
    launch_bound.startup_s = 1000.0
    launch_bound.compute = lambda config: 0.7 if config else 1.0
    traced = simulate(knobs=["fused_optimizer"])
    launch_bound.describe_trace = lambda summary: None
    untraced = simulate(knobs=["fused_optimizer"])
    assert traced.estimate_s - untraced.estimate_s == pytest.approx(1000, rel=0.05)


def test_the_trace_costs_no_launch_where_nothing_can_switch(launch_bound, simulate):
    assert simulate(knobs=[]).launches == 1


@pytest.mark.parametrize("ranks", [2, 8])
def test_fsdp_s_communication_still_counts_once_a_trial_without_a_trace_leads(
    machine, simulate, ranks
):
    def describe(summary):
        summary.setup.parallelism, summary.setup.fsdp2 = "fsdp", True
        summary.world_size, summary.network = ranks, Network(backend="nccl", hosts=1)

    def describe_trace(summary):
        summary.kernels = KERNELS
        summary.findings.append(finding("communication_bound"))
        for rank in summary.ranks:
            rank.budget_ms |= {"forward": 15.0, "backward": 25.0, "comm_transfer": 41.0}

    steps = {"fused_optimizer": 0.9, "reshard_after_forward": 0.7}
    machine.describe, machine.describe_trace = describe, describe_trace
    machine.compute = lambda config: math.prod(steps.get(key, 1.1) for key in config)
    config = simulate(exact=True).recommended.config
    assert config == {"fused_optimizer": True, "reshard_after_forward": False}
