"""The `autotune` command. Each subcommand imports what it needs only when it runs."""

import errno
import signal
import sys

import typer

from ..errors import INTERRUPTED, AutotuneError
from ..redaction import without_secrets
from .analyze import analyze
from .compare import compare
from .options import TargetCommand
from .output import say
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


def main() -> None:
    # Being told to stop must clean up after a job just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="autotune")
    except AutotuneError as error:
        say(without_secrets(f"autotune: {error}"))
        sys.exit(error.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = error.filename or "the results"
        say(f"autotune: cannot write {where}: the disk is full. Free some space, or use --output.")
        sys.exit(AutotuneError.exit_code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
