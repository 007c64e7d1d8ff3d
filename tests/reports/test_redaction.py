import json
import shlex

import pytest
import yaml
from msgspec.structs import replace

from autotune.config import check_config
from autotune.errors import UsageError
from autotune.launch.target import Target
from autotune.reports import redaction, storage
from autotune.reports.page import write_page
from autotune.reports.recommended import recommended_yaml
from autotune.reports.redaction import for_terminal, redacted, shown_command, without_secrets
from autotune.reports.search import Change, Trial
from autotune.reports.summary import Finding, HotSpot, Setup
from autotune.reports.tensorboard import write_search_events, write_summary_events
from autotune.reports.units import format_config
from autotune.reports.verification import Verification
from support.documents import recommendation, running_search, search_result, straggler_summary


@pytest.fixture(autouse=True)
def no_earlier_job(monkeypatch, tmp_path):
    monkeypatch.setattr(redaction, "_given", {level: set() for level in redaction._given})
    monkeypatch.chdir(tmp_path)


def shared(command):
    summary = straggler_summary()
    summary.environment.command = command
    return json.loads(storage.to_json(summary))["environment"]["command"]


def finding(**fields):
    return Finding(kind="duplicate_data", severity="error", ranks=[0], message="", **fields)


def written(folder):
    return b"".join(path.read_bytes() for path in folder.rglob("*") if path.is_file())


@pytest.mark.parametrize(
    "arguments",
    [
        "--hub-token hunter",
        "--api_key=hunter",
        "wandb.token=hunter",
        "--unheard-of hunter2",
        "--unheard-of 'my hunter is brown'",
        "-p hunter2",
        "hunter2",
        "--keys first hunter",
        "--access-key-id hunter",
        "--webhook-url https://chat.invalid/services/T01/B02/x9hunter7Qa3Zk",
        "--webhook-url https://chat.invalid/hunter-training-alerts",
        "--secret-seed 918273645",
        "--repo https://hunter@git.invalid/x",
        "--db postgresql://me:hunter@db.invalid:5432/x",
        "--db me:hunter@db.invalid",
        "--data 'https://store.invalid/d?X-Amz-Signature=hunter&odd=hunter2'",
        "--data 'pipe:curl -H \"Authorization: Bearer hunter\" https://store.invalid/a.tar'",
        """--options '{"secret": "hunter", "nested": [{"odd": "hunter2"}]}'""",
        """--options "{'password': 'hunter'}" """,
        "'+logger={token: hunter}'",
        "--options 'AccountName=me;AccountKey=hunter=='",
        "-c 'export ODD=hunter2; python train.py --token hunter'",
        """-c 'bash -c "python train.py --odd hunter2"'""",
    ],
)
def test_a_value_that_may_be_secret_is_hidden(arguments):
    shown = shlex.join(shared(["train.py", *shlex.split(arguments)]))
    assert "hunter" not in shown
    assert "<hidden>" in shown
    assert shared(shlex.split(shown)) == shlex.split(shown)


@pytest.mark.parametrize(
    "command",
    [
        "train.py --lr 3e-4 --batch-size 1001 --seed 1337 --amp --compile=False --opt adamw",
        "train.py --max-tokens 100000000 --tokenizer=gpt2-medium --pad-token-id 50256",
        "--nproc-per-node 2 -m project.train --model_name_or_path meta-llama/Llama-3.1-8B",
        "train.py /data/imagenet config/small.yaml --output_dir runs/first model.depth=12",
        "train.py --data s3://bucket/shards/train.tar --dist-url tcp://node1:29500",
        "-m project pretrain --config small.yaml",
        "-- bash -c 'torchrun --nproc-per-node 2 train.py --epochs 3'",
    ],
)
def test_an_ordinary_command_is_shown(command):
    assert shared(shlex.split(command)) == shlex.split(command)


def test_the_terminal_hides_only_what_looks_secret():
    command = "autotune run --config c.yaml train.py --odd Something --token "
    assert shown_command(shlex.split(f"{command} abc")) == f"{command}'<hidden>'"


@pytest.mark.parametrize("build", [straggler_summary, search_result])
def test_a_document_without_secrets_is_unchanged(build):
    assert redacted(build()) == build()


@pytest.mark.parametrize(
    "name", ["HF_TOKEN", "AWS_SECRET_ACCESS_KEY", "PGPASSWORD", "OPENAI_KEY", "GITHUB_TOKEN_2"]
)
def test_the_value_of_a_secret_variable_is_hidden(monkeypatch, name):
    monkeypatch.setenv(name, "s3cr3t-value")
    assert without_secrets("failed with s3cr3t-value.") == "failed with <hidden>."
    assert shared(["train.py", "--model", "s3cr3t-value"])[-1] == "<hidden>"


@pytest.mark.parametrize(
    "error",
    [
        "ValueError: hunter2 was refused",
        "HTTPError: 403 for url: https://store.invalid/d?sig=hunter",
        "OSError: cannot connect with password=hunter",
        "RuntimeError: headers were {'Authorization': 'Bearer hunter'}",
        "ValueError: hf_x9hunter7Qa3ZkLm20PqRs is not valid",
        'Traceback:\n  File "train.py", line 3, in <module>\n    connect("db", "hunter3")',
    ],
)
def test_error_text(error):
    redaction.remember(["train.py", "--odd", "hunter2"], {})
    result = Verification(passed=False, updates=0, verdict=f"It failed: {error}", detail=error)
    assert "hunter" not in storage.to_json(result)
    assert error.partition(":")[0] in redacted(result).detail


