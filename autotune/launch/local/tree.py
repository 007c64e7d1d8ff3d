"""Works out the processes that one node starts for a job, and their environment."""

import contextlib
import os
import socket
import sys
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path

from ..plan import BARE_TARGET, LOGGED_VARIABLE, TRAINER_VARIABLE, log_path
from ..target import Target
from .leader import Child, Tree


@dataclass(frozen=True)
class Placement:
    """One node's place in a job whose ranks we start."""

    world_size: int
    first_rank: int = 0
    node: int = 0
    nodes: int = 1


def build_tree(
    target: Target, folder: Path, extra: dict[str, str], placement: Placement, port: int
) -> Tree:
    environment = {**os.environ, **extra}
    environment.pop(LOGGED_VARIABLE, None)
    # Output that is still in a buffer would be missing from the log of a rank that is killed.
    environment.setdefault("PYTHONUNBUFFERED", "1")
    if target.kind == "command":
        child = Child(target.command(), {}, str(log_path(folder, None)), None)
        return Tree([child], environment, os.getcwd(), launcher=True)
    argv = [sys.executable, "-u", *target.python_words()]
    if target.bare:
        child = Child(argv, {TRAINER_VARIABLE: BARE_TARGET}, str(log_path(folder, 0)), None)
        return Tree([child], environment, os.getcwd(), launcher=False)
    children = []
    for local_rank in range(target.local_ranks):
        rank = placement.first_rank + local_rank
        variables = dict.fromkeys(("RANK", "ROLE_RANK", LOGGED_VARIABLE), str(rank))
        variables["LOCAL_RANK"] = str(local_rank)
        children.append(Child(argv, variables, str(log_path(folder, rank)), rank))
    defaults = {"TORCH_NCCL_ASYNC_ERROR_HANDLING": "1"}
    if target.local_ranks > 1:
        defaults["OMP_NUM_THREADS"] = "1"
    environment = {**defaults, **environment, **_as_torchrun(target, placement, port)}
    return Tree(children, environment, os.getcwd(), launcher=False)


def _as_torchrun(target: Target, placement: Placement, port: int) -> dict[str, str]:
    return {
        "WORLD_SIZE": str(placement.world_size),
        "ROLE_WORLD_SIZE": str(placement.world_size),
        "LOCAL_WORLD_SIZE": str(target.local_ranks),
        "GROUP_RANK": str(placement.node),
        "GROUP_WORLD_SIZE": str(placement.nodes),
        "ROLE_NAME": "default",
        "MASTER_ADDR": target.endpoint[0] if target.spans_nodes else "127.0.0.1",
        "MASTER_PORT": str(port),
        "TORCHELASTIC_RUN_ID": f"autotune-{port}",
        "TORCHELASTIC_RESTART_COUNT": "0",
        "TORCHELASTIC_MAX_RESTARTS": "0",
        "TORCHELASTIC_USE_AGENT_STORE": "False",
    }


@contextlib.contextmanager
def reserved_port() -> Iterator[int]:
    """A port for rank 0's store. Nothing listens on it yet."""
    with socket.socket() as holder:
        holder.setsockopt(socket.SOL_SOCKET, socket.SO_REUSEADDR, 1)
        holder.bind(("127.0.0.1", 0))
        port = holder.getsockname()[1]
        # Linux lets the store bind beside us, and meanwhile hands the port to nobody else.
        if sys.platform != "linux":
            holder.close()
        yield port
