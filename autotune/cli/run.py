"""`autotune run`"""

import typer

from . import options
from .output import say, say_relaunching


def run(
    config: options.ConfigFile,
    words: options.Words = None,
    nproc_per_node: options.NprocPerNode = None,
    nnodes: options.Nnodes = None,
    node_rank: options.NodeRank = None,
    rdzv_endpoint: options.RdzvEndpoint = None,
) -> None:
    """Train for real with a config applied. Nothing is measured, cut short or redirected."""
    from ..config import load_config
    from ..launch.supervisor.real_run import train
    from ..launch.target import Target
    from ..provenance import tuned_on
    from ..reports.redaction import for_terminal
    from ..reports.units import format_config

    settings = load_config(config)
    target = Target.parse(words or [], nproc_per_node, nnodes, node_rank, rdzv_endpoint)
    say(f"autotune: training with {format_config(for_terminal(settings))}")
    raise typer.Exit(train(target, settings, say_relaunching, tuned_on(config)))
