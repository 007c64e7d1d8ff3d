import pytest

from autotune.errors import UsageError
from autotune.search.options import parse_accumulation_args, parse_knobs, parse_size, parse_tune


@pytest.mark.parametrize(
    ("text", "size"),
    [("70GiB", 70 << 30), ("70 gb", 70 * 10**9), ("1.5G", 3 << 29), ("500000000", 5 * 10**8)],
)
def test_sizes(text, size):
    assert parse_size(text) == size


def test_tune_tells_config_keys_from_the_scripts_flags():
    tuned = parse_tune(["num-workers=2, 4,2", "--tile-size=8,auto"])
    assert tuned == {"num_workers": [2, 4], "tile-size": [8, "auto"]}


@pytest.mark.parametrize(
    ("parse", "text", "message"),
    [
        *((parse_size, text, "such as 70GiB") for text in ("70", "lots", "-1GiB", "0GiB")),
        (parse_knobs, "precision,workers", "Did you mean `num_workers`"),
        (parse_knobs, ",", "must name config keys"),
        (parse_tune, ["tile"], "NAME=A,B,C"),
        (parse_tune, ["precision=int4"], "`precision` must be one of"),
        (parse_tune, ["tile=1", "tile=2"], "twice"),
        (parse_accumulation_args, "batch", "its accumulation flag"),
    ],
)
def test_a_bad_option_is_explained(parse, text, message):
    with pytest.raises(UsageError, match=message):
        parse(text)


def test_on_and_off_reach_a_scripts_flag_as_they_were_typed():
    tuned = parse_tune(["flash=on,off", "fast=true", "pin_memory=on"])
    assert tuned == {"flash": ["on", "off"], "fast": [True], "pin_memory": [True]}
