"""`autotune view`."""

from pathlib import Path
from typing import Annotated

import typer


def view(
    folder: Annotated[
        Path, typer.Argument(metavar="DIR", help="One output folder, or a folder of them.")
    ] = Path("autotune-runs"),
    port: Annotated[
        int | None,
        typer.Option(min=0, max=65535, help="By default, the first free one from 6006."),
    ] = None,
    browser: Annotated[bool, typer.Option(help="Open a browser, if there is a display.")] = True,
) -> None:
    """Show the results in TensorBoard, on this machine only."""
    from ..launch.supervisor import viewer

    port = viewer.start(folder, port)
    stop = viewer.stop_request()
    url = viewer.address(port)
    typer.echo(f"TensorBoard is at {url}")
    typer.echo(f"From another machine, first run: {viewer.tunnel_command(port)}")
    typer.echo("Press Ctrl-C to stop.")
    if browser and viewer.has_display():
        viewer.open_browser(url)
    stop.wait()
