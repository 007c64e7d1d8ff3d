"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand

from ..errors import UsageError

_RENDEZVOUS = ("--rdzv-backend", "--rdzv-id", "--master-addr", "--master-port")


class TargetCommand(TyperCommand):
    """Our options end where the target begins, and `--` or `-m` stay part of the target."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name
            for option in self.params
            if not getattr(option, "is_flag", True)
            for name in option.opts
        }
        ours: list[str] = []
        rendezvous: dict[str, str] = {}
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("--", "-m"):
            name, equals, _ = args[index].partition("=")
            spelled = name.replace("_", "-")
            length = 2 if not equals and (name in takes_value or spelled in _RENDEZVOUS) else 1
            words, index = args[index : index + length], index + length
            if spelled in _RENDEZVOUS:
                rendezvous[spelled] = words[-1].removeprefix(f"{name}=")
            elif name != "--standalone":
                ours += words
        target = ["--", *args[index:]] if index < len(args) else []
        return super().parse_args(ctx, [*_as_endpoint(rendezvous), *ours, *target])


def _as_endpoint(flags: dict[str, str]) -> list[str]:
    """Say torchrun's other rendezvous flags in our one. A job's id and backend need no saying."""
    backend = flags.get("--rdzv-backend", "c10d")
    if backend not in ("c10d", "static"):
        raise UsageError(f"--rdzv-backend must be c10d or static, not {backend!r}")
    if not flags.keys() & {"--master-addr", "--master-port"}:
        return []
    host, port = flags.get("--master-addr", "127.0.0.1"), flags.get("--master-port", "29500")
    return ["--rdzv-endpoint", f"[{host}]:{port}" if ":" in host else f"{host}:{port}"]


def _launch_option(name: str, metavar: str, help_text: str) -> Any:
    spellings = dict.fromkeys((f"--{name}", f"--{name.replace('-', '_')}"))
    return typer.Option(
        *spellings, metavar=metavar, help=help_text, rich_help_panel="Launching, as in torchrun"
    )


Words = Annotated[
    list[str] | None,
    typer.Argument(
        metavar="TARGET",
        help="`train.py ARGS...`, `-m module ARGS...`, or `-- COMMAND...` for your own launcher.",
    ),
]
NprocPerNode = Annotated[
    str | None, _launch_option("nproc-per-node", "N", "Ranks on this node: a number, or `gpu`.")
]
Nnodes = Annotated[str | None, _launch_option("nnodes", "N", "Nodes in the job.")]
NodeRank = Annotated[int | None, _launch_option("node-rank", "N", "This node's number.")]
RdzvEndpoint = Annotated[
    str | None, _launch_option("rdzv-endpoint", "HOST:PORT", "Where the nodes meet.")
]
Output = Annotated[
    Path | None,
    typer.Option(
        "--output", "-o", metavar="DIR", help="By default, a new folder under autotune-runs/."
    ),
]
Json = Annotated[bool, typer.Option("--json", help="Print the result as JSON, and nothing else.")]
Steps = Annotated[
    int | None, typer.Option(min=1, metavar="N", help="Updates to measure, after warm-up.")
]
Warmup = Annotated[
    int | None,
    typer.Option(
        min=0, metavar="N", help="Updates to skip first. By default, until step times settle."
    ),
]
AllowWrite = Annotated[
    list[Path] | None,
    typer.Option(
        metavar="PATH", help="Let the script really write here. All else goes to a scratch layer."
    ),
]
ConfigFile = Annotated[
    Path, typer.Option("--config", metavar="FILE", help="A config, such as recommended.yaml.")
]
