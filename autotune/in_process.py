"""A profile taken from inside the script: each rank records alone, and rank 0 gathers the files."""

import contextlib
import itertools
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec

from .advice import without_a_launch
from .errors import AutotuneError
from .folders import check_unused, new_folder
from .launch.file_transfer import FileChunk, Outbox, deliver
from .launch.local.results import read_records, redact_records
from .probes.runtime.ranks import Peers
from .probes.runtime.sources import new_runtime
from .probes.schedule import Window
from .probes.session import Session
from .profiling import save, summarize_records
from .reports.summary import Environment, Summary

_KEPT = ("records", "traces")


class InProcess:
    def __init__(self, window: Window, output: Path | None) -> None:
        check_unused(output)
        self._output = output
        self._scratch = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._runtime = new_runtime()
        self.session = Session(self._runtime, window, self._scratch)

    def conclude(self, config: Mapping[str, Any], together: bool) -> tuple[Path, Summary] | None:
        """None but on rank 0. Unless `together`, the other ranks may never come here."""
        try:
            self.session.finish()
            self._runtime.close()
            return self._gather(config, together)
        finally:
            shutil.rmtree(self._scratch, ignore_errors=True)

    def _gather(self, config: Mapping[str, Any], together: bool) -> tuple[Path, Summary] | None:
        peers = self.session.peers
        if peers is None:
            raise AutotuneError("no step ran inside `with probe.step():`")
        if not peers.leads:
            _send(peers, self._scratch)
            return None
        for rank in range(1, peers.world_size if together and peers.backend else 1):
            _receive(peers, rank, self._scratch)
        environment = Environment(command=list(sys.argv), config=dict(config))
        records = read_records(self._scratch)
        summary = summarize_records(self._scratch, records, environment, dry_run=without_a_launch)
        redact_records(self._scratch)
        folder = new_folder(self._output, "profile")
        for kept in _KEPT:
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(self._scratch / kept, folder / kept)
        save(folder, summary)
        return folder, summary


def _send(peers: Peers, folder: Path) -> None:
    """An empty value ends a rank's chunks."""
    encoded = map(msgspec.json.encode, Outbox(folder).chunks(_KEPT))
    for index, chunk in enumerate(itertools.chain(encoded, [b""])):
        peers.publish(f"{peers.rank}/{index}", chunk.decode())


def _receive(peers: Peers, rank: int, folder: Path) -> None:
    encoded = (peers.receive(f"{rank}/{index}") for index in itertools.count())
    for chunk in itertools.takewhile(bool, encoded):
        deliver(folder, msgspec.json.decode(chunk, type=FileChunk))
