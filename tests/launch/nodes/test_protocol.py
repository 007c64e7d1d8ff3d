import socket
import threading

import pytest

from autotune.errors import AutotuneError, UsageError
from autotune.launch import file_transfer
from autotune.launch.local.tree import Placement, reserved_port
from autotune.launch.nodes import rendezvous
from autotune.launch.nodes.messages import Goodbye, Link, Start
from autotune.launch.nodes.serving import serve
from autotune.launch.target import Target


@pytest.fixture
def links():
    with socket.create_server(("127.0.0.1", 0)) as listener:
        pair = Link(socket.create_connection(listener.getsockname())), Link(listener.accept()[0])
    yield pair
    for link in pair:
        link.close()


@pytest.fixture
def endpoint():
    with reserved_port() as port:
        yield f"127.0.0.1:{port}"


def test_a_large_file_arrives_whole_and_only_once(links, tmp_path):
    here, there = tmp_path / "here", tmp_path / "there"
    (here / "traces").mkdir(parents=True)
    there.mkdir()
    content = bytes(range(251)) * (file_transfer.PIECE_BYTES // 100)
    (here / "traces" / "rank-3.json.gz").write_bytes(content)
    outbox = file_transfer.Outbox(here)
    pieces = list(outbox.chunks(file_transfer.EVERYTHING))
    sender = threading.Thread(target=lambda: list(map(links[0].send, pieces)))
    sender.start()
    for _ in pieces:
        assert not (there / "traces" / "rank-3.json.gz").exists()
        file_transfer.deliver(there, links[1].receive())
    sender.join()
    assert (there / "traces" / "rank-3.json.gz").read_bytes() == content
    assert not list(outbox.chunks(file_transfer.EVERYTHING))


@pytest.mark.parametrize(
    "name", ["../train.py", "logs/../../train.py", "recommended.yaml", "status/done-0-of-x"]
)
def test_only_a_jobs_own_files_are_taken(tmp_path, name):
    (tmp_path / "job").mkdir()
    with pytest.raises(ValueError, match="not one of a job's files"):
        file_transfer.deliver(tmp_path / "job", file_transfer.FileChunk(name, b"content"))
    assert list(tmp_path.rglob("*")) == [tmp_path / "job"]


def test_a_received_config_is_checked_before_anything_runs(links, tmp_path):
    (tmp_path / "train.py").write_text("print('ran')")
    target = Target.parse([str(tmp_path / "train.py")], 1, "2", 1, "127.0.0.1")
    links[0].send(Start({"command": "other.py"}, None, None, Placement(2, 1, 1, 2), 1, None))
    with pytest.raises(UsageError, match="unknown key `command`"):
        serve(links[1], target, [])
    answer = links[0].receive()
    assert isinstance(answer, Goodbye)
    assert "unknown key" in answer.reason


def test_without_node_ranks_the_first_at_the_endpoint_leads_and_listens_only_there(endpoint):
    target = Target.parse([__file__], 1, "2", None, endpoint)
    with rendezvous.listen(target) as listener:
        assert listener.getsockname() == target.endpoint
        assert rendezvous.listen(target) is None


def test_nodes_that_never_come_are_missed(endpoint, monkeypatch):
    monkeypatch.setattr(rendezvous, "JOIN_S", 0.1)
    target = Target.parse([__file__], 1, "3", None, endpoint)
    with rendezvous.listen(target) as listener, pytest.raises(AutotuneError, match="only 1 of 3"):
        rendezvous.gather(listener, target, print)
    with pytest.raises(AutotuneError, match="the first node did not answer"):
        rendezvous.connect(target)
