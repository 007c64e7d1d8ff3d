"""Live switching and memory limits on CUDA's paths, through a stand-in."""

import contextlib

import pytest

from autotune.launch.target import Target
from autotune.reports.search import Trial
from autotune.search.budget import Budget
from autotune.search.exploring import Explorer
from autotune.search.finalist import Finalist
from autotune.search.journal import Journal
from autotune.search.judging import judge
from autotune.search.memory_model import default_limit
from autotune.search.objective import baseline_window, block_window, peak_bytes
from autotune.search.options import Options
from autotune.search.trial_runner import Measurement
from autotune.search.trimming import Trimmer
from support.jobs import SCRIPTS
from support.records import summary_of
from support.searches import runner_for
from support.virtual_gpu import CONTEXT_BYTES, GIB, VirtualGpu
from support.virtual_training import WINDOW, Costs, live_job

FUSED, BF16 = {"fused_optimizer": True}, {"precision": "bf16"}
RECOMPUTED = {"activation_checkpointing": True}
TWO_RANKS = f"""
    import os, sys
    import torch, torch.distributed as dist
    from torch.nn.parallel import DistributedDataParallel
    sys.path.insert(0, {str(SCRIPTS.parent)!r})
    from support.virtual_gpu import VirtualGpu
    from support.virtual_training import Script

    dist.init_process_group("gloo")
    with VirtualGpu(index=0, uuid=f"GPU-{{dist.get_rank()}}").installed() as gpu:
        script = Script(gpu, wrap=DistributedDataParallel)
        while True:
            script.step()
            if "crash" in sys.argv and torch.autograd._profiler_enabled():
                os._exit(139)
"""


class Runner:
    """In the place of `TrialRunner`, for a job in this process."""

    launches, script_ends, startup_s, timeout_s = 1, 0, 1.0, None
    script_s, reference = float("inf"), None

    def __init__(self, job):
        self.job, self.target = job, Target.parse([str(SCRIPTS / "switched.py")], 1)

    def measure(self, title, config, fixed=None, window=WINDOW):
        summary = summary_of([self.job.block(config, window)], config)
        return Measurement(1, 1.0, summary, switched=True)

    def first(self, title, config, window):
        return self.measure(title, config, config, window)

    def runs(self, launch):
        return True


@pytest.fixture
def start(tmp_path):
    with contextlib.ExitStack() as stack:
        yield lambda **costs: Runner(
            stack.enter_context(live_job(VirtualGpu(), tmp_path, costs=Costs(**costs)))
        )


def gib(measured):
    return (measured.peak_bytes - CONTEXT_BYTES) / GIB


def test_each_block_has_its_own_config_s_time_and_memory(start):
    runner = start()
    expected = [
        ({}, 150, 24),
        (BF16, 90, 16),
        (FUSED, 125, 24),
        (RECOMPUTED, 190, 12),
        ({}, 150, 24),
    ]
    for config, ms, size in expected:
        measured = runner.measure("", config)
        assert (measured.step_ms, gib(measured)) == (pytest.approx(ms, abs=0.1), size), config
        assert measured.summary.ranks[0].memory.reserved_bytes == size * GIB
    assert runner.job.gpu.contexts == {1}


def test_a_search_traces_its_baseline_and_no_block(start):
    job, options = start().job, Options()
    baseline = job.block(window=baseline_window(options))
    block = job.block(FUSED, block_window(options, summary_of([baseline]), FUSED, traced=True))
    assert baseline.trace
    assert not block.trace


def test_a_switch_waits_for_the_kernels_of_the_last_config(start):
    job = start().job
    job.block()
    job.gpu.queue.launch(500)
    job.switcher.switch(FUSED)
    assert job.gpu.queue.ahead_ms == 0


@pytest.mark.parametrize(("more", "state"), [(66, "complete"), (68, "out_of_memory")])
def test_the_default_limit_leaves_a_twentieth_of_the_device(start, more, state):
    runner = start(fused_bytes=(more - 15) * GIB)
    baseline, measured = runner.measure("", {}).summary, runner.measure("", FUSED)
    trial = Trial(number=1, config=FUSED, state="complete", step_ms=measured.step_ms)
    assert judge(trial, measured, baseline, default_limit(baseline)).trial.state == state


@pytest.mark.parametrize(
    ("limit_gib", "fused_gib", "trimmed"),
    [(None, 8, FUSED), (30, 8, FUSED | RECOMPUTED), (None, 53, FUSED | RECOMPUTED)],
    ids=["room", "the_user_s_limit", "the_default_limit"],
)
def test_trimming_keeps_a_slow_change_that_the_limit_needs(
    start, tmp_path, limit_gib, fused_gib, trimmed
):
    runner = start(optimizer_ms=200, fused_bytes=fused_gib * GIB)
    options = Options(memory_limit_bytes=limit_gib and limit_gib * GIB, knobs=[*FUSED, *RECOMPUTED])
    explorer = Explorer(runner, Journal(tmp_path), options, tmp_path, Budget())
    explorer.prepare()
    both = FUSED | RECOMPUTED
    peak_bytes = explorer.blocks.measure("", both).peak_bytes
    finalist = Finalist(explorer.history.anchor, both, peak_bytes)
    Trimmer(explorer).trim(finalist, {})
    assert finalist.config == trimmed
    assert finalist.peak_bytes <= explorer.limit


def test_a_job_that_nearly_fills_its_gpu_has_room_for_what_the_driver_adds(start):
    runner = start(resident_bytes=61 * GIB)
    baseline = runner.measure("", {}).summary
    runner.job.gpu.allocator.other_processes += GIB // 8
    measured = runner.measure("", {})
    assert 76 * GIB < peak_bytes(baseline) < measured.peak_bytes < default_limit(baseline)


@pytest.mark.parametrize("crashes", [False, True])
def test_the_baseline_s_launch_ends_with_its_trace_and_outlives_a_crash_in_it(jobs, crashes):
    runner, _ = runner_for(jobs, jobs.target(jobs.script(TWO_RANKS), *["crash"] * crashes))
    try:
        measured = runner.first("", {}, baseline_window(Options()))
        assert not runner.runs(measured.launch)
    finally:
        runner.stop(at_once=True)
    assert (measured.step_ms, runner.launches) == (pytest.approx(150, abs=0.1), 1 + crashes)
    assert any("under torch's profiler" in note for note in runner.notes) is crashes


def test_two_ranks_that_each_see_one_gpu_switch_together(jobs):
    runner, _ = runner_for(jobs, jobs.target(jobs.script(TWO_RANKS)))
    try:
        blocks = [runner.measure("", config, {}, WINDOW) for config in ({}, FUSED | BF16, {})]
    finally:
        runner.stop(at_once=True)
    assert [each.failure for each in blocks] == [None] * 3
    assert [each.step_ms for each in blocks] == pytest.approx([150, 65, 150], abs=0.1)
    assert ([gib(each) for each in blocks], runner.launches) == ([24, 16, 24], 1)
    assert default_limit(blocks[0].summary) == 76 * GIB
