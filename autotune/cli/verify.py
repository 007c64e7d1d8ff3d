"""`autotune verify`"""

import shlex
from typing import Annotated

import typer

from ..errors import UsageError
from . import options
from .nodes import across_nodes
from .output import print_json, progress_bar, say, say_relaunching, stdout


def verify(
    config: options.ConfigFile,
    words: options.Words = None,
    steps: Annotated[
        int,
        typer.Option(
            min=1, metavar="N", help="Updates to compare, or all if the script has fewer."
        ),
    ] = 5,
    output: options.Output = None,
    json: options.Json = False,
    allow_write: options.AllowWrite = None,
    nproc_per_node: options.NprocPerNode = None,
    nnodes: options.Nnodes = None,
    node_rank: options.NodeRank = None,
    rdzv_endpoint: options.RdzvEndpoint = None,
) -> None:
    """Check that a config trains the same model as the script's own settings."""
    from ..config import load_config
    from ..folders import new_folder
    from ..launch.target import Target
    from ..reports import storage
    from ..reports.page import write_page
    from ..reports.terminal import show_verification
    from ..verification import Verifier

    settings = load_config(config)
    target = Target.parse(words or [], nproc_per_node, nnodes, node_rank, rdzv_endpoint)
    with across_nodes(target, allow_write or []):
        folder = new_folder(output, "verify")
        with progress_bar() as show:
            verifier = Verifier(
                target,
                folder / "runs",
                updates=steps,
                allow_write=allow_write or (),
                on_progress=show,
                on_relaunch=say_relaunching,
            )
            verifier.fall_back(settings)
            result = verifier.check(settings)
        storage.write(folder / "verify.json", result)
        write_page(folder, result)
        if result.detail:
            say(f"{result.detail}\n")
        if json:
            print_json(result)
        else:
            run = ["autotune", "run", "--config", str(config), *verifier.target.arguments()]
            show_verification(stdout(), result, folder, shlex.join(run) if result.passed else None)
        if not result.passed:
            raise typer.Exit(UsageError.exit_code if result.outcome == "declined" else 1)
