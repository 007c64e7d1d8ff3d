import io
import re
import shlex
from pathlib import Path

import pytest
from msgspec.structs import replace
from rich.color import Color
from rich.console import Console

from autotune.reports.outline import Line
from autotune.reports.palette import PALETTE
from autotune.reports.search import DeclinedValue, Trial
from autotune.reports.search_outline import search_outline
from autotune.reports.summary import PARTS, HotSpot, TraceTotals
from autotune.reports.terminal import show_search, show_summary
from support.documents import (
    MARKUP,
    eventful_search,
    explained_summary,
    rank_summary,
    recommendation,
    search_result,
    straggler_summary,
)


def screen(document, width=80, next_command=None, color=None):
    console = Console(
        file=io.StringIO(), width=width, color_system=color, no_color=False, legacy_windows=False
    )
    show = show_search if hasattr(document, "trials") else show_summary
    show(console, document, Path("runs/first"), next_command)
    return console.file.getvalue()


def words(document):
    return " ".join(screen(document).split())


def bars(text):
    return dict(re.findall(r"^  rank (\d+) +(\S+)$", text, re.MULTILINE))


@pytest.mark.parametrize("width", [80, 120])
@pytest.mark.parametrize("document", [straggler_summary(), search_result()])
def test_it_fits_the_screen_and_opens_with_the_verdict(document, width):
    lines = screen(document, width).splitlines()
    assert lines[0] == document.verdict
    assert sum(document.verdict in line for line in lines) == 1
    assert max(map(len, lines)) <= width
    assert len(lines) <= 42
    assert all(line == line.rstrip() for line in lines)


def test_the_next_command_is_one_line():
    command = "autotune run --config " + "long/" * 40 + "recommended.yaml train.py 'a  [b]'"
    lines = screen(straggler_summary(), next_command=command).splitlines()
    assert lines[-2:] == ["Saved in runs/first", f"Next: {command}"]


def test_a_fault_of_the_script_stands_before_the_next_command_and_on_a_page_by_the_verdict():
    result = search_result(script_faults=["The script fails by itself."])
    lines = screen(result, next_command="autotune run train.py").splitlines()
    assert lines[-5:-3] == ["Mend first", "  The script fails by itself."]
    assert sum("fails by itself" in line for line in lines) == 1
    assert Line("The script fails by itself.", "warning") in search_outline(result)[0].blocks


def test_a_summary_shows_the_findings_and_each_rank():
    summary = straggler_summary()
    second = replace(summary.findings[0], kind="gc_pause", message="Collections stall.", config={})
    text = words(replace(summary, findings=[*summary.findings, second]))
    for fact in (
        "straggler on rank 1, costs 48.0 ms a step fix Load in worker processes",
        "config num_workers: 4, persistent_workers: true gain 2.02x predicted with this config",
        "Collections stall.",
        "if the cause is removed",
        "1 95.0 48.5 14.0 24.0 3.0 4.0 0 1.5",
        "0 55.0 ms 52.0 ms 0.5 ms 45.0 MiB",
        "activations 12.0 MiB",
        "rank 1 is late in 100% of the steps",
        "2 evaluations of 120 ms on rank 0",
        "all_reduce default 2 8.0 MiB",
    ):
        assert fact in text


def test_lines_loading_tokens_and_flops_take_a_few_lines():
    summary = explained_summary(findings=straggler_summary().findings)
    summary.hot_spots += [
        HotSpot(where=f"more.py:{n}", code="", part="gc", ms=2) for n in range(50)
    ]
    text = words(summary)
    for fact in (
        "41,200 tokens/s, not counting 53% padding.",
        "1.2 GFLOP a step on each rank, MFU 31% of 0.04 TFLOP/s.",
        "Hot spots (rank 1, per step)",
        "30.1 data data.py:31 image =",
        "30.0 forward+backward model.py:88",
        "3.0 optimizer transformers/trainer.py:2611",
        "Loading a batch: RandomResizedCrop 62% (data.py:31), decoding 30%, other 8%.",
    ):
        assert fact in text
    assert len(screen(summary).splitlines()) <= len(screen(straggler_summary()).splitlines()) + 16
    assert "--peak-tflops" in words(replace(summary, mfu=None))
    assert "Loading a batch" not in words(replace(summary, findings=[], ranks=summary.ranks[:1]))