@pytest.mark.parametrize(
    "error",
    [
        "RuntimeError: mat1 and mat2 shapes cannot be multiplied (4x2 and 6x6)",
        "KeyError: 'RANK'",
        'RuntimeError: Missing key(s) in state_dict: "encoder.layers.0.self_attn.in_proj_weight"',
        "cannot apply `sharding`: DistributedDataParallel fails in its forward pass: see the log",
    ],
)
def test_an_ordinary_error_is_shown(error):
    result = Verification(passed=False, updates=0, verdict="", detail=error)
    assert redacted(result).detail == error


def test_no_file_of_a_profile_quotes_a_secret(tmp_path):
    line = "train.py:9 post(loss, 'hunter1', pin=771231)  # or hunter2"
    edit = (
        "# At train.py:4, before `for x in Data('hunter3'):`, with `epoch` counting the passes:\n"
        "loader = DataLoader(Data('hunter4', split='train'), options={'auth': 'hunt'})"
    )
    summary = straggler_summary(verdict=f"Slow, mostly at {line}", findings=[finding(edit=edit)])
    summary.ranks[0].other_ms = {line: 5.0}
    summary.hot_spots = [HotSpot(where="train.py:9", code=line[11:], part="other", ms=5.0)]
    summary.notes = ["`post('hunter7')` at train.py:9 takes 5 ms."]
    summary.setup = Setup(flags={"batch_size": 32, "odd": 771231})
    summary.environment.config = {"script_args": {"odd": "hunter5"}, "env": {"NCCL_KEY": "hunter6"}}
    storage.write(tmp_path / "summary.json", summary)
    write_page(tmp_path, summary)
    write_summary_events(tmp_path, summary)
    assert b"hunter" not in written(tmp_path)
    stored = (tmp_path / "summary.json").read_text()
    assert "771231" not in stored
    assert json.loads(stored)["setup"]["flags"] == {"batch_size": 32}
    for secret in ("hunter3", "hunter4", "hunt"):
        edit = edit.replace(secret, "<hidden>")
    assert json.loads(stored)["findings"][0]["edit"] == edit
    assert "Data('hunter4', split='train')" in for_terminal(summary).findings[0].edit


@pytest.mark.parametrize(
    ("comment", "secret"),
    [
        ("(B, nh, T, hs) x (B, nh, hs, T) -> (B, nh, T, T)", None),
        ("shape: [batch_size, seq_len, 3 * n_embd]", None),
        ("[N, 1024,]", None),
        ("(admin, hunter)", "hunter"),
        ("(B, 771231)", "771231"),
        ("(B, x9Qa3Zk)", "x9Qa3Zk"),
        ("(B, T) hunter2", "hunter2"),
        ("pin: (12, 34)", "34"),
    ],
)
def test_a_comment_is_shown_if_it_holds_only_shapes(comment, secret):
    spot = HotSpot(where="train.py:9", code=f"y = q @ k  # {comment}", part="other", ms=5.0)
    shown = redacted(spot).code
    assert secret not in shown if secret else shown == spot.code


def test_a_word_of_the_field_is_hidden_under_a_secret_name():
    assert shared(["train.py", "--password", "pretrain"])[-1] == "<hidden>"


def test_a_verdict_that_quotes_its_config():
    config = {"script_args": {"odd": "huntsman", "tile": 4}}
    result = Verification(passed=True, updates=5, verdict=format_config(config), config=config)
    assert redacted(result).verdict == "script_args: {odd: <hidden>, tile: 4}"


def test_a_search_shows_its_choices_and_recommends_real_values(tmp_path):
    config = {"script_args": {"odd": "FastPath", "data": "https://store.invalid/d?sig=hunter"}}
    flags = config["script_args"]
    change = Change(key="script_args", value=flags, effect="exact", hand_edit=format_config(flags))
    best = recommendation(config=config, changes=[change])
    result = search_result(verdict=format_config(config), recommended=best)
    result.command = ["train.py", "--odd2", "hunter2"]
    result.trials.append(Trial(number=99, config=config, state="complete", step_ms=1.0))
    said = "logged in with password=hunter5"
    result.trials[4] = replace(result.trials[4], detail=said, output=said)
    result.trials[-1].passed_over = format_config(config)
    result.running = running_search(1, phase=f"verifying {format_config(config)}").running
    storage.write(tmp_path / "search.json", result)
    write_page(tmp_path, result)
    write_search_events(tmp_path, result)
    assert b"hunter" not in written(tmp_path)
    assert redacted(result).recommended.config["script_args"]["odd"] == "FastPath"
    text = recommended_yaml(result, best)
    assert check_config(yaml.safe_load(text)) == config
    assert text.count("hunter") == 1


def test_what_is_copied_from_a_report_is_not_run_with_the_mask():
    with pytest.raises(UsageError, match="put the real value"):
        Target.parse(["train.py", "--token=<hidden>"])
    with pytest.raises(UsageError, match="put the real value"):
        check_config({"script_args": {"token": "<hidden>"}})
