"""How nodes find each other at the rendezvous endpoint, and which of them leads."""

import errno
import ipaddress
import select
import socket
import time
from collections.abc import Callable

from ...errors import AutotuneError, UsageError
from ..target import Target
from .messages import PROTOCOL, Goodbye, Hello, Link

# Both as in torchrun: how long nodes wait for each other, and for more than the least number.
JOIN_S, _LAST_CALL_S = 600.0, 30.0
_RETRY_S = 0.2


def listen(target: Target) -> socket.socket | None:
    """None unless this node leads: it is node 0 or, with no --node-rank, first at the endpoint."""
    if target.node_rank:
        return None
    host, port = target.endpoint
    try:
        family, *_, address = _resolve(host, port)
        # Debian resolves a machine's own name to loopback, where no other node could reach it.
        if ipaddress.ip_address(address[0]).is_loopback and not _names_loopback(host):
            family, address = socket.AF_INET, ("", port)
        try:
            return socket.create_server(address, family=family, backlog=socket.SOMAXCONN)
        except OSError as error:
            if target.node_rank is None or error.errno != errno.EADDRNOTAVAIL:
                raise
            # The others reach node 0 by an address that is not its own, as behind NAT.
            return socket.create_server(("", port), family=family, backlog=socket.SOMAXCONN)
    except OSError as error:
        if target.node_rank is None and error.errno in (errno.EADDRINUSE, errno.EADDRNOTAVAIL):
            return None
        raise UsageError(f"cannot listen at {host}:{port}: {error.strerror}") from None


def gather(
    listener: socket.socket, target: Target, say: Callable[[str], object]
) -> list[tuple[Link, Hello]]:
    """Wait for the other nodes, and return them in the order of their ranks."""
    least, most = target.node_range
    joined: dict[Link, Hello] = {}
    unnamed: list[Link] = []
    deadline = time.monotonic() + JOIN_S
    say(f"waiting at {target.rdzv_endpoint} until {most} nodes have joined")
    try:
        while len(joined) + 1 < most and (left_s := deadline - time.monotonic()) > 0:
            if len(joined) + 1 >= least:
                deadline = min(deadline, time.monotonic() + _LAST_CALL_S)
            waiting: list[Link | socket.socket] = [listener, *unnamed, *joined]
            for ready in select.select(waiting, [], [], min(left_s, _LAST_CALL_S))[0]:
                if isinstance(ready, socket.socket):
                    unnamed.append(Link(ready.accept()[0]))
                elif len(joined) + 1 < most:
                    _greet(ready, target, unnamed, joined, say)
        if len(joined) + 1 < least:
            hosts = ", ".join([socket.gethostname(), *(hello.host for hello in joined.values())])
            raise AutotuneError(
                f"only {len(joined) + 1} of {least} nodes joined within {JOIN_S:g} s ({hosts}): "
                "run the same command on each node"
            )
    except BaseException as error:
        for link in joined:
            link.close(Goodbye(1, str(error) or "it was interrupted"))
        raise
    finally:
        for link in unnamed:
            link.close()
    return sorted(joined.items(), key=lambda pair: (pair[1].node_rank or 0, pair[1].host))


def connect(target: Target) -> Link:
    host, port = target.endpoint
    deadline = time.monotonic() + JOIN_S
    while True:
        try:
            link = Link(socket.create_connection((host, port), timeout=10))
            nnodes, ranks = target.nnodes or "", target.local_ranks
            link.send(Hello(PROTOCOL, socket.gethostname(), nnodes, target.node_rank, ranks))
            return link
        except OSError as error:
            if time.monotonic() > deadline:
                raise AutotuneError(
                    f"the first node did not answer at {host}:{port} within {JOIN_S:g} s ({error})"
                ) from None
        time.sleep(_RETRY_S)


def _greet(
    link: Link,
    target: Target,
    unnamed: list[Link],
    joined: dict[Link, Hello],
    say: Callable[[str], object],
) -> None:
    """Whatever else connects, such as a health check, is dropped, and the wait goes on."""
    try:
        link.read()
        if not link.inbox:
            return
        hello = link.inbox.popleft()
    except OSError:
        hello = None
    if link in unnamed:
        unnamed.remove(link)
    if joined.pop(link, None) or not isinstance(hello, Hello):
        link.close()
    elif objection := _objection(hello, target, list(joined.values())):
        say(f"turned away {hello.host}: {objection}")
        link.close(Goodbye(UsageError.exit_code, f"it turned this node away: {objection}"))
    else:
        joined[link] = hello


def _objection(hello: Hello, target: Target, joined: list[Hello]) -> str | None:
    if hello.protocol != PROTOCOL or hello.ranks < 1:
        return "the nodes run different versions of autotune"
    if hello.nnodes != target.nnodes:
        return f"--nnodes is {hello.nnodes} on one node and {target.nnodes} on the first"
    if hello.node_rank is not None and hello.node_rank in [each.node_rank for each in joined]:
        return f"two nodes have --node-rank {hello.node_rank}"
    return None


def _resolve(host: str, port: int) -> tuple[socket.AddressFamily, tuple[str, int]]:
    found = socket.getaddrinfo(host, port, type=socket.SOCK_STREAM)
    family, *_, address = min(found, key=lambda entry: entry[0] != socket.AF_INET)
    return family, (str(address[0]), port)


def _names_loopback(host: str) -> bool:
    return host in ("localhost", "::1") or host.startswith("127.")
