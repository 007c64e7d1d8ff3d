"""What to run: a script, a module or the user's own launcher, and on how many ranks."""

import dataclasses
import importlib.machinery
import importlib.util
import os
import re
import shlex
import shutil
import subprocess
import sys
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal
from urllib.parse import urlsplit

from ..errors import UsageError
from ..reports.masking import HIDDEN

_DEVICE_WORDS = ("auto", "cpu", "gpu")
_DEFAULT_PORT = 29400


@dataclass(frozen=True)
class Target:
    kind: Literal["script", "module", "command"]
    # The script, module or program, and then its arguments.
    words: tuple[str, ...]
    # As in torchrun. With none of them, a script runs as `python` would run it.
    nproc_per_node: int | None = None
    nnodes: str | None = None
    node_rank: int | None = None
    rdzv_endpoint: str | None = None

    @classmethod
    def parse(
        cls,
        words: Sequence[str],
        nproc_per_node: str | int | None = None,
        nnodes: str | None = None,
        node_rank: int | None = None,
        rdzv_endpoint: str | None = None,
    ) -> "Target":
        """`words` is `train.py ARGS...`, `-m module ARGS...` or `-- COMMAND...`."""
        kind: Literal["script", "module", "command"] = "script"
        if words and words[0] in ("-m", "--"):
            kind, words = "module" if words[0] == "-m" else "command", words[1:]
        if not words:
            raise UsageError("name what to run: train.py, -m package.module or -- COMMAND")
        if any(HIDDEN in word for word in words):
            raise UsageError(f"the command has {HIDDEN} from a report: put the real value there")
        if kind == "command" and words[0].endswith(".py") and not shutil.which(words[0]):
            kind = "script"
        if nnodes is not None and not re.fullmatch(r"[1-9]\d*(:[1-9]\d*)?", nnodes):
            raise UsageError(f"--nnodes must be a positive number or MIN:MAX, not {nnodes!r}")
        ranks = None if nproc_per_node is None else _count(str(nproc_per_node))
        target = cls(kind, tuple(words), ranks, nnodes, node_rank, rdzv_endpoint)
        if kind == "command" and target.launch_flags():
            raise UsageError(
                f"{target.launch_flags()[0]} does not go with `-- COMMAND`, "
                "which starts its own ranks: pass it to that command"
            )
        target._check_nodes()
        target.check_exists()
        return target

    def _check_nodes(self) -> None:
        least, most = self.node_range
        if least > most:
            raise UsageError(f"--nnodes is MIN:MAX, so {self.nnodes} is the wrong way round")
        if self.node_rank is not None and not 0 <= self.node_rank < most:
            raise UsageError(f"--node-rank counts from 0 and must be below --nnodes ({most})")
        if self.spans_nodes and not self.endpoint[0]:
            raise UsageError("several nodes need --rdzv-endpoint HOST:PORT, naming the first")

    def check_exists(self) -> None:
        name = self.words[0]
        if self.kind == "command":
            if not shutil.which(name):
                raise UsageError(f"command not found: {name}")
        elif self.kind == "module":
            if not _module_exists(name.partition(".")[0]):
                raise UsageError(f"no such module: {name}")
        elif not Path(name).is_file():
            hint = f" (to use it as your launcher, write `-- {name}`)" if shutil.which(name) else ""
            raise UsageError(f"no such script: {name}{hint}")

    @property
    def spans_nodes(self) -> bool:
        return self.node_range[1] > 1

    @property
    def node_range(self) -> tuple[int, int]:
        least, _, most = (self.nnodes or "1").partition(":")
        return int(least), int(most or least)

    @property
    def local_ranks(self) -> int:
        return self.nproc_per_node or 1

    @property
    def endpoint(self) -> tuple[str, int]:
        try:
            parts = urlsplit(f"//{self.rdzv_endpoint or ''}")
            return parts.hostname or "", parts.port or _DEFAULT_PORT
        except ValueError:
            problem = f"--rdzv-endpoint must be HOST or HOST:PORT, not {self.rdzv_endpoint!r}"
            raise UsageError(problem) from None

    @property
    def bare(self) -> bool:
        return self.kind != "command" and not self.launch_flags()

    def with_a_rank_per_device(self) -> "Target":
        return dataclasses.replace(self, nproc_per_node=gpu_count() or 2)

    def python_words(self) -> list[str]:
        return ["-m", *self.words] if self.kind == "module" else list(self.words)

    def launch_flags(self) -> list[str]:
        flags = {
            "--nproc-per-node": self.nproc_per_node,
            "--nnodes": self.nnodes,
            "--node-rank": self.node_rank,
            "--rdzv-endpoint": self.rdzv_endpoint,
        }
        return [word for flag, v in flags.items() if v is not None for word in (flag, str(v))]

    def command(self) -> list[str]:
        """The command that runs this without us."""
        if self.kind == "command":
            return list(self.words)
        if self.bare:
            return [sys.executable, *self.python_words()]
        torchrun = [sys.executable, "-m", "torch.distributed.run"]
        if self.node_rank is None or not self.rdzv_endpoint:
            torchrun += ["--rdzv-backend", "c10d"]
        # Without an endpoint torchrun takes a fixed port, which another job may hold.
        if not self.rdzv_endpoint:
            torchrun += ["--rdzv-endpoint", "127.0.0.1:0", "--local-addr", "127.0.0.1"]
        # Without `--`, torchrun reads a script's flag that abbreviates two of its own as its own.
        module = ["-m"] if self.kind == "module" else []
        return [*torchrun, *self.launch_flags(), *module, "--", *self.words]

    def arguments(self) -> list[str]:
        """As they follow an autotune command."""
        return ["--", *self.words] if self.kind == "command" else self.shown()

    def shown(self) -> list[str]:
        return [*self.launch_flags(), *self.python_words()]

    def __str__(self) -> str:
        return shlex.join(self.arguments())


def gpu_count() -> int:
    # In a process of its own: this one must not import torch, nor ever touch CUDA.
    code = "import torch; print(torch.cuda.device_count())"
    result = subprocess.run([sys.executable, "-P", "-c", code], capture_output=True, text=True)
    return int(result.stdout.split()[-1]) if result.returncode == 0 else 0


def _count(value: str) -> int:
    if value.isdigit() and int(value) > 0:
        return int(value)
    if value not in _DEVICE_WORDS:
        raise UsageError(
            f"--nproc-per-node must be a positive number, auto, cpu or gpu, not {value!r}"
        )
    gpus = 0 if value == "cpu" else gpu_count()
    if value == "gpu" and not gpus:
        raise UsageError("--nproc-per-node is gpu, but torch sees no GPU")
    return gpus or os.cpu_count() or 1


def _module_exists(name: str) -> bool:
    if importlib.machinery.PathFinder.find_spec(name, [os.getcwd()]):
        return True
    return name.isidentifier() and importlib.util.find_spec(name) is not None
