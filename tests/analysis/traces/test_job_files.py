import pytest

from autotune.analysis.collectives import collectives_by_rank
from autotune.analysis.traces import read_job
from autotune.errors import AutotuneError, UsageError
from support.traces import Plan, simulate, write, write_job


def test_bad_files_are_named_and_the_rest_read(tmp_path):
    paths = write_job(tmp_path / "node", Plan(world_size=3), ".json.gz")
    paths[1].write_bytes(paths[1].read_bytes()[:500])
    (tmp_path / "config.json").write_text("{}")
    other_job = write(tmp_path / "other.json", simulate(Plan())[0].document())
    traces, notes = read_job([tmp_path, paths[0]])
    assert list(traces) == [0, 2]
    assert len(notes) == 4
    assert "2 of 3 ranks" in notes[-1]
    for path in (paths[1], tmp_path / "config.json", other_job):
        assert any(str(path) in note for note in notes)


def test_nothing_to_read(tmp_path):
    with pytest.raises(UsageError, match="no such file"):
        read_job([tmp_path / "missing"])
    with pytest.raises(UsageError, match=r"no \.json"):
        read_job([tmp_path])
    (tmp_path / "notes.json").write_text("hello")
    with pytest.raises(AutotuneError, match=r"notes\.json: not a torch") as error:
        read_job([tmp_path])
    assert error.value.exit_code == 1


def test_of_several_cycles_the_latest_complete_one_is_read(tmp_path):
    for first_step in (5, 50, 500):
        paths = write_job(tmp_path / str(first_step), Plan(world_size=2, first_step=first_step))
    paths[0].unlink()
    traces, notes = read_job([tmp_path])
    assert [trace.step_numbers[0] for trace in traces.values()] == [50, 50]
    assert len(notes) == 3


def test_ranks_come_from_file_names_where_traces_have_none(tmp_path):
    for rank in simulate(Plan(world_size=2)):
        write(tmp_path / f"run7_rank{rank.rank}.json", {"traceEvents": rank.events})
    traces, _ = read_job([tmp_path])
    assert [(rank, trace.record.world_size) for rank, trace in traces.items()] == [(0, 2), (1, 2)]


@pytest.mark.parametrize(("first_step", "steps", "paired"), [(7, 2, True), (20, 4, False)])
def test_ranks_that_traced_different_steps(tmp_path, first_step, steps, paired):
    simulate(Plan(world_size=2))[0].write(tmp_path)
    simulate(Plan(world_size=2, first_step=first_step))[1].write(tmp_path)
    traces, notes = read_job([tmp_path])
    assert [len(trace.record.steps) for trace in traces.values()] == [steps, steps]
    assert (collectives_by_rank(traces)[0][0].wait_ms is not None) == paired
    assert len(notes) == 1
