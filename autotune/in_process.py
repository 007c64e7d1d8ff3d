"""A profile taken from inside the script: each rank records alone, and rank 0 gathers the files."""

import base64
import contextlib
import shutil
import sys
import tempfile
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from .errors import AutotuneError
from .folders import check_unused, new_folder
from .launch.results import read_records
from .probes.records import record_path
from .probes.runtime.events import Runtime
from .probes.runtime.ranks import Peers
from .probes.schedule import Window
from .probes.session import Session
from .profiling import save, summarize_records
from .redaction import redacted
from .reports.summary import Environment, Summary

# A TCPStore refuses a value over 8 MiB.
_CHUNK_BYTES = 4 << 20


class InProcess:
    def __init__(self, window: Window, output: Path | None) -> None:
        check_unused(output)
        self._output = output
        self._scratch = Path(tempfile.mkdtemp(prefix="autotune-"))
        self._runtime = Runtime()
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
            for name, path in _files(self._scratch, peers.rank).items():
                _send(peers, name, path.read_bytes() if path.exists() else b"")
            return None
        for rank in range(1, peers.world_size if together and peers.backend else 1):
            for name, path in _files(self._scratch, rank).items():
                if content := _receive(peers, name):
                    path.parent.mkdir(exist_ok=True)
                    path.write_bytes(content)
        environment = Environment(command=redacted(sys.argv), config=dict(config))
        summary = summarize_records(self._scratch, read_records(self._scratch), environment)
        folder = new_folder(self._output, "profile")
        for kept in ("records", "traces"):
            with contextlib.suppress(FileNotFoundError):
                shutil.copytree(self._scratch / kept, folder / kept)
        save(folder, summary)
        return folder, summary


def _files(folder: Path, rank: int) -> dict[str, Path]:
    trace = folder / "traces" / f"rank-{rank}.json.gz"
    return {f"record-{rank}": record_path(folder, rank), f"trace-{rank}": trace}


def _send(peers: Peers, name: str, content: bytes) -> None:
    starts = range(0, len(content), _CHUNK_BYTES)
    for index, start in enumerate(starts):
        chunk = content[start : start + _CHUNK_BYTES]
        peers.publish(f"{name}/{index}", base64.b64encode(chunk).decode())
    peers.publish(name, str(len(starts)))


def _receive(peers: Peers, name: str) -> bytes:
    chunks = range(int(peers.receive(name)))
    return b"".join(base64.b64decode(peers.receive(f"{name}/{index}")) for index in chunks)
