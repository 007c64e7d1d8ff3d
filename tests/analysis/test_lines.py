"""The diagnosis by line, of real ranks. Each fault is most of its step, on any machine."""

import pytest

from autotune.probes.schedule import Window
from autotune.profiling import summarize_folder
from autotune.reports.summary import Environment
from support.jobs import SCRIPTS
from support.records import kinds

SCRIPT = SCRIPTS / "slow_lines.py"
TOKENS, LENGTH, WIDTH, BLOCKS = 8 * 16, 16, 32, 3
# Twice the multiplications of: the convolution, a block's two layers, and its attention.
FORWARD_FLOPS = 2 * TOKENS * (3 * WIDTH**2 + BLOCKS * (4 * WIDTH**2 + 2 * LENGTH * WIDTH))


def line(comment):
    lines = enumerate(SCRIPT.read_text().splitlines(), 1)
    (number,) = (number for number, text in lines if text.endswith(f"# {comment}"))
    return f"{SCRIPT}:{number}"


@pytest.fixture
def profile(jobs):
    def run(faults, ranks=None, steps=8):
        window = Window(warmup=3, steps=steps, sampled_steps=6)
        outcome = jobs.launch(SCRIPT, *faults.split(), window=window, ranks=ranks)
        assert outcome.failure is None, outcome.failure.as_error()
        summary = summarize_folder(outcome.folder, Environment())
        assert not [note for note in summary.notes if "failed" in note]
        return summary

    return run


def finding(summary, kind):
    (found,) = (each for each in summary.findings if each.kind == kind)
    return found


def test_time_goes_to_the_forward_line_and_its_module(profile):
    summary = profile("sleep")

    spots = {(each.where, each.part): each for each in summary.hot_spots[:3]}
    assert spots[line("sleeping forward"), "forward"].module == "blocks.*.attention"
    assert spots[line("sleeping backward"), "backward"].module == "model"
    modules = {each.name: each for each in summary.modules}
    assert modules["blocks.*.attention"].count == BLOCKS
    budget = summary.ranks[0].budget_ms
    assert sum(each.forward_ms for each in summary.modules) == pytest.approx(budget["forward"])
    assert sum(each.backward_ms for each in summary.modules) == pytest.approx(budget["backward"])
    # Its output, and a contiguous copy of its input.
    assert modules["blocks.*.attention.qkv"].activation_bytes == BLOCKS * TOKENS * 4 * WIDTH * 4
    assert summary.flops_per_step == pytest.approx(3 * FORWARD_FLOPS, rel=1e-3)
    assert summary.tokens_per_s == pytest.approx(TOKENS * 1e3 / summary.step_ms)
    assert (summary.padding_share, summary.mfu) == (0, None)
    assert "hot_spot" not in kinds(summary)


def test_recomputation_is_no_model_flops_and_padding_no_tokens(profile):
    summary = profile("recompute padding")

    (again,) = (each for each in summary.hot_spots if each.where == line("going back"))
    assert (again.part, again.module, again.operators > 10 * BLOCKS) == ("backward", None, True)
    assert summary.flops_per_step == pytest.approx(3 * FORWARD_FLOPS, rel=1e-3)
    assert summary.tokens_per_s == pytest.approx(TOKENS / 4 * 1e3 / summary.step_ms)
    assert finding(summary, "padding_waste").evidence["beyond_longest_share"] == 0.75


@pytest.mark.parametrize("faults", ["blur", "blur worker"])
def test_loading_is_split_by_transform(profile, faults):
    summary = profile(faults)

    assert (summary.loading[0].name, summary.loading[0].where) == ("Blur", line("blurring"))
    assert finding(summary, "dataloader_stall").where == [line("blurring")]


@pytest.mark.parametrize(
    ("faults", "kind", "comment"),
    [
        ("python", "hot_spot", "burning"),
        ("tiny", "hot_spot", "looping"),
        ("anomaly", "debug_mode", "debugging"),
        ("stray", "wasted_backward", "judging"),
        ("table", "dense_gradient", "looking up"),
        ("collect", "gc_pause", "collecting"),
        ("fresh worker", "dataloader_stall", "starting again"),
    ],
)
def test_a_finding_names_its_line_and_no_config_where_only_an_edit_helps(
    profile, faults, kind, comment
):
    found = finding(profile(faults, steps=4), kind)
    assert (found.where[0], found.config) == (line(comment), {})


