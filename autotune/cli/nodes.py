"""What lets a command run on several nodes at once."""

import contextlib
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from ..errors import INTERRUPTED, AutotuneError
from .output import say

if TYPE_CHECKING:
    from ..launch.target import Target


@contextlib.contextmanager
def across_nodes(target: "Target", allow_write: Sequence[Path]) -> Iterator[None]:
    """Put all of a command's work inside this, from making its folder to printing its result.

    Only the first node runs the block, and there each `run_job` runs on every node. The others
    serve those jobs, and then exit with the first node's status. On one node it does nothing.
    """
    if not target.spans_nodes:
        yield
        return
    from ..launch.nodes import rendezvous
    from ..launch.nodes.followers import Cluster
    from ..launch.nodes.messages import Goodbye

    listener = rendezvous.listen(target)
    if listener is None:
        raise typer.Exit(_follow(target, allow_write))
    with listener:
        joined = rendezvous.gather(listener, target, lambda text: say(f"autotune: {text}"))
    cluster, goodbye = Cluster(target.local_ranks, joined), Goodbye(0)
    try:
        with cluster.installed():
            yield
    except typer.Exit as stop:
        goodbye = Goodbye(stop.exit_code)
        raise
    except KeyboardInterrupt:
        goodbye = Goodbye(INTERRUPTED, "it was interrupted")
        raise
    except Exception as error:
        status = error.exit_code if isinstance(error, AutotuneError) else 1
        goodbye = Goodbye(status, str(error).partition("\n")[0])
        raise
    finally:
        for follower in cluster.followers:
            follower.dismiss(goodbye)


def _follow(target: "Target", allow_write: Sequence[Path]) -> int:
    from ..launch.nodes.rendezvous import connect
    from ..launch.nodes.serving import serve

    first = f"the first node ({target.rdzv_endpoint})"
    say(f"autotune: joining {first}")
    goodbye = serve(connect(target), target, allow_write)
    if goodbye.reason:
        say(f"autotune: {first} says: {goodbye.reason}")
    else:
        say(f"autotune: done. The results are on {first}.")
    return goodbye.status if 0 <= goodbye.status < 256 else 1
