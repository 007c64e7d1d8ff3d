"""The gain that the last run of a search found, which stands if the next one is cut short."""

import contextlib
from pathlib import Path

from ..reports import storage
from ..reports.search import SCHEMA, SearchResult
from .exploring import Explorer
from .journal import Journal
from .results import RESULT
from .space import MIN_GAIN
from .verdict import has_verdict

_KEY = "answer"


def load(folder: Path, journal: Journal) -> SearchResult | None:
    """The journal keeps it while this run writes its own progress."""
    with contextlib.suppress(ValueError):
        stored = storage.read(folder / RESULT, SearchResult, SCHEMA)
        if has_verdict(stored):
            journal.set(_KEY, stored)
    answer = journal.get(_KEY, SearchResult)
    return answer if answer and (answer.recommended.config or answer.offered) else None


def withdraw_if_void(earlier: SearchResult, explorer: Explorer) -> bool:
    """Return whether one of its configs has failed in this run, or has lost the user's consent."""
    chosen = filter(None, (earlier.recommended, earlier.best_exact, earlier.offered))
    refuted = any(each.config in explorer.refuted for each in chosen)
    void = refuted or bool(explorer.history.consent.missing(earlier.recommended.config))
    if void:
        explorer.journal.set(_KEY, None)
    return void


def keep(result: SearchResult, earlier: SearchResult) -> bool:
    """For a run that was cut short: unless it has found better, it takes the earlier answer."""
    pairs = zip(_speedups(result), _speedups(earlier), strict=True)
    if any(now > MIN_GAIN * before for now, before in pairs):
        return False
    for name in ("verdict", "baseline", "recommended", "best_exact", "offered", "families"):
        setattr(result, name, getattr(earlier, name))
    result.script_faults = max(earlier.script_faults, result.script_faults, key=len)
    result.notes = ["This run was cut short, so the answer is the earlier one.", *earlier.notes]
    return True


def _speedups(result: SearchResult) -> tuple[float, float]:
    """Without the user's further consent, and with it."""
    return result.recommended.speedup or 1, (result.offered or result.recommended).speedup or 1