def test_a_network_that_is_built_in_every_step_is_a_hot_spot_and_no_leak(profile):
    summary = profile("rebuild")
    assert finding(summary, "hot_spot").where[0] == line("rebuilding")
    assert "memory_growth" not in kinds(summary)


def test_a_leak_names_the_lines_that_keep_it(profile):
    found = finding(profile("graph hoard", steps=24), "memory_growth")
    assert found.where == [line("summing"), line("metering"), line("hoarding")]
    assert "`total` keeps the graph" in found.advice


def test_a_slowdown_names_what_grows(profile):
    summary = profile("history", steps=24)
    assert finding(summary, "slowdown").where[0] == line("remembering")
    assert "hot_spot" not in kinds(summary)


def test_small_collectives_are_counted_at_their_line_and_are_no_gradient_sync(profile):
    summary = profile("gathers unsynced", ranks=2)

    found = finding(summary, "small_collectives")
    assert (found.where, found.evidence["calls_per_step"]) == ([line("reducing")], 60)
    assert summary.findings[0].kind == "unsynced_ranks"
    assert "communication_bound" not in kinds(summary)


def test_small_collectives_are_known_without_lines_as_in_a_search(jobs):
    window = Window(warmup=3, steps=8, traced_steps=0, thorough=False)
    outcome = jobs.launch(SCRIPT, "gathers", window=window)
    summary = summarize_folder(outcome.folder, Environment())

    found = finding(summary, "small_collectives")
    assert (found.evidence["calls_per_step"], found.evidence["bytes_per_call"]) == (60, 4)
    assert found.where == []


@pytest.mark.parametrize(
    ("seed", "each_step", "errors"),
    [
        ("0", "pass", ["unsynced_ranks"]),
        ("dist.get_rank()", "pass", ["unsynced_ranks"]),
        ("dist.get_rank()", "dist.all_reduce(output.detach())", []),
        ("dist.get_rank()", "pass_on(output.detach(), 1 - dist.get_rank()).wait()", []),
    ],
    ids=["one model twice", "two models", "two parts of a model", "a pipeline"],
)
def test_ranks_with_neither_ddp_nor_a_sampler_are_unsynced(jobs, seed, each_step, errors):
    script = jobs.script(
        f"""
        import torch, torch.distributed as dist

        dist.init_process_group()
        pass_on = dist.irecv if dist.get_rank() else dist.isend
        torch.manual_seed(0)
        loader = torch.utils.data.DataLoader(torch.randn(256, 64), 2)
        torch.manual_seed({seed})
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.SGD(model.parameters())
        for batch in loader:
            output = model(batch)
            {each_step}
            output.sum().backward()
            optimizer.step()
        """
    )
    outcome = jobs.launch(script, window=Window(warmup=3, steps=4, sampled_steps=4))
    summary = summarize_folder(outcome.folder, Environment())
    assert [each.kind for each in summary.findings if each.severity == "error"] == errors
    assert "gloo" in summary.environment.backend


@pytest.mark.parametrize(("faults", "errors"), [("stream", ["duplicate_data"]), ("repeats", [])])
def test_augmented_duplicates_are_an_error_unless_the_sampler_means_them(profile, faults, errors):
    findings = profile(faults, ranks=2, steps=4).findings
    assert [each.kind for each in findings if each.severity == "error"] == errors


def test_ordinary_layers_get_no_false_finding_and_compute_what_they_always_do(jobs):
    script = jobs.script(
        """
        import collections, torch
        from torch import nn
        from torch.nn.utils.rnn import pack_padded_sequence

        class Positions(nn.Embedding):
            def forward(self, shape):
                return super().forward(torch.arange(shape[1]))

        class Model(nn.Module):
            def __init__(self):
                super().__init__()
                self.words, self.positions = nn.Embedding(100_000, 16), Positions(200, 16)
                self.gru = nn.GRU(16, 16, batch_first=True)

            def forward(self, ids):
                x = self.words(ids) + self.positions(ids.shape)
                state = self.gru(pack_padded_sequence(x, [200, 1, 1, 1], batch_first=True))[1][0]
                return torch.mm(torch.eye(4).to_sparse(), state) @ self.words.weight.T

        torch.set_num_threads(1)
        model, buffer = Model(), collections.deque(maxlen=1000)
        frozen = nn.TransformerEncoder(nn.TransformerEncoderLayer(4, 2, batch_first=True), 1).eval()
        optimizer, ids = torch.optim.Adam(model.parameters()), torch.zeros(4, 200).long()
        ids[0] = torch.arange(1, 201)
        while True:
            with torch.no_grad():
                mask = torch.tensor([[False, True]])
                assert not frozen(torch.ones(1, 2, 4), src_key_padding_mask=mask)[0, 1].any()
            model(ids).logsumexp(1).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
            buffer.append(bytes([1]) * 1_000_000)
        """
    )
    outcome = jobs.launch(script, window=Window(warmup=3, steps=12), ranks=None)
    assert outcome.failure is None, outcome.failure.as_error()
    summary = summarize_folder(outcome.folder, Environment())
    assert not {"hot_spot", "padding_waste", "dense_gradient", "memory_growth"} & {*kinds(summary)}
    assert (summary.padding_share > 0.7, summary.flops_per_step) == (True, None)
    assert not [note for note in summary.notes if "failed" in note]


