import json
from pathlib import Path

import pytest

from autotune.analysis.summarize import summarize
from autotune.analysis.traces import read_job
from autotune.reports.page import write_page
from autotune.reports.search import Baseline, Recommendation, Trial
from autotune.reports.summary import Environment
from autotune.reports.verification import Verification
from autotune.reports.views import encode, views_of
from support.documents import rank_summary, running_search, search_result, straggler_summary

PUBLIC_TRACES = Path(__file__).parents[3] / "shared" / "traces"


def blocks(document, kind):
    return [
        (view["name"], block)
        for view in json.loads(encode(views_of(document, Path("absent"))))
        for panel in view["panels"]
        for block in panel["blocks"]
        if block["type"] == kind
    ]


def check_axes(document):
    for _, chart in blocks(document, "Chart"):
        for axis in (chart["layout"]["xaxis"], chart["layout"]["yaxis"]):
            if axis.get("type") != "category":
                title = axis["title"]["text"]
                counted = title in ("rank", "trial", "measured step")
                assert counted or "(" in title or axis["ticksuffix"], title


@pytest.mark.parametrize("document", [straggler_summary(), straggler_summary(40), search_result()])
def test_every_axis_has_its_unit(document):
    assert blocks(document, "Chart")
    check_axes(document)


@pytest.mark.parametrize("name", ["allreduce-v100-memory", "ddp-mi300x-rccl", "gloo-cpu"])
def test_every_view_of_a_public_trace_shows_something(name):
    if not (PUBLIC_TRACES / name).is_dir():
        pytest.skip("needs the public traces")
    traces, _ = read_job([PUBLIC_TRACES / name])
    summary = summarize([trace.record for trace in traces.values()], traces, Environment())
    assert all(view.panels for view in views_of(summary, Path("absent")))
    check_axes(summary)


def test_what_was_not_observed_is_explained_and_not_drawn():
    bare = {"memory": None, "collectives": [], "comm_total_ms": None, "series_ms": {}}
    rank = rank_summary(0, budget_ms={"other": 95.0}, **bare)
    summary = straggler_summary(1, ranks=[rank], findings=[], imbalance=None)
    explained = [view for view, _ in blocks(summary, "Empty")]
    assert explained == ["Ranks", "Communication", "Data", "Memory", "Operators"]
    assert blocks(summary, "Chart") == []


def test_a_search_with_no_timed_trial():
    result = search_result(
        baseline=Baseline(step_ms=None),
        recommended=Recommendation(config={}, step_ms=None),
        trials=[Trial(number=0, config={}, state="out_of_memory")],
    )
    assert len(blocks(result, "Empty")) == 2
    assert blocks(result, "Chart") == []


def test_each_change_has_its_own_bar_and_one_that_was_not_measured_says_so():
    result = search_result()
    result.recommended.changes[0].worth = None
    [bars] = next(c["data"] for _, c in blocks(result, "Chart") if c["name"] == "worth")
    assert dict(zip(bars["y"], bars["text"], strict=True)) == {
        "defer_gradient_sync: true": "1.40x",
        "num_workers: 4": "not measured",
    }


def test_a_file_does_not_claim_that_a_search_is_running_or_was_killed():
    [(_, status)] = blocks(running_search(0, silent_s=9999), "Card")
    assert "when this was written" in status["blocks"][0]["head"]["text"]


def test_jitter_does_not_fill_the_heat_maps_scale():
    summary = straggler_summary(4, late=None, findings=[])
    summary.ranks[2].series_ms["forward"][3] += 1
    [heat] = next(c["data"] for _, c in blocks(summary, "Chart") if c["name"] == "lateness")
    assert max(map(max, heat["z"])) == heat["z"][2][3] == 1
    assert heat["zmax"] > 10


def test_a_page_without_charts_leaves_plotly_out(tmp_path):
    page = write_page(tmp_path, Verification(passed=True, updates=5, verdict="The same."))
    assert page.stat().st_size < 100_000
