import pytest

from autotune.launch.local.results import read_records
from autotune.probes.schedule import Window
from autotune.profiling import profile
from support.knobs import toy_script

SHORT = """
    import os, sys
    if os.path.exists("ran") and "once" in sys.argv:
        raise RuntimeError("this has run before")
    model = DDP(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(int(sys.argv[1])):
        model(torch.ones(4, 8)).sum().backward()
        optimizer.step()
        print("profiled", torch.autograd.profiler._is_profiler_enabled)
    open("ran", "w").close()
"""


def profiled(jobs, window, *words, **options):
    folder, target = jobs.new_folder(), jobs.target(toy_script(jobs, SHORT), *words)
    return folder, profile(target, folder, window, {}, **options)[1]


@pytest.mark.parametrize(
    ("updates", "window"), [(10, Window()), (3, Window()), (7, Window(warmup=3, steps=4))]
)
def test_a_short_script_is_traced_apart_from_its_timed_steps(jobs, updates, window):
    folder, summary = profiled(jobs, window, updates)
    assert summary.warmup_steps + summary.steps == updates
    log = (folder / "logs" / "rank-0.log").read_text()
    assert log.count("profiled False") >= updates - 1
    for rank in summary.ranks:
        assert [each.name for each in rank.collectives if "reduce" in each.name]
        assert rank.memory.peak_bytes > rank.memory.parameter_bytes


def test_a_second_launch_that_fails_costs_only_the_trace(jobs):
    folder, summary = profiled(jobs, Window(), 10, "once", allow_write=[jobs.project])
    assert [record.trace for record in read_records(folder)] == [None, None]
    assert summary.steps > 0
    assert any("this has run before" in note for note in summary.notes)
