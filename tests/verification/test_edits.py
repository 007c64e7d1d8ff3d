"""`verify --record` and `verify --against`, on real ranks."""

import functools
import json
import shutil

import pytest

from autotune.edits import timing
from autotune.edits.against import against
from autotune.edits.recording import record
from autotune.edits.store import FINGERPRINTS, RECORD, read_record, without_absolute_paths
from autotune.errors import AutotuneError, UsageError
from autotune.launch.supervisor.launcher import Launcher
from autotune.launch.target import Target
from autotune.reports.record import Timing
from autotune.verification.runner import Runner
from support.jobs import SCRIPTS

EDITED = SCRIPTS / "verification" / "edited.py"
DEEP = SCRIPTS / "verification" / "deep.py"
SECRET = "sk-9fQ2xLr7Vb3nT8wZ"


def runner(folder, flags, script=EDITED, ranks=None):
    launcher = Launcher(Target.parse([str(script), *flags.split()], ranks), (), print)
    return Runner(launcher, folder / "runs", 120, lambda title, progress: None)


@pytest.fixture(scope="module")
def plain(tmp_path_factory):
    folder = tmp_path_factory.mktemp("record")
    config = {"script_args": {"data": "/home/someone/corpus"}}
    record(runner(folder, f"--api-key {SECRET}"), config, 5)
    return folder


@pytest.fixture
def compare(jobs, monkeypatch):
    monkeypatch.setattr(timing, "LAUNCHES", 1)

    def run(folder, flags="", config=None, **options):
        now = runner(jobs.new_folder(), flags, **options)
        return against(read_record(folder), now, config or {})

    return run


def test_a_record_is_two_small_files_without_secrets_or_absolute_paths(plain):
    assert {path.name for path in plain.iterdir()} == {RECORD, FINGERPRINTS}
    assert (plain / FINGERPRINTS).stat().st_size < 40_000
    text = (plain / RECORD).read_text()
    assert [word for word in (SECRET, '"/', "someone") if word in text] == []
    described = json.loads(text)
    assert (described["schema"], len(described["timing"]["step_ms"])) == (1, 3)
    assert 0 < described["noise_floor"] < 1e-3


def test_paths_are_cut_and_urls_are_not(jobs):
    words = [f"{jobs.project}/a/train.py", "--data=/mnt/me/x", "s3://bucket/x", "a/b"]

    assert without_absolute_paths(words) == ["a/train.py", "--data=.../x", *words[2:]]


def test_renamed_modules_sparse_gradients_and_padding_are_harmless(plain, compare):
    result = compare(plain, "--edit renamed sparse padded")

    assert (result.outcome, result.effect) == ("same", "exact"), result.verdict
    assert {"samples", "checkpoints", "saved state"} <= {check.name for check in result.checks}


def test_samples_that_come_by_another_route_are_known_by_their_gradients(plain, compare):
    result = compare(plain, "--edit no-loader")

    assert result.outcome == "same", result.verdict
    assert "another route" in next(c.detail for c in result.checks if c.name == "samples")


def test_two_ranks_match_one_at_the_same_global_batch(plain, compare):
    result = compare(plain, ranks=2)

    assert (result.outcome, result.world_size) == ("same", 2), result.verdict


@pytest.mark.parametrize(
    ("edits", "kind"),
    [
        ("no-loader shifted", "samples"),
        ("summed renamed", "loss scale"),
        ("faster", "schedule"),
        ("seed", "start"),
    ],
)
def test_a_difference_names_the_update_the_tensor_and_the_kind(plain, compare, edits, kind):
    result = compare(plain, f"--edit {edits}")

    assert result.outcome == "different", result.verdict
    assert (result.difference.update, result.difference.kind) == (1, kind)
    assert result.difference.tensor.startswith(("words.", "layers."))


@pytest.mark.slow
def test_a_later_crash_hides_no_difference_and_is_no_pass(plain, compare, jobs):
    script = jobs.script(f"{EDITED.read_text()}    assert step < 8, 'diverged'\n")

    assert compare(plain, "--edit summed", script=script).outcome == "different"
    assert compare(plain, script=script).outcome == "error"


def test_weights_that_cannot_be_matched_are_no_pass(plain, compare):
    result = compare(plain, "--edit extra-weight")

    assert result.outcome == "inconclusive", result.verdict
    assert "`gain`" in result.verdict


@pytest.mark.slow
def test_a_lossy_config_hides_no_edit(plain, compare, jobs):
    script = jobs.script(EDITED.read_text().replace("else loss)", "else loss * 1.01)"))

    result = compare(plain, config={"precision": "bf16"}, script=script)

    assert (result.outcome, result.difference.kind) == ("different", "loss scale"), result.verdict
    assert "lossy keys as they were" in result.verdict


@pytest.mark.slow
def test_other_dropout_masks_pass_and_other_dropout_does_not(compare, jobs):
    folder = jobs.new_folder()
    record(runner(folder, "--dropout 0.2"), {}, 5)

    result = compare(folder, "--dropout 0.2 --edit moved-dropout")
    assert result.outcome == "inconclusive", result.verdict
    assert "dropout call number 1 " in result.verdict
    result = compare(folder, "--dropout 0.2 --edit padded", ranks=2)
    assert (result.outcome, result.effect) == ("same", "resampled"), result.verdict
    assert compare(folder, "--dropout 0.2 --edit one-dropout").outcome == "inconclusive"
    compiled = "model = network = Classifier()\nmodel.compile(backend='eager')"
    script = jobs.script(EDITED.read_text().replace("model = network = Classifier()", compiled))
    result = compare(folder, "--dropout 0.3", script=script)
    assert "dropout is 0.3, where the reference's is 0.2" in result.verdict


