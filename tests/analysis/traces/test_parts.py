"""A file that several processes read gives what one process gives."""

import gzip
import json
import os

import psutil
import pytest

from autotune.analysis.traces import TraceError, decode, events, read_trace
from autotune.analysis.traces.forking import in_processes
from support.traces import Plan, simulate, write

# The forks run only the reader, whatever threads other tests have left in this process.
pytestmark = pytest.mark.filterwarnings("ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def document(monkeypatch):
    monkeypatch.setattr(decode, "PIECE_BYTES", 1000)
    monkeypatch.setattr(decode, "_PACKED_BYTES", 100)
    monkeypatch.setattr(events, "_PART_BYTES", 100)
    monkeypatch.setattr(events, "_PACKED_PART_BYTES", 100)
    return simulate(Plan(world_size=2, layers=100))[1].document()


@pytest.mark.parametrize("name", ["trace.json", "trace.json.gz"])
@pytest.mark.parametrize("parts", [2, 5])
def test_the_parts_hold_each_event_once(tmp_path, document, name, parts):
    path = write(tmp_path / name, document)
    found = [[] for _ in range(parts)]
    headers = [decode.decode(path, found[part].extend, part, parts) for part in range(parts)]
    assert [event.ts for part in found for event in part] == [
        event["ts"] for event in document["traceEvents"]
    ]
    assert max(map(len, found)) < 2 * min(map(len, found))
    assert headers[-1].distributed.rank == 1


@pytest.mark.parametrize("processes", [2, 5])
def test_the_trace_is_the_same(tmp_path, monkeypatch, document, processes):
    # Each part then meets the threads and the names in another order.
    document["traceEvents"].sort(key=lambda event: event["name"])
    path = write(tmp_path / "trace.json", document)
    alone, read_here = read_trace(path), []

    def noting(path, consume, *part):
        read_here.append(part)
        return decode.decode(path, consume, *part)

    monkeypatch.setattr(events, "decode", noting)
    assert read_trace(path, processes) == alone
    assert read_here == [(0, processes)]


def test_a_cut_inside_an_event_is_found_out(tmp_path, document):
    middle = document["traceEvents"][len(document["traceEvents"]) // 2]
    middle["args"]["looks_like_events"] = [{"name": "a"}] * 2000
    path = write(tmp_path / "trace.json", document)
    with pytest.raises(TraceError):
        decode.decode(path, lambda events: None, 0, 2)
    assert read_trace(path, 2) == read_trace(path)


def test_damage_in_another_part_is_named(tmp_path, document):
    path = tmp_path / "trace.json.gz"
    path.write_bytes(gzip.compress(json.dumps(document).encode())[:-200])
    with pytest.raises(TraceError, match="truncated: the compressed data ends early"):
        read_trace(path, 3)


def test_no_fork_outlives_a_failure():
    def stuck_elsewhere(index):
        return os.read(os.pipe()[0], 1) if index else 1 / 0

    before = set(psutil.Process().children())
    with pytest.raises(ZeroDivisionError):
        in_processes(stuck_elsewhere, 3)
    with pytest.raises(ChildProcessError):
        in_processes(lambda index: index and os._exit(1), 2)
    assert set(psutil.Process().children()) <= before
