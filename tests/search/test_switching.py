"""Real ranks that go from one config to another, in one launch."""

import contextlib
import dataclasses
import json
import platform
import time

import pytest

from autotune.knobs import KNOBS
from autotune.probes.fingerprint.format import Request
from autotune.probes.schedule import Window
from autotune.search.budget import OutOfTime
from autotune.verification import streams
from support.jobs import SCRIPTS
from support.searches import runner_for
from support.warm_parent import forking_from

SCRIPT = SCRIPTS / "switched.py"
BLOCK = Window(warmup=3, steps=2, traced_steps=0)
FUSED = {"fused_optimizer": True}
ENDLESS = """
import time, torch

class Stream(torch.utils.data.IterableDataset):
    def __iter__(self):
        while not time.sleep(0.01):
            yield torch.randn(2)

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
for batch in torch.utils.data.DataLoader(Stream()):
    model(batch).sum().backward()
    optimizer.step()
"""
KEEPS_OBJECTS = """
import gc, json, torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.SGD(model.parameters())
gc.collect()
gc.disable()
# Enough new objects for a full collection, which waits only for its turn.
kept = [[] for _ in range(500_000)]
gc.collect(1)
gc.enable()
while True:
    model(torch.ones(2)).sum().backward()
    before = gc.get_stats()[2]["collections"]
    passing = [[] for _ in range(4 * gc.get_threshold()[0])]
    print(json.dumps({"full": gc.get_stats()[2]["collections"] - before}), flush=True)
    optimizer.step()
"""
FREES_ITS_ACTIVATIONS = """
import json, resource, torch

model = torch.nn.Linear(2, 1)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
    activations = [b"a" * (12 << 20) for _ in range(4)]
    del activations
    faults = resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before
    print(json.dumps({"faults": faults}), flush=True)
    model(torch.ones(2)).sum().backward()
    optimizer.step()
"""
WRAPS_DDP_AND_EVALUATES_ALONE = """
import itertools, torch
from torch.nn.parallel import DistributedDataParallel as DDP

own = DDP.__init__
DDP.__init__ = lambda wrapper, network, **options: own(wrapper, network, **options)
torch.distributed.init_process_group("gloo")
model = DDP(torch.nn.Sequential(torch.nn.Linear(2, 64), torch.nn.BatchNorm1d(64)))
optimizer = torch.optim.SGD(model.parameters())
for step in itertools.count():
    if step > 1 and torch.distributed.get_rank() == 0:
        with torch.no_grad():
            model(torch.randn(4, 2))
    model(torch.randn(4, 2)).sum().backward()
    optimizer.step()
"""
# With what each changes in the script's sight.
SWITCHES = [
    ({"num_workers": 2}, {"workers", "loader"}),
    ({"num_workers": 1, "prefetch_factor": 4, "persistent_workers": True}, {"workers", "loader"}),
    ({"bucket_cap_mb": 0.001, "gradient_as_bucket_view": True}, {"ddp"}),
    ({"static_graph": True, "defer_gradient_sync": True}, {"ddp"}),
    ({"gradient_compression": "bf16"}, {"hook"}),
    ({"precision": "bf16"}, {"dtype", "wrappers"}),
    ({"accumulation_steps": 4}, {"rows", "wrappers"}),
    ({"activation_checkpointing": True}, {"wrappers"}),
    ({"channels_last": True}, {"strides"}),
    ({"align_gc": True}, {"gc"}),
    (FUSED, {"fused"}),
]


class Job:
    def __init__(self, runner, folder):
        self.runner, self.folder = runner, folder

    def block(self, config):
        return self.runner.measure("", config, {}, BLOCK)

    def printed(self, key):
        lines = max(self.folder.glob("launches/*/logs/rank-0.log")).read_text().splitlines()
        return [json.loads(line) for line in lines if line.startswith("{") and key in line]

    def state_under(self, config):
        measured = self.block(config)
        assert measured.summary, measured.failure.as_error()
        return self.printed("wrappers")[-1]


@contextlib.contextmanager
def running(jobs, *flags):
    runner, folder = runner_for(jobs, jobs.target(SCRIPT, *flags))
    try:
        yield Job(runner, folder)
    finally:
        runner.stop(at_once=True)


def changed(before, after):
    return {key for key in before if before[key] != after[key]}


