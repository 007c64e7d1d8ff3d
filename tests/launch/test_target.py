import pytest

from autotune.errors import UsageError
from autotune.launch.target import Target


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ({"nproc_per_node": "0"}, "--nproc-per-node must be a positive number"),
        ({"nnodes": "two"}, "--nnodes must be a positive number"),
        ({"nnodes": "3:2", "rdzv_endpoint": "node0"}, "wrong way round"),
        ({"nnodes": "2"}, "need --rdzv-endpoint"),
        ({"nnodes": "2", "rdzv_endpoint": "node0:http"}, "HOST or HOST:PORT"),
        ({"nnodes": "2", "node_rank": 2, "rdzv_endpoint": "node0"}, "below --nnodes"),
        ({"node_rank": 1}, "below --nnodes"),
    ],
)
def test_impossible_launch_flags(flags, message):
    with pytest.raises(UsageError, match=message):
        Target.parse([__file__], **flags)


def test_a_launcher_takes_no_launch_flags_of_ours():
    with pytest.raises(UsageError, match="pass it to that command"):
        Target.parse(["--", "sh"], 2)


@pytest.mark.parametrize(
    ("text", "endpoint"),
    [("node0", ("node0", 29400)), ("node0:7", ("node0", 7)), ("[::1]:7", ("::1", 7))],
)
def test_endpoints_read_as_in_torchrun(text, endpoint):
    assert Target.parse([__file__], nnodes="2", rdzv_endpoint=text).endpoint == endpoint


@pytest.mark.parametrize(("node_rank", "backend"), [(None, "c10d"), (1, "static")])
def test_torchrun_understands_a_real_run_on_several_nodes(node_rank, backend):
    from torch.distributed.run import parse_args

    target = Target.parse([__file__, "--n", "3"], 4, "2", node_rank, "node0:7")
    read = parse_args(target.command()[3:])
    assert (read.rdzv_backend, read.rdzv_endpoint, read.nnodes) == (backend, "node0:7", "2")
    assert (read.training_script, read.training_script_args) == (__file__, ["--n", "3"])