@pytest.mark.slow
def test_a_moved_script_keeps_its_draws_and_a_rare_optimizer_is_waited_for(compare, jobs):
    source = """
        import torch
        from torch.nn import Linear, functional
        torch.manual_seed(0)
        generator, critic = Linear(4, 4), Linear(4, 1)
        rare, often = (torch.optim.SGD(each.parameters(), lr=0.1) for each in (generator, critic))
        for step in range(1, 18):
            fake = functional.dropout(generator(torch.randn(8, 4)), 0.5)
            critic.zero_grad(), generator.zero_grad()
            critic(fake).tanh().mean().backward()
            often.step()
            if step % 8 == 0:
                rare.step()
    """
    folder = jobs.new_folder()
    record(runner(folder, "", jobs.script(source)), {}, 5)
    masks = "functional.dropout(generator(torch.randn(8, 4)).T.contiguous(), 0.5).T"
    moved = "\n\n" + source.replace("functional.dropout(generator(torch.randn(8, 4)), 0.5)", masks)

    result = compare(folder, script=jobs.script(moved, "moved.py"))
    assert (result.outcome, result.effect) == ("same", "resampled"), result.verdict
    result = compare(folder, script=jobs.script(source.replace("(fake)", "(fake.detach())")))
    assert (result.outcome, result.difference.update) == ("different", 9), result.verdict
    reseeded = moved.replace("often.step()", "often.step(), torch.manual_seed(0)")
    assert "are duplicates" in compare(folder, script=jobs.script(reseeded)).verdict


def test_a_script_whose_weights_are_not_finite_is_not_recorded(jobs):
    folder = jobs.new_folder()

    with pytest.raises(AutotuneError, match="not finite, at update 3"):
        record(runner(folder, "--edit nan"), {}, 5)

    assert [path.name for path in folder.iterdir()] == ["runs"]


@pytest.mark.parametrize(
    ("name", "change", "says"),
    [
        (RECORD, lambda text: text.replace(b'"schema": 1', b'"schema": 2'), "has schema 2"),
        (FINGERPRINTS, lambda content: content[:-9], "is damaged"),
    ],
)
def test_a_record_that_cannot_be_trusted_is_refused(plain, tmp_path, name, change, says):
    copy = shutil.copytree(plain, tmp_path / "copy")
    (copy / name).write_bytes(change((copy / name).read_bytes()))

    with pytest.raises(UsageError, match=says):
        read_record(copy)


def test_launches_that_agree_still_leave_room_for_the_machines_drift():
    def said(before, after, cpus=None):
        timings = Timing(step_ms=before), Timing(step_ms=after, cpus=cpus)
        return timing.describe_speedup(timing.speedup(*timings), *timings)

    assert said([11.0] * 3, [10.0] * 3).startswith("No change")
    assert said([20.0] * 3, [10.0] * 3).startswith("It is faster")
    assert said([20.0] * 3, [5.0, 10.0, 20.0]).startswith("No change")
    assert "other hardware" in said([10.0] * 3, [20.0] * 3, cpus=8)


@pytest.fixture(scope="module")
def deep(tmp_path_factory):
    @functools.cache
    def recorded(flags=""):
        folder = tmp_path_factory.mktemp("record")
        record(runner(folder, flags, DEEP), {}, 5)
        return folder

    return recorded


@pytest.mark.slow
@pytest.mark.parametrize(
    ("recorded", "edit", "kind"),
    [
        ("", "--channels-last", None),
        ("", "--fault stale-gradient", "model or loss"),
        ("", "--activation LeakyReLU", "model or loss"),
        ("", "--autocast", "precision"),
        ("--autocast", "--autocast --channels-last", None),
        ("--autocast", "--autocast --scale 1.01", "loss scale"),
        ("--autocast", "", "precision"),
    ],
)
def test_a_net_that_amplifies_rounding_is_recorded_and_hides_no_edit(
    deep, compare, recorded, edit, kind
):
    result = compare(deep(recorded), edit, script=DEEP)

    assert result.outcome == ("different" if kind else "same"), result.verdict
    assert (result.difference and result.difference.kind) == kind
    assert result.speedup is not None


@pytest.mark.slow
def test_float32_hides_no_edit_that_only_spoils_the_script_s_own_rounding(deep, compare):
    folder = deep("--autocast --depth 4")
    result = compare(folder, "--autocast --depth 4 --fault offset-input", script=DEEP)

    assert read_record(folder).record.steadying.float32
    assert result.outcome == "different", result.verdict
    assert "TF32 off" not in result.verdict


@pytest.mark.slow
@pytest.mark.parametrize("when", ["early", "late"])
def test_an_edit_is_not_blamed_for_what_smoothing_does_to_it(deep, compare, when):
    result = compare(deep(), f"--channels-last --torchscript {when}", script=DEEP)

    assert result.outcome == "inconclusive", result.verdict
    assert "smoothed" in result.verdict
