"""A whole search, from its folder to its result."""

import contextlib
import dataclasses
import fcntl
import time
from collections.abc import Iterator
from pathlib import Path

from ..errors import UsageError
from ..folders import new_folder
from ..launch.target import Target
from ..reports.search import SearchResult
from . import results
from .deciding import decide
from .exploring import Explorer, Listener, Outlook
from .journal import FILE, Journal
from .options import Options
from .subject import check_unchanged, subject_of
from .trial_runner import TrialRunner


def search_folder(output: Path | None) -> Path:
    """A new folder, or that of an earlier search, which then goes on."""
    return output if output and (output / FILE).is_file() else new_folder(output, "search")


def search(target: Target, options: Options, folder: Path, listener: Listener) -> SearchResult:
    """After Ctrl-C, the result is marked `interrupted`, if there is one at all."""
    began = time.monotonic()
    with _explorer(target, options, folder, listener) as explorer:
        listener.planned(explorer.prepare())

        def report() -> SearchResult:
            result = results.so_far(explorer, time.monotonic() - began)
            results.save_progress(folder, result)
            listener.updated(result, explorer.seconds_left())
            return result

        try:
            report()
            for _ in explorer.explore():
                report()
            decision = decide(explorer, folder / "confirmation")
        except KeyboardInterrupt:
            result = results.so_far(explorer, time.monotonic() - began)
            result.interrupted = True
            results.save_result(folder, result)
            return result
        result = results.final(explorer, decision, time.monotonic() - began)
        results.save_final(folder, result, explorer.baseline)
        return result


def outlook(target: Target, options: Options, folder: Path, listener: Listener) -> Outlook:
    """What a search would do. To know that takes one short run of the script as it is."""
    with _explorer(target, options, folder, listener) as explorer:
        return explorer.prepare()


@contextlib.contextmanager
def _explorer(
    target: Target, options: Options, folder: Path, listener: Listener
) -> Iterator[Explorer]:
    with _alone_in(folder):
        journal, subject = Journal(folder), subject_of(target, options, folder)
        if journal.entries():
            check_unchanged(journal.get("subject", dict[str, str]) or {}, subject, folder)
            # A bare script may have turned out to want ranks.
            target = dataclasses.replace(target, nproc_per_node=journal.get("ranks", int))
        else:
            journal.set("subject", subject)
        runner = TrialRunner(target, options.allow_write, listener.progress, listener.relaunching)
        try:
            yield Explorer(runner, journal, options, folder, listener)
        finally:
            runner.go_cold()


@contextlib.contextmanager
def _alone_in(folder: Path) -> Iterator[None]:
    with (folder / FILE).open("ab") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            raise UsageError(f"another search is running in {folder}") from None
        except OSError:
            pass  # Some network file systems have no locks.
        else:
            # Optuna's own lock, if a search was killed while it held that.
            (folder / f"{FILE}.lock").unlink(missing_ok=True)
        yield