def test_what_was_checked_stands_under_a_verdict_without_findings():
    summary = straggler_summary(verdict="Healthy.", checked=["No save was seen."])
    assert "No save" not in words(summary)
    assert words(replace(summary, findings=[])).startswith("Healthy. No save was seen.")


def test_a_watched_run_gives_its_wall_time_and_when_a_finding_began():
    summary = straggler_summary(wall_s={"start-up": 25.0, "training": 75.0, "saving": 0.0})
    summary.findings[0].step = 1200
    assert "100 s, of which start-up 25.0 s (25%) and training 75.0 s (75%)." in words(summary)
    assert "first seen at update 1,200" in words(summary)


def test_the_commands_that_prove_an_edit_are_said_once_and_never_wrapped():
    summary = explained_summary()
    summary.environment.command = ["--nproc-per-node", "2", "train.py", "a b", "--token", "abc"]
    target = "autotune-runs/before-edit --nproc-per-node 2 train.py 'a b' --token '<hidden>'"
    text = screen(summary)
    assert re.findall("autotune verify.*", text) == [
        f"autotune verify --record -o {target}",
        f"autotune verify --against {target}",
    ]
    assert text.index("data.py:50") < text.index("autotune verify") < text.index("gc_pause")
    summary.findings[1].severity = "error"
    summary.findings[2].config = {"align_gc": True}
    assert "autotune verify" not in screen(summary)


def test_the_combined_config_keeps_the_first_value_and_no_sharding():
    summary = explained_summary()
    summary.findings[1].config = {"num_workers": 2, "sharding": "zero3"}
    combined = "Together config num_workers: 4, persistent_workers: true, align_gc: true Hot spots"
    assert combined in words(summary)
    assert "Together" not in words(replace(summary, findings=summary.findings[:2]))


def test_a_large_other_is_explained_by_the_hot_spots():
    rank = rank_summary(0, budget_ms={"forward": 45.0, "other": 50.0})
    spot = HotSpot(where="train.py:40", code="log(loss)", part="other", ms=49.0)
    text = words(straggler_summary(ranks=[rank], hot_spots=[spot]))
    assert '"other" on rank 0: 49.0 ms in train.py:40.' in text


def test_bars_are_to_scale_without_colour():
    drawn = bars(screen(straggler_summary()))
    assert len(drawn["0"]) == len(drawn["1"])
    assert drawn["0"].count("W") / len(drawn["0"]) == pytest.approx(48 / 95, abs=0.02)
    assert drawn["1"].count("D") / len(drawn["1"]) == pytest.approx(48.5 / 95, abs=0.02)


def test_bars_take_their_colours_from_the_palette():
    assert len({PALETTE[part].color for part in PARTS}) == len(PARTS)
    code = ";".join(Color.parse(PALETTE["comm_wait"].color).get_ansi_codes())
    assert f"\x1b[{code}m▇▇▇" in screen(straggler_summary(), color="truecolor")


def test_all_nine_parts_of_a_long_step_fit_80_columns():
    rank = rank_summary(0, step_ms=11106.0, budget_ms=dict.fromkeys(PARTS, 1234.0))
    assert "0 11106" + " 1234" * 9 in words(straggler_summary(ranks=[rank]))


def test_many_ranks_shrink_to_the_telling_ones():
    summary = straggler_summary(512, late=300)
    summary.ranks[77].memory.peak_bytes *= 2
    text = screen(summary)
    assert {"77", "300"} < bars(text).keys()
    assert len(bars(text)) <= 6
    assert "of 512 ranks" in text


