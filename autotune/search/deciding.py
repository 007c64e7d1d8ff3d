"""Chooses what to recommend: only what is verified, and confirmed by fresh runs."""

from dataclasses import dataclass, field
from pathlib import Path

from .. import knobs
from ..errors import AutotuneError
from ..reports.units import format_config, format_speedup
from .confirming import (
    EARNS_ITS_LOSS,
    EARNS_ITS_PLACE,
    Confirmer,
    Finalist,
    Unusable,
    margin_over,
    wins,
)
from .exploring import Explorer
from .journal import Entry

_ATTEMPTS = 3


@dataclass
class Decision:
    # None to keep the script's own settings.
    winner: Finalist | None = None
    # Beside a lossy winner.
    exact: Finalist | None = None
    baseline_ms: float | None = None
    notes: list[str] = field(default_factory=list)


def decide(explorer: Explorer, folder: Path) -> Decision:
    confirmer = Confirmer(
        explorer.bench,
        explorer.space,
        explorer.history,
        explorer.options,
        folder,
        explorer.limit,
        explorer.has_time,
    )
    confirmer.rank()
    for _ in range(_ATTEMPTS):
        sources: list[tuple[Entry, Finalist]] = []
        trying: Entry | None = None
        try:
            for lossy in (True, False):
                if sources and not _is_lossy(sources[0][1]):
                    break
                if trying := _contender(explorer, lossy):
                    sources.append((trying, _finalist(explorer, confirmer, trying)))
            finalists = [finalist for _, finalist in sources]
            if finalists:
                confirmer.confirm(finalists)
        except Unusable as error:
            if not error.config:
                raise AutotuneError(f"the script does not always run: {error}") from None
            entry = next((e for e, f in sources if f.config == error.config), trying)
            assert entry is not None
            entry.trial.state, entry.trial.reason = "failed", str(error)
        else:
            decision = _choose(finalists, confirmer, must_change=_baseline_is_out(explorer))
            if decision.winner:
                confirmer.weigh(decision.winner, finalists)
            return decision
    return Decision(notes=["The fastest configs failed when they were run again."])


def _baseline_is_out(explorer: Explorer) -> bool:
    return explorer.history.entries[0].trial.state != "complete"


def _contender(explorer: Explorer, lossy: bool) -> Entry | None:
    """The fastest trial that passes verification, if it is worth measuring again."""
    own_ms = explorer.history.entries[0].trial.step_ms or 0
    best = explorer.history.best(lossy)
    for entry in explorer.history.ranked(lossy):
        # So small a lead is luck, or comes from a change that would be taken out again.
        if best and entry is not best and _is_near(entry, best):
            continue
        if not _baseline_is_out(explorer) and EARNS_ITS_PLACE * (entry.trial.step_ms or 0) > own_ms:
            return None
        if entry.verification or explorer.verify(entry):
            return entry
        explorer.space.declined += entry.declined
    return None


def _is_near(entry: Entry, best: Entry) -> bool:
    margin = margin_over(best.trial.config, entry.trial.config)
    return margin * (entry.trial.step_ms or 0) >= (best.trial.step_ms or 0)


def _finalist(explorer: Explorer, confirmer: Confirmer, entry: Entry) -> Finalist:
    exact = explorer.history.best(lossy=False)
    trimmed = confirmer.trim(entry.trial.config, exact.trial.config if exact else None)
    if explorer.prover.check(trimmed.config).passed:
        return trimmed
    return Finalist(entry.trial.config, entry.trial.peak_bytes)


def _choose(finalists: list[Finalist], confirmer: Confirmer, must_change: bool) -> Decision:
    decision = Decision(baseline_ms=confirmer.baseline_ms, notes=confirmer.notes)
    winners = [finalist for finalist in finalists if must_change or wins(finalist)]
    exact = next((finalist for finalist in winners if not _is_lossy(finalist)), None)
    lossy = next(filter(_is_lossy, winners), None)
    if lossy and exact and EARNS_ITS_LOSS * (lossy.step_ms or 0) > (exact.step_ms or 0):
        lossy = None
    elif lossy and lossy.ratio and not must_change and lossy.ratio.estimate < EARNS_ITS_LOSS:
        decision.notes.append(
            f"{format_config(lossy.config)} is {format_speedup(lossy.ratio.estimate)} faster, "
            "which is too little for less precise arithmetic."
        )
        lossy = None
    decision.winner, decision.exact = lossy or exact, exact if lossy else None
    for finalist in finalists:
        if finalist.ratio and finalist not in winners:
            low, high = map(format_speedup, (finalist.ratio.low, finalist.ratio.high))
            decision.notes.append(
                f"Fresh runs did not confirm a gain from {format_config(finalist.config)}: "
                f"its speed-up lies between {low} and {high}."
            )
    return decision


def _is_lossy(finalist: Finalist) -> bool:
    return knobs.effect_of(finalist.config) == "lossy"
