import gzip
import json
import tracemalloc

import pytest

from autotune.analysis.traces import TraceError, decode, read_trace
from support.traces import Plan, simulate, write


@pytest.fixture
def document():
    return simulate(Plan(world_size=2))[1].document()


def names_in(path):
    events = []
    header = decode.decode(path, events.extend)
    return [event.name for event in events], header


@pytest.mark.parametrize("piece_bytes", [7, 300, 5000])
@pytest.mark.parametrize("layout", [{}, {"indent": 2}, {"separators": (",", ":")}])
def test_pieces_lose_no_event(tmp_path, monkeypatch, document, piece_bytes, layout):
    monkeypatch.setattr(decode, "PIECE_BYTES", piece_bytes)
    for event in document["traceEvents"][::5]:
        event["name"] += '}, {"ph": "X"}]'
        event["args"]["looks_like_events"] = [{"name": "a"}, {"name": "b"}]
    # The header may as well follow the events.
    reordered = dict(reversed(document.items()))
    reordered["deviceProperties"] = [{"id": 0}, {"id": 1}, {"id": 2}]
    path = tmp_path / "trace.json"
    path.write_text(json.dumps(reordered, **layout))
    names, header = names_in(path)
    assert names == [event["name"] for event in document["traceEvents"]]
    assert (header.distributed.rank, len(header.devices)) == (1, 3)


def test_compression_is_told_by_content(tmp_path, document):
    packed = write(tmp_path / "trace.json.gz", document).rename(tmp_path / "packed.json")
    assert names_in(packed)[0] == names_in(write(tmp_path / "plain.json", document))[0]


def test_a_bare_list_of_events(tmp_path, document):
    trace = read_trace(write(tmp_path / "trace.json", document["traceEvents"]))
    assert (len(trace.record.steps), trace.ranked) == (4, False)


@pytest.mark.parametrize("flaw", [b'"x": inf', b'"x": ', b'"x": "\xff\xfe"', b'"x": "a\nb"'])
def test_the_invalid_json_that_kineto_writes(tmp_path, monkeypatch, document, flaw):
    monkeypatch.setattr(decode, "PIECE_BYTES", 4000)
    path = tmp_path / "trace.json"
    text = json.dumps(document).encode()
    path.write_bytes(text.replace(b'"correlation"', flaw + b', "correlation"'))
    assert len(names_in(path)[0]) == len(document["traceEvents"])


BAD_FILES = {
    "empty": (lambda text: b"", "empty"),
    "cut": (lambda text: text[: len(text) // 2], "truncated"),
    "cut_header": (lambda text: text[:40], "truncated"),
    "cut_gzip": (lambda text: gzip.compress(text)[:-200], "truncated"),
    "bad_gzip": (lambda text: gzip.compress(text)[:10] + b"\xff" * 99, "cannot be decompressed"),
    "garbled": (lambda text: text.replace(b'"dur"', b"dur", 1), "not valid JSON"),
    "binary": (lambda text: b"PK\x03\x04" + text, "not JSON"),
    "other_json": (lambda text: b'{"learning_rate": 0.1}', "no `traceEvents`"),
    "numbers": (lambda text: b"[1, 2]", "not a torch.profiler trace"),
    "no_events": (lambda text: b'{"traceEvents": []}', "no operator"),
    "browser": (lambda text: b'[{"cat": "v8", "name": "Run", "ts": 1, "dur": 2}]', "no operator"),
    "deep": (lambda text: b'{"traceEvents": [{"x": ' + b"[" * 500_000, "nested deeper"),
    "rank": (lambda text: text.replace(b'"rank": 1', b'"rank": 9'), "rank 9 of 2"),
    "time": (lambda text: text.replace(b'"dur": 10.0', b'"dur": 1e300'), "timestamps"),
}


@pytest.mark.parametrize("case", BAD_FILES)
def test_a_bad_file_is_named_with_its_cause(tmp_path, document, case):
    spoil, cause = BAD_FILES[case]
    path = tmp_path / "bad.json"
    path.write_bytes(spoil(json.dumps(document).encode()))
    with pytest.raises(TraceError, match=cause) as error:
        read_trace(path)
    assert str(path) in str(error.value)


def test_a_file_past_the_size_limit_is_not_read(tmp_path):
    path = tmp_path / "huge.json"
    with path.open("wb") as file:
        file.truncate(decode.MAX_TRACE_BYTES + 1)
    with pytest.raises(TraceError, match="limit of 16 GiB"):
        read_trace(path)


def test_an_event_past_the_limit(tmp_path):
    path = tmp_path / "long.json"
    path.write_bytes(b'{"traceEvents": [{"name": "' + b"a" * (decode.MAX_VALUE_BYTES * 9 // 8))
    with pytest.raises(TraceError, match="limit of 32 MiB"):
        read_trace(path)


def test_a_file_that_expands_without_bound(tmp_path):
    path = tmp_path / "padded.json.gz"
    filler = gzip.compress(b'{"ph": "X"},' + b" " * (8 << 20))
    path.write_bytes(gzip.compress(b'{"traceEvents": [') + filler * 500)
    with pytest.raises(TraceError, match="500 times its size"):
        read_trace(path)


def test_memory_does_not_follow_the_size_of_the_file(tmp_path, document):
    for event in document["traceEvents"]:
        event["args"]["Call stack"] = "train.py(1): main;" * 10_000
        event["args"]["Input Dims"] = [[1]]
    path = write(tmp_path / "trace.json", document)
    tracemalloc.start()
    try:
        read_trace(path)
        peak = tracemalloc.get_traced_memory()[1]
    finally:
        tracemalloc.stop()
    assert peak < path.stat().st_size / 4
