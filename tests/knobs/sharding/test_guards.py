"""What sharding cannot do stops the run with its key. Nothing hangs, and no file is lost."""

import pytest
import torch

from support.jobs import SCRIPTS

CASES = SCRIPTS / "sharding" / "cases.py"
HUNG_S = 200


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


def failure_of(jobs, case, value, script=CASES, **options):
    config = {"sharding": value}
    outcome = jobs.launch(
        script, case, config=config, allow_write=[jobs.project], timeout_s=HUNG_S, **options
    )
    assert outcome.wall_s < HUNG_S, "the ranks did not end by themselves"
    assert outcome.failure is not None
    return outcome.failure


def assert_stopped(failure, reason, kind="declined"):
    assert failure.kind == kind, failure.as_error()
    assert "`sharding`" in str(failure.as_error())
    assert reason in str(failure.as_error())


@pytest.mark.parametrize(
    ("case", "value", "reason"),
    [
        ("l2_term", "zero3", "L2 term"),
        ("one_rank_changes_weights", "zero3", "another rank does something else"),
        ("one_rank_steps", "zero1", "rank 1 has gone on without doing so"),
        slow("gradient_penalty", "zero2", "create_graph"),
        slow("one_rank_repeats_a_layer", "zero3", "same parameters"),
        slow("changes_weights_in_forward", "zero3", "Linear changes a parameter"),
        slow("hides_its_output", "zero3", "cannot find in the output"),
        slow("retries_a_pass", "zero3", "after an error"),
        slow("other_branch", "zero3", "same parameters"),
        slow("one_rank_calls_the_wrapper", "zero3", "another rank does something else"),
        slow("local_steps", "zero1", "no_sync"),
        slow("uneven_inputs", "zero1", "join"),
        slow("own_hook", "zero3", "communication hook"),
        slow("own_optimizer", "zero1", "Normalised"),
        slow("reads_state", "zero1", "exp_avg"),
        slow("casts_and_goes_on", "zero3", "casts its model"),
        slow("l2_term", "hybrid", "two replicas"),
    ],
)
def test_stops_with_the_key(jobs, case, value, reason):
    assert_stopped(failure_of(jobs, case, value), reason)


@pytest.mark.parametrize("value", ["zero3", slow("zero1")])
def test_a_dead_rank_leaves_the_last_checkpoint_as_it_was(jobs, value):
    assert_stopped(failure_of(jobs, "saves_after_a_rank_died", value), "rank 1 is gone", "error")
    assert (jobs.project / "last.pt").read_text() == "the last checkpoint"


@pytest.mark.slow
@pytest.mark.parametrize("value", ["zero1", "zero3"])
def test_a_rank_that_raises_ends_the_job_with_its_own_error(jobs, value):
    assert "its own error" in str(failure_of(jobs, "one_rank_raises", value).as_error())


@pytest.mark.slow
def test_a_rank_that_ends_early_stops_the_others(jobs):
    assert_stopped(failure_of(jobs, "one_rank_ends", "zero3"), "another rank has ended", "error")


@pytest.mark.slow
def test_ranks_that_raise_stay_for_a_save_in_finally(jobs):
    assert "its own error" in str(failure_of(jobs, "saves_in_finally", "zero3").as_error())
    weights, state = torch.load("last.pt")
    assert weights["layers.0.weight"].shape == state["state"][0]["exp_avg"].shape == (6, 6)


@pytest.mark.parametrize("value", ["zero3", slow("zero1")])
def test_every_way_to_save_gives_what_ddp_gives(jobs, value):
    def saved(**config):
        jobs.train(CASES, "saves_in_every_way", config=config)
        objects = torch.load("objects.pt", weights_only=False)
        assert b"autotune" not in (jobs.project / "objects.pt").read_bytes()
        assert b"distributed" not in (jobs.project / "objects.pt").read_bytes()
        first = objects["optimizer"].param_groups[0]["params"][0]
        assert first is objects["layers"][0].weight
        found = {name: objects[name].state_dict() for name in ("layers", "copy")}
        state = objects["optimizer"].state_dict()["state"]
        return [found, state, objects["handed"], torch.load("half.pt")]

    torch.testing.assert_close(saved(sharding=value), saved())


@pytest.mark.slow
@pytest.mark.parametrize(
    ("wrap", "ranks", "value", "reason"),
    [
        ("model", 2, "zero1", "does not train through DistributedDataParallel"),
        ("DistributedDataParallel(model)", 1, "zero3", "single rank"),
        ("fully_shard(model)", 2, "zero3", "shards its model itself"),
        ("fully_shard(model)", 2, "none", "shards its model itself"),
        ("parallelize_module(model, mesh, ColwiseParallel())", 2, "zero3", "shards its model"),
        ("parallelize_module(model, mesh, ColwiseParallel())", 2, "zero1", "shards its model"),
        ("DistributedDataParallel(model)", 2, "tensor", "no feed-forward pair"),
    ],
)
def test_scripts_with_nothing_to_shard(jobs, wrap, ranks, value, reason):
    script = jobs.script(f"""
        import torch
        from torch.distributed.fsdp import fully_shard
        from torch.distributed.tensor.parallel import ColwiseParallel, parallelize_module
        from torch.nn.parallel import DistributedDataParallel

        torch.distributed.init_process_group("gloo")
        mesh = torch.distributed.init_device_mesh("cpu", ({ranks},))
        model = torch.nn.Linear(4, 4)
        model = {wrap}
        optimizer = torch.optim.SGD(model.parameters())
        model(torch.ones(4)).sum().backward()
        optimizer.step()
    """)
    assert_stopped(failure_of(jobs, "", value, script, ranks=ranks), reason)
