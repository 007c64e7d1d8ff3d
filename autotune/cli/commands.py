"""The subcommands. Each imports what it needs only when it runs."""

import typer

from .analyze import analyze
from .compare import compare
from .options import TargetCommand
from .profile import profile
from .run import run
from .search import search
from .verify import verify
from .view import view

app = typer.Typer(
    help="Find out why PyTorch training is slow, and make it faster, with no edit to the script.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode="markdown",
    context_settings={"help_option_names": ["-h", "--help"]},
)
for command in (
    profile,
    search,
    verify,
    run,
):
    app.command(cls=TargetCommand)(command)
for other in (
    analyze,
    compare,
    view,
):
    app.command()(other)
