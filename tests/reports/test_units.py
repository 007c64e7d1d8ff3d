import pytest

from autotune.reports.units import format_bytes, format_config, format_ms, format_ranks


@pytest.mark.parametrize(
    ("ms", "text"),
    [
        (None, "not observed"),
        (0, "0 ms"),
        (0.004, "<0.1 ms"),
        (93.64, "93.6 ms"),
        (99.99, "100 ms"),
        (4880.3, "4880 ms"),
        (48_000, "48.0 s"),
        (600_000, "10.0 min"),
    ],
)
def test_times(ms, text):
    assert format_ms(ms) == text


@pytest.mark.parametrize(
    ("size", "text"),
    [
        (None, "not observed"),
        (0, "0 B"),
        (1536, "1.5 KiB"),
        (2**20 - 1, "1.0 MiB"),
        (70 * 2**30, "70.0 GiB"),
        (3 * 2**40, "3.0 TiB"),
    ],
)
def test_sizes(size, text):
    assert format_bytes(size) == text


@pytest.mark.parametrize(
    ("ranks", "text"),
    [
        ([1], "rank 1"),
        ([1, 0, 1], "ranks 0 and 1"),
        ([7, 0, 1, 2, 3], "ranks 0-3 and 7"),
        ([0, 2, 4, 5, 6], "ranks 0, 2 and 4-6"),
    ],
)
def test_ranks(ranks, text):
    assert format_ranks(ranks) == text


def test_configs_are_spelled_as_in_the_file():
    config = {"pin_memory": True, "env": {"A": "1"}, "accumulation_args": ["b", "c"]}
    assert format_config(config) == "pin_memory: true, env: {A: 1}, accumulation_args: [b, c]"
    assert format_config({}) == "the script's own settings"
