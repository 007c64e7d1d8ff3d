"""The other nodes, as the lead sees them."""

import contextlib
import select
from collections.abc import Iterator, Sequence
from contextvars import ContextVar
from pathlib import Path

from ...errors import AutotuneError
from ..file_transfer import FileChunk, deliver
from ..local.processes import Exit
from ..local.tree import Placement
from ..plan import Plan
from .messages import Ended, Failed, Goodbye, Hello, Link, Message, Salvage, Start, Stop

# How long a node may be silent once it has been told to end its job.
_TO_END_S = 60.0
_current: ContextVar["Cluster"] = ContextVar("cluster")


class Follower:
    """One other node. The public fields tell of its part in the latest job."""

    def __init__(self, link: Link, host: str, placement: Placement) -> None:
        self._link, self._host, self._placement = link, host, placement
        self._folder = Path()
        # Why it is gone for good.
        self.lost: str | None = None
        self.failed: Exit | None = None
        self.ended = True
        self.notes: list[str] = []
        self.kernel_enforced = True
        self.advice: str | None = None

    def fileno(self) -> int:
        return self._link.fileno()

    def start(self, plan: Plan, port: int) -> None:
        assert plan.folder is not None
        self._folder, self.failed, self.ended, self.notes = Path(plan.folder), None, False, []
        self.advice = None
        start = Start(plan.config, plan.window, plan.fingerprint, self._placement, port, plan.live)
        self._send(start)

    def salvage(self) -> None:
        self._send(Salvage())

    def stop(self) -> None:
        self._send(Stop())

    def read(self) -> None:
        try:
            self._link.read()
        except OSError as error:
            self.lose(str(error))
        while self._link.inbox and not self.lost:
            match self._link.inbox.popleft():
                case FileChunk() as chunk:
                    try:
                        deliver(self._folder, chunk, self._placement.node)
                    except ValueError as error:
                        self.lose(str(error))
                case Failed(exit=failed):
                    self.failed = failed
                case Ended(notes=notes, kernel_enforced=enforced, advice=advice):
                    self.advice = advice
                    self.ended, self.notes, self.kernel_enforced = True, notes, enforced
                case Goodbye(reason=reason):
                    self.lose(reason)

    def lose(self, reason: str) -> None:
        self.lost = self.lost or f"lost node {self._placement.node} ({self._host}): {reason}"
        self.ended = True

    def dismiss(self, goodbye: Goodbye) -> None:
        self._link.close(goodbye)

    def _send(self, message: Message) -> None:
        if not self.ended:
            try:
                self._link.send(message)
            except OSError as error:
                self.lose(str(error))


class Cluster:
    def __init__(self, own_ranks: int, joined: Sequence[tuple[Link, Hello]]) -> None:
        sizes = [own_ranks, *(hello.ranks for _, hello in joined)]
        self.placement, *others = (
            Placement(sum(sizes), sum(sizes[:node]), node, len(sizes)) for node in range(len(sizes))
        )
        self.followers = [
            Follower(link, hello.host, placement)
            for (link, hello), placement in zip(joined, others, strict=True)
        ]

    @property
    def lost(self) -> str | None:
        return next((follower.lost for follower in self.followers if follower.lost), None)

    @contextlib.contextmanager
    def installed(self) -> Iterator[None]:
        """Inside this, `run_job` runs a target that spans nodes on all of them."""
        token = _current.set(self)
        try:
            yield
        finally:
            _current.reset(token)

    @contextlib.contextmanager
    def running(self, plan: Plan, port: int) -> Iterator[None]:
        """Afterwards the other nodes' processes are gone, and their files are in the folder."""
        if self.lost:
            raise AutotuneError(self.lost)
        try:
            for follower in self.followers:
                follower.start(plan, port)
            yield
        finally:
            for follower in self.followers:
                follower.stop()
            while running := [follower for follower in self.followers if not follower.ended]:
                ready = select.select(running, [], [], _TO_END_S)[0]
                for follower in ready:
                    follower.read()
                for follower in [] if ready else running:
                    follower.lose(f"it did not end its ranks within {_TO_END_S:g} s")


def current_cluster() -> Cluster:
    cluster = _current.get(None)
    assert cluster is not None, "a job that spans nodes must run inside `across_nodes`"
    return cluster
