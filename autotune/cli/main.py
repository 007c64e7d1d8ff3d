"""The `autotune` command."""

import errno
import os
import signal
import sys

from ..errors import INTERRUPTED, AutotuneError
from .commands import app
from .output import say


def main() -> None:
    # Being told to stop must clean up after a job just as Ctrl-C does.
    for number in (signal.SIGTERM, signal.SIGHUP):
        if signal.getsignal(number) is signal.SIG_DFL:
            signal.signal(number, signal.default_int_handler)
    try:
        app(prog_name="autotune")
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
