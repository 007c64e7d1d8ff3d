"""Trading flags that count over all ranks, or that argparse does not parse, on real ranks."""

import json
import shlex

import pytest

from autotune.analysis.summarize import summarize
from autotune.knobs import KNOBS
from autotune.knobs.by_hand import by_hand
from autotune.reports.summary import Environment
from autotune.verification import Verifier
from support.jobs import SCRIPTS
from support.knobs import CLASSIFIER, declined, reports, toy_script

SAMPLED = SCRIPTS / "flags" / "sampled.py"
MERGED = {"accumulation_steps": 1, "accumulation_args": ["batch_size", "accumulate/2"]}


def merged_by_search(jobs, *words):
    baseline = summarize(jobs.records(*words), {}, Environment())
    knob = KNOBS["accumulation_steps"]
    config = {knob.key: knob.candidates(baseline)[0]}
    knob.normalise(config, baseline)
    return config, by_hand(config, baseline=baseline)


def printed_flags(text):
    (line,) = (line for line in text.splitlines() if "command line: " in line)
    return shlex.split(line.partition("command line: ")[2])


def test_flags_in_a_config_file_are_found_and_the_printed_ones_do_the_same(jobs):
    settings = jobs.script(json.dumps({"batch_size": 3, "accumulate": 4}), "small.json")
    words = SAMPLED, settings, "--steps=12"
    config, text = merged_by_search(jobs, *words)
    assert config == MERGED
    assert printed_flags(text) == ["--batch_size=6", "--accumulate=2"]
    expected = [{"rows": 6, "passes": 1}] * 2
    assert reports(jobs, *words, config=config) == expected
    assert reports(jobs, *words, *printed_flags(text)) == expected


@pytest.mark.slow
def test_the_printed_flags_are_argparses_options(jobs):
    config, text = merged_by_search(jobs, CLASSIFIER, "--steps=12")
    assert printed_flags(text) == ["--batch-size", "16", "--gradient_accumulation_steps", "1"]
    assert reports(jobs, CLASSIFIER, *printed_flags(text)) == reports(
        jobs, CLASSIFIER, config=config
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    ("words", "ranks", "rows"),
    [([], 2, 8), (["--batch_size=5"], 2, 20), (["--batch_size=1", "--accumulate=6"], 3, 2)],
)
def test_a_config_keeps_the_global_batch_of_the_job_that_it_runs(jobs, words, ranks, rows):
    seen = reports(jobs, SAMPLED, "--steps=2", *words, config=MERGED, ranks=ranks)
    assert seen == [{"rows": rows, "passes": 1}] * ranks


def test_a_loop_that_draws_its_samples_is_verified_exactly(jobs):
    target = jobs.target(SAMPLED, "--batch_size=2", "--accumulate=8", "--loss_scale=1")
    verifier = Verifier(target, jobs.new_folder())

    result = verifier.check(MERGED)
    assert result.passed, result.verdict
    assert "match to rounding" in result.verdict
    scaled = verifier.check(MERGED | {"script_args": {"loss_scale": 2}})
    assert "the gradient is 2 times the reference's" in scaled.verdict
    larger = verifier.check({"script_args": {"batch_size": 3}})
    assert "the global batch is 24, where the reference has 16" in larger.verdict


@pytest.mark.slow
def test_a_flag_is_not_taken_to_count_over_ranks_unless_the_config_says_so(jobs):
    config = {"accumulation_steps": 2, "accumulation_args": ["batch_size", "accumulate"]}
    assert "write `accumulate/N`" in declined(jobs, SAMPLED, config=config)


def with_rows(jobs, rows):
    return toy_script(
        jobs,
        f"""
        import sys
        flags = {{k: int(v) for k, v in (word.split("=") for word in sys.argv[1:])}}
        model = DDP(toy.Network())
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for _ in range(flags["accumulate"]):
            model(points := torch.ones({rows}, toy.FEATURES)).mean().backward()
        optimizer.step()
        toy.report(rows=len(points))
        """,
    )


@pytest.mark.parametrize("flag", ["batch/2", pytest.param("batch", marks=pytest.mark.slow)])
def test_a_batch_flag_may_count_all_ranks_but_must_take_effect(jobs, flag):
    words = "batch=6", "accumulate=4"
    config = {"accumulation_steps": 1, "accumulation_args": [flag, "accumulate"]}
    shared = with_rows(jobs, 'flags["batch"] // 2')
    assert reports(jobs, shared, *words, config=config) == [{"rows": 12}] * 2
    assert "do not have the size" in declined(jobs, with_rows(jobs, 3), *words, config=config)


@pytest.mark.parametrize(
    ("flags", "steps", "values"),
    [
        (["batch", "accumulate"], 1, (48, 1)),
        (["batch", "accumulate"], 2, (24, 2)),
        (["batch", "accumulate/2"], 1, (24, 2)),
        (["batch/2", "accumulate"], 4, (12, 4)),
    ],
)
def test_without_a_baseline_the_printed_function_gives_the_values(flags, steps, values):
    text, edits = by_hand({"accumulation_steps": steps, "accumulation_args": flags}), {}
    exec(text, edits)
    assert edits["micro_batches"](6, 8) == values
    assert "% 1 " not in text
    if values[1] > 1:
        with pytest.raises(AssertionError, match="global batch"):
            edits["micro_batches"](3, 3)
