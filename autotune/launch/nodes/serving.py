"""A node that does not lead: it runs its own command line whenever the lead starts a job."""

import itertools
import select
import shutil
import tempfile
from collections.abc import Sequence
from pathlib import Path

from ...config import check_config
from ...errors import AutotuneError
from ...probes import status
from .. import file_transfer
from ..local import failures
from ..local.processes import Processes
from ..local.results import redacting_logs
from ..local.tree import build_tree
from ..plan import OWN_LAUNCH, SALVAGE, Plan, log_path
from ..scratch import Scratch
from ..target import Target
from .messages import Ended, Failed, Goodbye, Link, Salvage, Start

_RELAY_S = 0.2


class _Dismissed(Exception):
    def __init__(self, goodbye: Goodbye) -> None:
        self.goodbye = goodbye


def serve(link: Link, target: Target, allow_write: Sequence[Path]) -> Goodbye:
    """Return the lead's last word."""
    farewell = None
    try:
        with tempfile.TemporaryDirectory(prefix="autotune-") as root:
            for number in itertools.count():
                start = _next_job(link)
                folder = Path(root).resolve() / f"job-{number}"
                _run(link, start, target, folder, allow_write)
                shutil.rmtree(folder)
        raise AssertionError
    except _Dismissed as dismissed:
        return dismissed.goodbye
    except (ConnectionError, TimeoutError) as error:
        raise AutotuneError(f"lost the first node ({target.rdzv_endpoint}): {error}") from None
    except BaseException as error:
        farewell = Goodbye(1, str(error) or "it was interrupted")
        raise
    finally:
        link.close(farewell)


def _next_job(link: Link) -> Start:
    # What else comes between two jobs was meant for the one that has just ended.
    while not isinstance(message := link.receive(), Start):
        if isinstance(message, Goodbye):
            raise _Dismissed(message)
    return message


def _run(
    link: Link,
    start: Start,
    target: Target,
    folder: Path,
    allow_write: Sequence[Path],
) -> None:
    plan = Plan(check_config(start.config), str(folder), start.window, True, start.fingerprint)
    plan.live = start.live and check_config(start.live)
    log_path(folder, None).parent.mkdir(parents=True)
    status.mark(folder, OWN_LAUNCH)
    outbox = file_transfer.Outbox(folder)
    with Scratch([*allow_write, folder]) as scratch:
        extra = {**plan.environment(), **scratch.environment()}
        tree = build_tree(target, folder, extra, start.placement, start.port)
        with redacting_logs(folder, target.words, plan), Processes(tree) as processes:
            _relay(link, processes, outbox, folder)
        advice = failures.blame_on_layer(folder, scratch) if processes.failed else None
        report = scratch.report()
    # Only now, so that no large file shares the network with steps that are being timed.
    for chunk in outbox.chunks(file_transfer.EVERYTHING):
        link.send(chunk)
    link.send(Ended(report.notes, report.kernel_enforced, advice))


def _relay(link: Link, processes: Processes, outbox: file_transfer.Outbox, folder: Path) -> None:
    """Pass on how the job is doing, until it has ended or the lead wants it to."""
    told = False
    sources: list[Link | Processes] = [link, processes]
    while not processes.ended:
        while link.inbox:
            message = link.inbox.popleft()
            if isinstance(message, Goodbye):
                raise _Dismissed(message)
            if not isinstance(message, Salvage):
                return
            status.mark(folder, SALVAGE)
        for source in select.select(sources, [], [], _RELAY_S)[0]:
            source.read()
        for chunk in outbox.chunks(file_transfer.STATUS):
            link.send(chunk)
        if processes.failed and not told:
            told = True
            link.send(Failed(processes.failed))