def test_what_was_not_observed_is_not_zero():
    budget = dict.fromkeys(PARTS) | {"forward": 95.0}
    blind = {"comm_total_ms": None, "memory": None, "collectives": []}
    ranks = [
        rank_summary(0, budget_ms=budget, **blind),
        rank_summary(1, budget_ms=budget | {"data": 0.0}, **blind),
    ]
    text = words(straggler_summary(ranks=ranks, imbalance=None))
    assert "rank step data forward 0 95.0 n/a 95.0 1 95.0 0 95.0 n/a: not observed" in text
    assert "Not observed: backward, optimizer, transfer, wait, saving, gc and other." in text
    assert "0 n/a n/a n/a n/a" in text
    assert "Imbalance: not observed" in text


@pytest.mark.parametrize("large", [False, True])
def test_details_appear_only_when_they_matter(large):
    ms = 30.0 if large else 1.0
    rank = rank_summary(
        0,
        budget_ms={"forward": 95 - 2 * ms, "comm_transfer": ms, "other": ms},
        other_ms={"train.py:40": ms},
        trace=TraceTotals(device_idle_share=ms / 100),
    )
    text = words(straggler_summary(ranks=[rank]))
    assert [fact in text for fact in ("train.py:40", "ran nothing", "all_reduce")] == [large] * 3


def test_a_search_shows_changes_trials_and_what_was_declined():
    text = words(search_result())
    for fact in (
        "num_workers: 4 effect resampled",
        "worth 2.90x",
        "by hand DataLoader(..., num_workers=4) warning Each worker",
        "4.00x (95% interval 3.80x to 4.10x)",
        "verification passed on 5 updates",
        "1 123 ms 1.0 MiB recommended",
        "#5 rejected: its gradients differ",
        "sharding: zero2, zero3 why the script saves on rank 0 alone",
    ):
        assert fact in text
    assert text.index("123 ms") < text.index("100 ms"), "a rejected trial must not lead"


def test_lossy_is_said_first_and_the_exact_alternative_offered():
    lossy = recommendation(config={"precision": "bf16"}, effect="lossy", changes=[])
    result = search_result(recommended=lossy, best_exact=recommendation(speedup=3.1))
    assert "lossy" in screen(result).splitlines()[0]
    assert "num_workers: 4, defer_gradient_sync: true speed-up 3.10x" in words(result)


def test_a_search_without_a_winner_claims_no_gain():
    text = words(search_result(recommended=recommendation(config={}), interrupted=True))
    assert "speed-up" not in text
    assert "interrupted" in text


def test_a_faster_trial_and_a_failed_one_say_why():
    result = eventful_search()
    text = words(result)
    assert f"#6 timed faster, but not recommended: {result.trials[6].passed_over}" in text
    assert f"#4 failed: {result.trials[4].reason} log runs/first/{result.trials[4].log}" in text


def test_a_long_search_keeps_its_baseline_in_the_table():
    more = [
        Trial(number=n, config={"bucket_cap_mb": n}, state="complete", step_ms=n)
        for n in range(6, 50)
    ]
    text = words(search_result(trials=search_result().trials + more))
    assert "baseline" in text
    assert "40 more in search.json" in text


def test_text_from_a_script_stays_text():
    summary = straggler_summary(verdict=MARKUP, notes=[MARKUP])
    summary.findings[0].advice = MARKUP
    summary.ranks[0].collectives[0].name = MARKUP
    result = search_result(declined=[DeclinedValue(key="env", value=MARKUP, reason=MARKUP)])
    result.trials[4].reason = MARKUP
    for document, places in ((summary, 5), (result, 4)):
        text = screen(document, width=400, next_command=shlex.quote(MARKUP))
        assert text.count("[bold]a[/x] :smile: <b>b</b>") == places
        assert "\x1b" not in text
        assert "\r" not in text
