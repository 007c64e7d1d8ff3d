"""Where a command's words go: the result to stdout, and all else to stderr."""

import contextlib
import functools
import sys
from collections.abc import Callable, Iterator
from typing import TYPE_CHECKING

from ..reports import storage
from ..reports.redaction import without_secrets

if TYPE_CHECKING:
    from rich.console import Console

    from ..launch.target import Target
    from ..probes.status import Progress


def stdout() -> "Console":
    from rich.console import Console

    return Console(highlight=False)


def say(message: str) -> None:
    message = without_secrets(message)
    # Script output may hold escape sequences, which must not reach the terminal.
    text = "".join(char if char.isprintable() or char in "\n\t" else "?" for char in message)
    print(text, file=sys.stderr, flush=True)


def say_relaunching(target: "Target") -> None:
    say(
        "autotune: the script expects to be started by torchrun, "
        f"so it is being started again with --nproc-per-node {target.nproc_per_node}"
    )


def warn_of(progress: "Progress") -> None:
    if progress.lacks_optimizer:
        _say_once(
            "autotune: the script runs backward passes, but has stepped no torch.optim optimizer, "
            "so nothing is being measured. If it updates its weights by hand, press Ctrl-C and "
            "use autotune.Probe."
        )


_say_once = functools.cache(say)


def print_json(document: object) -> None:
    print(storage.to_json(document), flush=True)


@contextlib.contextmanager
def progress_bar() -> Iterator[Callable[[str, "Progress"], None]]:
    """Yield a function that shows what is running, and how far it has come."""
    from rich import progress as bars
    from rich.console import Console

    console = Console(stderr=True)
    if not console.is_terminal:
        shown = None

        def announce(title: str, progress: "Progress") -> None:
            nonlocal shown
            if shown != title:
                shown = title
                say(f"{title} ...")
            warn_of(progress)

        yield announce
        return
    columns = (
        bars.SpinnerColumn(),
        bars.TextColumn("{task.description}", markup=False),
        bars.BarColumn(bar_width=24),
        bars.TextColumn("{task.fields[count]}"),
        bars.TimeElapsedColumn(),
    )
    # Few redraws: this process shares its cores with the ranks that are being timed.
    with bars.Progress(*columns, console=console, transient=True, refresh_per_second=4) as bar:
        task = bar.add_task("", total=None, count="")

        def show(title: str, progress: "Progress") -> None:
            count = f"{progress.done}/{progress.total}" if progress.total else progress.done or ""
            bar.tasks[0].total = progress.total
            description = f"{title}: {progress.stage}"
            bar.update(task, description=description, completed=progress.done, count=count)
            warn_of(progress)

        yield show
