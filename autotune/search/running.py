"""A whole search, from its folder to its result."""

import contextlib
import dataclasses
import fcntl
from collections.abc import Iterator
from pathlib import Path

from ..errors import AutotuneError, UsageError
from ..folders import new_folder
from ..launch.target import Target
from ..reports.search import SearchResult
from . import earlier_answer, results
from .budget import Budget, OutOfTime
from .deciding import Decider
from .exploring import Explorer
from .journal import FILE, Journal
from .options import Options
from .progress import Listener, Outlook, Reporter, outlook_of
from .subject import check_unchanged, subject_of
from .trial_runner import TrialRunner
from .verdict import has_verdict


def search_folder(output: Path | None) -> Path:
    """A new folder, or that of an earlier search, which then goes on."""
    return output if output and (output / FILE).is_file() else new_folder(output, "search")


def search(
    target: Target, options: Options, folder: Path, listener: Listener, budget: Budget
) -> SearchResult:
    """After Ctrl-C, the result is marked `interrupted`, if there is one at all."""
    reporter = Reporter(target, folder, listener, budget)
    with _explorer(target, options, folder, reporter, budget) as explorer:
        earlier = earlier_answer.load(folder, explorer.journal)
        try:
            explorer.prepare()
        except BaseException:
            reporter.give_up()
            raise
        decider, interrupted = Decider(explorer), False
        try:
            explorer.measure_noise()
            reporter.follow(explorer)
            with contextlib.suppress(OutOfTime):
                decider.decide()
            explorer.runner.stop()
        except KeyboardInterrupt:
            explorer.runner.stop(at_once=True)
            interrupted = True
        except AutotuneError as error:
            if not (decider.decision.winners or earlier):
                reporter.give_up()
                raise
            decider.decision.notes.append(f"The search ended early, since {error}")
        result = results.final(explorer, decider.decision, interrupted)
        result.estimate_s = budget.estimate_s
        withdrawn = earlier and earlier_answer.withdraw_if_void(earlier, explorer)
        replaced = withdrawn or decider.decision.complete
        kept = earlier and not replaced and earlier_answer.keep(result, earlier)
        results.save_result(folder, result)
        if not kept and (withdrawn or has_verdict(result) or not interrupted):
            results.save_configs(folder, result, explorer.baseline)
        return result


def outlook(
    target: Target, options: Options, folder: Path, listener: Listener, budget: Budget
) -> Outlook:
    """What a search would do. To know that takes one short run of the script as it is."""
    with _explorer(target, options, folder, listener, budget) as explorer:
        explorer.prepare()
        explorer.measure_noise()
        return outlook_of(explorer)


@contextlib.contextmanager
def _explorer(
    target: Target, options: Options, folder: Path, listener: Listener | Reporter, budget: Budget
) -> Iterator[Explorer]:
    with _alone_in(folder):
        journal, subject = Journal(folder), subject_of(target, options, folder)
        if journal.entries():
            check_unchanged(journal.get("subject", dict[str, str]) or {}, subject, folder)
            # A bare script may have turned out to want ranks.
            target = dataclasses.replace(target, nproc_per_node=journal.get("ranks", int))
        else:
            journal.set("subject", subject)
        callbacks = listener.progress, listener.relaunching
        runner = TrialRunner(target, options.allow_write, folder, budget, *callbacks)
        try:
            yield Explorer(runner, journal, options, folder, budget)
        finally:
            runner.stop(at_once=True)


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
