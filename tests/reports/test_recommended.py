import yaml

from autotune.reports.recommended import recommended_yaml
from autotune.reports.search import Change
from support.documents import MARKUP, recommendation, search_result


def test_it_holds_the_config_and_the_evidence():
    chosen = recommendation()
    text = recommended_yaml(search_result(), chosen)
    assert yaml.safe_load(text) == {"schema": 1, **chosen.config}
    head, workers, sync = text.split("\n\n")
    assert "4.00x (95% interval 3.80x to 4.10x)" in head
    assert "passed on 5 updates" in head
    for fact in ("resampled", "2.90x", "DataLoader(..., num_workers=4)", "warning: Each worker"):
        assert fact in workers
    assert "no_sync" in sync
    assert "lossy" not in text


def test_an_empty_config_is_valid_and_claims_no_gain():
    text = recommended_yaml(search_result(), recommendation(config={}, changes=[]))
    assert yaml.safe_load(text) == {"schema": 1}
    assert "speed-up" not in text


def test_lossy_is_said_before_the_gain():
    text = recommended_yaml(search_result(), recommendation(effect="lossy"))
    assert text.index("lossy") < text.index("speed-up")


def test_no_text_leaves_its_comment():
    breaks = MARKUP + "\nnum_workers: 9\ra: 1\x85b: 2\u2028c: 3\x00\udcff"
    config = {"env": {"A": "1", "B": "no"}, "script_args": {"name": "x\ny: z"}}
    change = Change(key="env", value=config["env"], effect="exact", hand_edit=breaks)
    text = recommended_yaml(
        search_result(command=["-c", breaks], tuned_on=breaks),
        recommendation(config=config, changes=[change]),
    )
    assert yaml.safe_load(text.encode()) == {"schema": 1, **config}


def test_it_ends_with_the_hardware_even_if_the_command_names_it():
    tuned_on = "# Tuned on: 8 x NVIDIA H100-SXM5-80GB" + " and more" * 12
    result = search_result(command=["train.py", "--odd", "H100-SXM5-80GB"], tuned_on=tuned_on)
    text = recommended_yaml(result, result.recommended)
    assert text.endswith(f"\n\n{tuned_on}\n")
    assert "--odd '<hidden>'" in text