def summary_by_line(jobs, source):
    window = Window(warmup=3, steps=9, sampled_steps=6)
    outcome = jobs.launch(jobs.script(source), window=window, ranks=None)
    assert outcome.failure is None, outcome.failure.as_error()
    return summarize_folder(outcome.folder, Environment())


@pytest.mark.parametrize("workers", [0, 1])
def test_an_evaluation_is_not_among_the_lines_of_a_step(jobs, workers):
    summary = summary_by_line(
        jobs,
        f"""
        import time, torch
        from torch.utils.data import DataLoader

        def load(rows):
            time.sleep(0.02)  # training
            return torch.stack(rows)

        def load_held_out(rows):
            time.sleep(0.1)  # evaluating
            return torch.stack(rows)

        held_out = DataLoader(torch.ones(1, 2), collate_fn=load_held_out, num_workers={workers})
        model, teacher = torch.nn.Linear(2, 1), torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        for step, x in enumerate(DataLoader(torch.ones(99, 2), collate_fn=load)):
            with torch.no_grad():
                target = teacher(x)
            (model(x) - target).backward()
            optimizer.step()
            if step % 3 == 0:
                with torch.no_grad():
                    for x in held_out:
                        model(x)
        """,
    )
    assert summary.hot_spots[0].code.endswith("# training")
    assert not [each for each in summary.hot_spots if each.code.endswith("# evaluating")]
    where = [summary.hot_spots[0].where]
    assert finding(summary, "dataloader_stall").where == where == [summary.loading[0].where]


def test_code_that_is_generated_into_a_temporary_file_is_charged_to_its_caller(jobs):
    summary = summary_by_line(
        jobs,
        """
        import runpy, tempfile, torch

        with tempfile.NamedTemporaryFile("w", suffix=".py", buffering=1) as file:
            file.write("import time\\ndef generated(): time.sleep(0.01)\\n")
            generated = runpy.run_path(file.name)["generated"]
        model = torch.nn.Linear(2, 1)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        while True:
            generated()
            model(torch.ones(2)).backward()
            optimizer.step()
        """,
    )
    assert summary.hot_spots[0].code == "generated()"


TRAINER = """
import time

def log():
    time.sleep(0.01)  # logging

def fit(model, optimizer, batches, callback):
    for batch in batches:
        model(batch).backward()
        optimizer.step()
        log()
        callback()
"""


@pytest.mark.parametrize(
    ("training", "code"),
    [
        ("fit(model, optimizer, batches, list)", "time.sleep(0.01)  # logging"),
        ("fit(model, optimizer, batches, callback)", "time.sleep(0.05)"),
        ("for x in batches: log(); model(x).backward(); optimizer.step()", None),
    ],
    ids=["its line", "the script's callback", "the script's own loop"],
)
def test_under_an_installed_trainer_no_time_goes_to_the_line_that_starts_it(jobs, training, code):
    installed = jobs.project / "site-packages"
    installed.mkdir()
    (installed / "some_trainer.py").write_text(TRAINER)
    summary = summary_by_line(
        jobs,
        f"""
        import sys, time, torch
        sys.path.append("site-packages")
        from some_trainer import fit, log

        def callback():
            time.sleep(0.05)

        model, batches = torch.nn.Linear(2, 1), torch.ones(99, 2)
        optimizer = torch.optim.SGD(model.parameters(), 0.1)
        {training}
        """,
    )
    codes = {each.code for each in summary.hot_spots}
    assert (code in codes and training not in codes) if code else codes == {training}
