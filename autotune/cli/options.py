"""The options that several commands share."""

from pathlib import Path
from typing import Annotated, Any

import typer
from typer.core import TyperCommand


class TargetCommand(TyperCommand):
    """Our options end where the target begins, and `--` or `-m` stay part of the target."""

    def parse_args(self, ctx: Any, args: list[str]) -> list[str]:
        takes_value = {
            name
            for option in self.params
            if not getattr(option, "is_flag", True)
            for name in option.opts
        }
        index = 0
        while index < len(args) and args[index].startswith("-") and args[index] not in ("--", "-m"):
            index += 2 if args[index] in takes_value else 1
        if index >= len(args):
            return super().parse_args(ctx, args)
        return super().parse_args(ctx, [*args[:index], "--", *args[index:]])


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
