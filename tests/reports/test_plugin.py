import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
from werkzeug.test import Client

from autotune.reports.plugin import AutotunePlugin
from autotune.reports.summary import TraceTotals
from support.documents import search_result, store, straggler_summary


def plugin(**flags):
    return AutotunePlugin(SimpleNamespace(flags=SimpleNamespace(**flags)))


def get(plugin, route, **query):
    return Client(plugin.get_plugin_apps()[route]).get(query_string=query, buffered=True)


def names(plugin):
    return {run["name"] for run in get(plugin, "/runs").json}


def test_every_tensorboard_imports_the_plugin_so_it_imports_little(tmp_path):
    code = f"""
import sys, types
from importlib.metadata import entry_points
[entry] = entry_points(group="tensorboard_plugins", name="autotune")
kind = entry.load()
assert "msgspec" not in sys.modules
flags = types.SimpleNamespace(logdir={str(tmp_path)!r})
assert not kind(types.SimpleNamespace(flags=flags)).is_active()
assert not {{"torch", "tensorflow", "plotly", "optuna", "scipy"}} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", code], check=True, cwd=tmp_path)


def test_runs_are_output_folders_and_not_what_is_inside_or_beside_them(tmp_path):
    store(tmp_path / "team/profile", straggler_summary())
    store(tmp_path / "search", search_result())
    store(tmp_path / "search/trials/0", straggler_summary())
    (tmp_path / "other").mkdir()
    (tmp_path / "other/summary.json").write_text('{"loss": 0.1}')
    (tmp_path / "team/loop").symlink_to(tmp_path)
    assert names(plugin(logdir=str(tmp_path))) == {"team/profile", "search"}
    assert names(plugin(logdir=str(tmp_path / "search"))) == {"search"}
    spec = f"a:{tmp_path}/team/profile,b:gs://bucket/runs,gs://bucket/more,{tmp_path}/search"
    assert names(plugin(logdir="", logdir_spec=spec)) == {"a", f"{tmp_path}/search"}


@pytest.mark.parametrize("logdir", ["other", "absent", "s3://bucket/runs", ""])
def test_another_projects_folder_gets_no_tab(tmp_path, monkeypatch, logdir):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "other").mkdir()
    store(tmp_path / "ours", straggler_summary())
    assert not plugin(logdir=logdir).is_active()
    assert plugin(logdir="ours").is_active()


def test_a_damaged_or_vanished_run_is_explained(tmp_path):
    path = store(tmp_path / "run", straggler_summary()) / "summary.json"
    path.write_text(path.read_text()[:900])
    tab = plugin(logdir=str(tmp_path))
    assert f"cannot read {path}" in json.dumps(get(tab, "/views", run="run").json)
    assert "is gone" in get(tab, "/views", run="absent").text


def test_a_search_of_an_earlier_release_opens_and_a_damaged_one_is_listed(tmp_path):
    trial = {"number": 0, "config": {}, "state": "complete", "step_ms": 5.0}
    old = {"schema": 1, "verdict": "Keep it.", "command": [], "world_size": 1, "trials": [trial]}
    old |= {"baseline": {"step_ms": 5.0}, "recommended": {"config": {}, "step_ms": 5.0}}
    for name, text in (("old", json.dumps(old)), ("cut", json.dumps(old)[:60])):
        (tmp_path / name).mkdir()
        (tmp_path / name / "search.json").write_text(text)
    tab = plugin(logdir=str(tmp_path))
    statuses = {run["name"]: run["status"] for run in get(tab, "/runs").json}
    assert statuses == {"old": "finished", "cut": None}
    assert "Keep it." in get(tab, "/views", run="old").text


def test_only_a_runs_own_traces_are_handed_out(tmp_path):
    private = tmp_path / "private.json"
    private.write_text("{}")
    files = ["trace.json", "../private.json", str(private), "link.json"]
    summary = straggler_summary(len(files))
    for rank, file in zip(summary.ranks, files, strict=True):
        rank.trace = TraceTotals(file=file)
    folder = store(tmp_path / "run", summary)
    (folder / "trace.json").write_text("[]")
    (folder / "link.json").symlink_to(private)
    tab = plugin(logdir=str(tmp_path))
    assert get(tab, "/trace", run="run", path="trace.json").text == "[]"
    for file in [*files[1:], "summary.json"]:
        assert get(tab, "/trace", run="run", path=file).status_code == 404
