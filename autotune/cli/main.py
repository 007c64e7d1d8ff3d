"""The `autotune` command."""

import errno
import os
import signal
import sys

from ..errors import INTERRUPTED, AutotuneError
from .analyzing import analyze_traces, plain_paths
from .output import say


def main() -> None:
    # Being told to stop must clean up after a job just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        _run(sys.argv[1:])
    except AutotuneError as error:
        say(f"autotune: {error}")
        sys.exit(error.exit_code)
    except BrokenPipeError:
        # Whoever read our output has had enough. Flushing it at exit must not fail again.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(AutotuneError.exit_code)
    except OSError as error:
        if error.errno not in (errno.ENOSPC, errno.EDQUOT):
            raise
        where = error.filename or "the results"
        say(f"autotune: cannot write {where}: the disk is full. Free some space, or use --output.")
        sys.exit(AutotuneError.exit_code)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)


def _run(words: list[str]) -> None:
    if paths := plain_paths(words):
        analyze_traces(paths, None, "--json" in words)
    else:
        from .commands import app

        app(prog_name="autotune")
