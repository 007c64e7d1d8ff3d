"""The diagnosis of real ranks. Faults are long sleeps, so that a busy machine hides none."""

import platform

import pytest

from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment
from support.jobs import SCRIPTS
from support.records import MIB, kinds, summary_of


@pytest.fixture
def profile(jobs):
    def run(flags, steps=10, **options):
        window = Window(warmup=3, steps=steps)
        outcome = jobs.launch(SCRIPTS / "faulty.py", *flags.split(), window=window, **options)
        assert outcome.failure is None, outcome.failure.as_error()
        return summarize_folder(outcome.folder, Environment())

    return run


@pytest.mark.parametrize(
    ("flags", "kind", "ranks", "cause"),
    [
        ("--read-ms 20", "dataloader_stall", [0, 1], "data"),
        ("--read-ms 20 --only-rank 1", "straggler", [1], "data"),
        ("--late-ms 80 --only-rank 0", "straggler", [0], "forward"),
        ("--save-every 3", "checkpoint_stall", [0], "checkpoint"),
        ("--unsharded", "duplicate_data", [0, 1], None),
        ("--one-order --rows 32", "missing_set_epoch", [0, 1], None),
        ("--hoard-kib 4096", "memory_growth", [0, 1], None),
    ],
)
def test_a_planted_fault_is_the_top_finding(profile, flags, kind, ranks, cause):
    top = profile(flags).findings[0]
    assert (top.kind, top.ranks, top.cause) == (kind, ranks, cause)


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="it shapes glibc's heap")
@pytest.mark.parametrize(
    ("mode", "leaks"), [("freed", False), ("lost", True), ("freed, beside kept tensors", True)]
)
def test_holes_in_the_heap_are_no_leak_unless_kept_tensors_may_make_them(jobs, mode, leaks):
    outcome = jobs.launch(SCRIPTS / "heap.py", mode, ranks=1, window=Window(warmup=3, steps=40))
    summary = summarize_folder(outcome.folder, Environment())
    assert ("memory_growth" in kinds(summary)) == leaks


def test_uneven_sequence_lengths_make_ranks_late_by_turns(profile):
    top = profile("--ms-per-token 0.15 --forward-ms 2", steps=24).findings[0]
    assert (top.kind, top.cause, top.evidence["pattern"]) == ("straggler", "forward", "rotating")


def test_garbage_collection_is_found_and_is_no_straggler(profile):
    summary = profile("--objects 60000 --forward-ms 2", steps=16)
    # Making the objects may cost more than collecting them, and is then the same line's finding.
    top = next(each for each in summary.findings if each.kind != "hot_spot")
    assert (top.kind, top.cause) == ("gc_pause", "gc")
    (where,) = top.where
    lines = (SCRIPTS / "faulty.py").read_text().splitlines()
    assert "range(args.objects)" in lines[int(where.rpartition("faulty.py:")[2]) - 1]


def test_a_job_that_fills_its_share_of_memory_is_under_pressure(profile):
    summary = profile("--hidden 1024 --forward-ms 0 --memory-share-mib 128", steps=4)
    (finding,) = [each for each in summary.findings if each.kind == "memory_pressure"]
    assert finding.config == {"sharding": "zero1"}
    memory, weights = summary.ranks[0].memory, 4 * summary.setup.parameters
    assert weights > 8 * MIB
    assert memory.parameter_bytes == memory.gradient_bytes == weights
    assert memory.optimizer_bytes == pytest.approx(2 * weights, rel=0.001)


def test_evaluation_on_one_rank_is_no_straggler(profile):
    summary = profile("--evaluate-every 5 --forward-ms 40")
    assert [(each.kind, each.ranks) for each in summary.interruptions] == [("evaluation", [0])]
    assert not {"duplicate_data", "missing_set_epoch", "memory_growth"} & set(kinds(summary))
    assert all(max(rank.series_ms["forward"]) < 400 for rank in summary.ranks)


@pytest.mark.parametrize(
    ("target", "config"),
    [('f="last.pt"', {"async_checkpoint": True}), ("io.BytesIO()", {})],
    ids=["path", "memory"],
)
def test_a_background_write_is_proposed_only_for_a_save_that_is_given_a_path(jobs, target, config):
    script = jobs.script(
        f"""
        import io, time, torch

        class Slow:
            def __reduce__(self):
                time.sleep(0.04)
                return int, ()

        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step in range(100):
            time.sleep(0.02)
            model(torch.ones(2)).backward()
            optimizer.step()
            if step % 2:
                torch.save(Slow(), {target})
        """
    )
    findings = summary_of(jobs.records(script, ranks=None)).findings
    assert [each.config for each in findings if each.kind == "checkpoint_stall"] == [config]