def test_each_key_takes_effect_and_leaves_nothing_behind(jobs):
    covered = {key for config, _ in SWITCHES for key in config}
    others = {"compile", "pin_memory", "accumulation_args", "non_blocking"}
    assert covered | others == {key for key, knob in KNOBS.items() if knob.switches}
    with running(jobs) as job:
        job.runner.first("", {}, BLOCK)
        own = job.state_under({})
        assert (job.printed("drops")[0]["drops"], own["drops"]) == (False, True)
        for config, changes in SWITCHES:
            assert changed(own, job.state_under(config)) == changes, config
            assert job.state_under({}) == own, config
        deferred = {"defer_gradient_sync": True}
        # A key that stays from one block to the next is older than that block's timers.
        for config, syncs in ((deferred, 1), (deferred, 1), ({}, 2)):
            assert job.block(config).summary.setup.gradient_syncs == syncs
        assert job.runner.launches == 1


def test_a_launch_can_leave_the_config_that_it_began_with(jobs):
    everything = {key: value for config, _ in SWITCHES for key, value in config.items()}
    del everything["static_graph"], everything["accumulation_steps"]
    with running(jobs) as job:
        own = job.state_under({})
        switched = job.state_under(everything)
        job.runner.stop()
        assert job.state_under(everything) == switched
        assert job.state_under({}) == own


def test_a_new_reducer_suits_a_script_that_wraps_ddp_and_evaluates_on_one_rank(jobs):
    script = jobs.script(WRAPS_DDP_AND_EVALUATES_ALONE)
    runner, _ = runner_for(jobs, jobs.target(script))
    try:
        for config in ({}, {"bucket_cap_mb": 1}, {"static_graph": True}, {}):
            measured = runner.measure("", config, {}, BLOCK)
            assert measured.summary, measured.failure.as_error()
    finally:
        runner.stop(at_once=True)
    assert runner.launches == 1


@pytest.mark.slow
def test_a_static_graph_that_the_script_set_later_outlasts_a_new_reducer(jobs):
    with running(jobs, "--static") as job:
        own = job.state_under({})
        assert job.state_under({"gradient_as_bucket_view": True})["ddp"][1:] == [True, True]
        assert job.state_under({}) == own


@pytest.mark.parametrize(("config", "drains"), [({}, False), ({"num_workers": 3}, True)])
def test_a_block_says_if_its_workers_had_reached_the_end_of_the_epoch(jobs, config, drains):
    # An epoch has 33 steps, and the workers' queue feeds the last 3.
    with running(jobs) as job:
        middle, end = (
            job.runner.measure("", config, {}, Window(warmup=warmup, steps=4, traced_steps=0))
            for warmup in (5, 20)
        )
    assert (middle.drained, end.drained) == (False, drains)


@pytest.mark.parametrize("flags", [[], ["--workers", 2, "--persistent"]], ids=["none", "own"])
def test_an_epoch_keeps_its_samples_through_changes_of_workers(jobs, flags):
    with running(jobs, *flags) as job:
        for workers in (1, 0, 3, None) * 4:
            config = {} if workers is None else {"num_workers": workers}
            expected = 2 * bool(flags) if workers is None else workers
            assert job.block(config).summary.ranks[0].loaders[0].num_workers == expected
        assert job.printed("epoch_is_whole") == [{"epoch_is_whole": True}] * 2


def test_what_workers_load_between_two_blocks_does_not_feed_the_second(jobs):
    words = SCRIPTS / "faulty.py", "--loaders", 1, "--read-ms", 25, "--forward-ms", 70
    runner, _ = runner_for(jobs, jobs.target(*words, ranks=None))
    try:
        runner.measure("", {}, {}, BLOCK)
        time.sleep(0.4)
        # From a full queue these steps would take 70 ms, and no sleep ends early.
        assert runner.measure("", {}, {}, Window(warmup=1, steps=3, traced_steps=0)).step_ms > 85
    finally:
        runner.stop(at_once=True)


def test_workers_that_keep_ahead_go_on_unless_the_loaders_keys_change(jobs):
    keeping = dataclasses.replace(BLOCK, keeps_workers=True)
    with running(jobs, "--workers", 2, "--persistent") as job:

        def workers_after(config, window):
            assert job.runner.measure("", config, {}, window).summary
            return job.printed("pids")[-1]["pids"]

        first = workers_after({}, BLOCK)
        assert workers_after(FUSED, keeping) == first
        assert job.printed("wrappers")[-1]["fused"]
        assert not {*first} & {*workers_after({}, BLOCK)}
        added = workers_after({"num_workers": 3}, keeping)
        assert (len(added), workers_after({"num_workers": 3}, keeping)) == (3, added)
        for _ in range(3):
            assert len(workers_after({}, keeping)) == 2
        assert job.printed("epoch_is_whole") == [{"epoch_is_whole": True}]


