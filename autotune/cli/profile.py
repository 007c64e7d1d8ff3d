"""`autotune profile`"""

import shlex
from pathlib import Path
from typing import Annotated

import typer

from . import options
from .nodes import across_nodes
from .output import print_json, progress_bar, say_relaunching, stdout


def profile(
    words: options.Words = None,
    nproc_per_node: options.NprocPerNode = None,
    nnodes: options.Nnodes = None,
    node_rank: options.NodeRank = None,
    rdzv_endpoint: options.RdzvEndpoint = None,
    steps: options.Steps = None,
    warmup: options.Warmup = None,
    config: Annotated[
        Path | None, typer.Option(metavar="FILE", help="Measure with this config applied.")
    ] = None,
    peak_tflops: Annotated[
        float | None,
        typer.Option(metavar="N", min=0, help="One device's dense peak, for MFU."),
    ] = None,
    allow_write: options.AllowWrite = None,
    output: options.Output = None,
    json: options.Json = False,
) -> None:
    """Measure a few steps of a training script, and say what holds it up."""
    from .. import last_profile, profiling
    from ..config import load_config
    from ..folders import RUNS, new_folder
    from ..knobs.common.values import on_cuda
    from ..launch.target import Target
    from ..probes.schedule import Window
    from ..reports.terminal import show_summary

    settings = load_config(config) if config else {}
    target = Target.parse(words or [], nproc_per_node, nnodes, node_rank, rdzv_endpoint)
    with across_nodes(target, allow_write or []):
        folder = new_folder(output, "profile")
        with progress_bar() as show:
            target, summary = profiling.profile(
                target,
                folder,
                Window(warmup=warmup, steps=steps),
                settings,
                say_relaunching,
                allow_write=allow_write or [],
                on_progress=show,
                peak_tflops=peak_tflops,
            )
    remembered = last_profile.remember(target, allow_write or [])
    if json:
        print_json(summary)
        return
    # On a GPU, precision, layout and compiling mostly gain even where nothing is wrong.
    if config or not (on_cuda(summary) or any(finding.config for finding in summary.findings)):
        following = ["view"] if folder.parent == RUNS else ["view", str(folder)]
    else:
        following = ["search"] if remembered else ["search", *summary.environment.command]
    show_summary(stdout(), summary, folder, shlex.join(["autotune", *following]))
