"""Two real ranks load the same batches of 8 rows, and either split them or repeat the work."""

import pytest

from autotune.launch.local.results import read_records
from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment
from autotune.search.objective import baseline_window, block_window
from autotune.search.options import Options
from support.knobs import toy_script
from support.records import summary_of

SCRIPT = """
    import numpy, random
    from torch.nn.functional import dropout
    from torch.utils import checkpoint
    rank = torch.distributed.get_rank()
    own = lambda x, dim=0: x.chunk(2, dim)[rank]
    private = numpy.random.default_rng(rank)
    noisy = lambda x: x + torch.from_numpy(private.random(x.shape)).float()

    class Model(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.first, self.second = torch.nn.Linear(4, 2), torch.nn.Linear(2, 2)

        def forward(self, x):
            first, second = self.first, self.second
            return ({inside}).square().mean()

    torch.manual_seed(0)
    loader = torch.utils.data.DataLoader(torch.randn(800, 6, 4), 8)
    model, outside = {wrapped}, torch.nn.Linear(4, 4)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    torch.manual_seed({seed})
    for x in loader:
        for part in {parts}:
            model(part).backward()
        optimizer.step()
"""
PLAIN = {
    "inside": "second(first(x))",
    "parts": "[x]",
    "wrapped": "DDP(Model())",
    "seed": "rank",
}
COMPILED = "DDP(torch.compile(Model(), backend='eager'))"
SAVE_ALL = (
    "lambda: checkpoint.create_selective_checkpoint_contexts("
    "lambda *a, **k: checkpoint.CheckpointPolicy.MUST_SAVE)"
)
SLICES = {
    "rows, then noise": {"parts": "[noisy(own(x))]"},
    "rows after a layer outside DDP": {"parts": "[own(dropout(outside(x)))]"},
    "rows inside, with dropout": {"inside": "second(first(dropout(own(x))))"},
    "the sequence": {"parts": "[own(x, 1)]"},
    "the sequence inside, then dropout": {"inside": "second(dropout(first(own(x, 1))))"},
    "after a layer and shared dropout": {
        "inside": "second(own(dropout(first(x)), 1))",
        "seed": "0",
    },
    "only in the loss": {"inside": "own(second(first(x)), 1)"},
    "under selective checkpointing": {
        "inside": "checkpoint.checkpoint(lambda x: second(first(x[:, 1:])[:, 1:].sin()), own(x), "
        f"use_reentrant=False, context_fn={SAVE_ALL})"
    },
}
REPEATS = {
    "the same slice": {"parts": "[x[:4]]"},
    "dropout in a layer of half the size": {"inside": "second(dropout(first(x)))"},
    "a random crop to half": {"parts": "[x[:, torch.randperm(6)[:3]]]"},
    "noise from random": {"inside": "second(first(x) + random.random())"},
    "noisy latents, smaller than the batch": {"parts": "[noisy(x[:, :1])]"},
    "augmented micro-batches": {"parts": "noisy(x).chunk(2)"},
    "augmented inside, and transposed": {"inside": "second(first(noisy(x).transpose(0, 1)))"},
}


def errors_and_batch(jobs, **changes):
    summary = summary_of(jobs.records(toy_script(jobs, SCRIPT.format(**PLAIN | changes))))
    assert not [note for note in summary.notes if "failed" in note]
    return [e.kind for e in summary.findings if e.severity == "error"], summary.global_batch


@pytest.mark.parametrize("case", SLICES)
def test_ranks_that_each_train_on_a_slice_share_one_batch(jobs, case):
    assert errors_and_batch(jobs, **SLICES[case]) == ([], 8)


@pytest.mark.parametrize("case", REPEATS)
def test_randomness_does_not_hide_duplicates(jobs, case):
    assert errors_and_batch(jobs, **REPEATS[case]) == (["duplicate_data"], 16)


def test_a_search_skips_slices_in_short_blocks_and_keeps_one_global_batch(jobs):
    script = toy_script(jobs, SCRIPT.format(**PLAIN | SLICES["the sequence"]))
    options = Options(warmup=3, steps=3)
    first = read_records(jobs.launch(script, window=baseline_window(options)).folder)
    baseline = summary_of(first)
    trial = read_records(jobs.launch(script, window=block_window(options, baseline, {})).folder)

    assert not [each for each in baseline.findings if each.severity == "error"]
    assert not trial[0].layer_inputs
    assert summary_of(trial).global_batch == baseline.global_batch


@pytest.mark.slow
@pytest.mark.parametrize(
    ("part", "expected"), [("own(x, 1)", ([], 8)), ("dropout(x)", (["duplicate_data"], 16))]
)
def test_a_compiled_model_is_judged_by_its_output(jobs, part, expected):
    assert errors_and_batch(jobs, inside=f"second(first({part}))", wrapped=COMPILED) == expected


@pytest.mark.parametrize(("outside", "inside"), [("own(ids)", "ids"), ("ids", "own(ids)")])
def test_the_tokens_of_a_sliced_sequence_count_once(jobs, outside, inside):
    script = f"""
        own = lambda ids: ids.chunk(2, 1)[torch.distributed.get_rank()]

        class Model(torch.nn.Sequential):
            def forward(self, ids):
                return super().forward({inside})

        torch.manual_seed(0)
        model = DDP(Model(torch.nn.Embedding(9999, 2)))
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for ids in torch.utils.data.DataLoader(torch.randperm(9600).view(-1, 12), 8):
            model({outside}).sum().backward()
            optimizer.step()
    """
    outcome = jobs.launch(toy_script(jobs, script), window=Window(warmup=3, steps=4))
    summary = summarize_folder(outcome.folder, Environment())
    assert summary.global_batch == 8
    assert summary.tokens_per_s == pytest.approx(8 * 12 * 1e3 / summary.step_ms)