def test_the_full_collection_that_start_up_leaves_due_falls_into_no_block(jobs):
    job = Job(*runner_for(jobs, jobs.target(jobs.script(KEEPS_OBJECTS), ranks=None)))
    try:
        for _ in range(10):
            job.block({})
    finally:
        job.runner.stop(at_once=True)
    assert {line["full"] for line in job.printed("full")} == {0}


@pytest.mark.slow
@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="needs glibc's allocator")
@pytest.mark.parametrize(
    ("configs", "fixed", "keeps"),
    [([{}], {}, False), ([{}, {}], {}, True), ([FUSED], {}, True), ([FUSED], FUSED, True)],
    ids=["as it is", "switched", "switchable from cold", "as a run starts"],
)
def test_freed_memory_is_kept_alike_after_a_switch_and_from_cold(jobs, configs, fixed, keeps):
    job = Job(*runner_for(jobs, jobs.target(jobs.script(FREES_ITS_ACTIVATIONS), ranks=None)))
    try:
        with forking_from(None):
            for config in configs:
                job.runner.measure("", config, fixed, BLOCK)
    finally:
        job.runner.stop(at_once=True)
    assert (min(line["faults"] for line in job.printed("faults")[-3:]) < 10) is keeps


def test_a_block_says_that_it_gave_up(jobs):
    with running(jobs) as job:
        job.block({})
        windows = (Window(steps=2, traced_steps=0, abandon_ms=ms) for ms in (1e-6, 1e6))
        assert [job.runner.measure("", {}, {}, each).gave_up for each in windows] == [True, False]


def test_a_key_that_declines_costs_no_launch(jobs):
    with running(jobs) as job:
        own = job.state_under({})
        for key, value in (("pin_memory", True), ("precision", "tf32")):
            assert job.block({key: value}).failure.declined.key == key
        assert (job.state_under({}), job.runner.launches) == (own, 1)


@pytest.mark.parametrize(
    ("fault", "kind"), [("raise", "error"), ("memory", "out_of_memory"), ("hang", "timeout")]
)
def test_a_trial_that_fails_on_one_rank_costs_one_launch(jobs, fault, kind):
    with running(jobs, "--fault", fault) as job:
        job.block({})
        job.runner.timeout_s = 1 if fault == "hang" else None
        failed = job.block(FUSED)
        assert failed.failure.kind == kind
        if fault == "raise":
            assert failed.log == "launches/00/logs/rank-1.log"
            assert "a bad kernel" in failed.output
        job.runner.timeout_s = None
        assert (job.block({}).failure, job.runner.launches) == (None, 2)


@pytest.mark.slow
def test_a_block_that_hangs_leaves_the_time_that_is_reserved(jobs):
    with running(jobs, "--fault", "hang") as job:
        job.block({})
        budget = job.runner._budget
        budget.timeout_s = 10_000
        with budget.reserving(budget.left_s() - 0.5, patience_s=1), pytest.raises(OutOfTime):
            job.block(FUSED)
        assert not job.runner.runs(1)
        assert budget.left_s() > 9_000


@pytest.mark.slow
def test_a_stream_is_read_only_for_a_part_of_the_time_that_is_left(jobs):
    runner, _ = runner_for(jobs, jobs.target(jobs.script(ENDLESS), ranks=None))
    runner._budget.left_s = lambda: 20.0
    request = Request(1, epoch_seconds=streams.SECONDS, epoch_samples=streams.SAMPLES)
    (epoch,) = streams.epochs(runner.fingerprint("", {}, request, None)[0])
    assert 1 < len(epoch.samples) < 500


def test_a_block_that_the_scripts_end_cuts_off_is_timed_in_the_next_launch(jobs):
    with running(jobs, "--updates", 13) as job:
        blocks = [job.block({}) for _ in range(3)]
        assert [(each.launch, each.summary.steps) for each in blocks] == [(1, 2), (1, 2), (2, 2)]
        assert job.runner.script_ends == 1


@pytest.mark.slow
def test_compiling_switches_on_and_off_and_compiles_once(jobs):
    runner, _ = runner_for(jobs, jobs.target(SCRIPTS / "faulty.py", "--forward-ms", 0, ranks=None))
    try:
        blocks = [runner.measure("", config, {}, BLOCK) for config in ({}, {"compile": True}) * 2]
    finally:
        runner.stop(at_once=True)
    assert [bool(each.compile_ms) for each in blocks] == [False, True, False, False]
    assert all(each.summary.ranks[0].budget_ms["forward"] for each in blocks)
    assert runner.launches == 1
