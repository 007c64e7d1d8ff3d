"""Chooses what to recommend: only what is verified, and confirmed by fresh runs."""

from dataclasses import dataclass, field
from pathlib import Path

from ..errors import AutotuneError
from ..reports.units import format_config, format_speedup
from .confirming import (
    MIN_GAIN,
    MIN_LOSSY_GAIN,
    Confirmer,
    Finalist,
    Unusable,
    margin_over,
    wins,
)
from .consent import Tier
from .exploring import Explorer
from .journal import Entry

_ATTEMPTS = 3


@dataclass
class Decision:
    # None to keep the script's own settings.
    winner: Finalist | None = None
    # Beside a lossy winner.
    exact: Finalist | None = None
    # Faster than the winner, and in need of the user's consent.
    offered: Finalist | None = None
    baseline_ms: float | None = None
    notes: list[str] = field(default_factory=list)


def decide(explorer: Explorer, folder: Path) -> Decision:
    confirmer = Confirmer(
        explorer.runner,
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
            for tier in reversed(Tier):
                if sources and explorer.history.consent.tier(sources[-1][1].config) <= tier:
                    continue
                if trying := _contender(explorer, tier):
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
            decision = _choose(explorer, finalists, confirmer)
            for chosen in filter(None, (decision.winner, decision.offered)):
                confirmer.weigh(chosen, finalists)
            return decision
    return Decision(notes=["The fastest configs failed when they were run again."])


def _baseline_is_out(explorer: Explorer) -> bool:
    return explorer.history.entries[0].trial.state != "complete"


def _contender(explorer: Explorer, tier: Tier) -> Entry | None:
    """The fastest trial that passes verification, if it is worth measuring again."""
    own_ms = explorer.history.entries[0].trial.step_ms or 0
    best = explorer.history.best(tier)
    for entry in explorer.history.ranked(tier):
        # So small a lead is luck, or comes from a change that would be taken out again.
        if best and entry is not best and _is_near(entry, best):
            continue
        if not _baseline_is_out(explorer) and MIN_GAIN * (entry.trial.step_ms or 0) > own_ms:
            return None
        if not (entry.verification or explorer.verify(entry)):
            explorer.space.declined += entry.declined
        # Verification may have shown that it needs consent.
        elif explorer.history.consent.tier(entry.trial.config) <= tier:
            return entry
    return None


def _is_near(entry: Entry, best: Entry) -> bool:
    margin = margin_over(best.trial.config, entry.trial.config)
    return margin * (entry.trial.step_ms or 0) >= (best.trial.step_ms or 0)


def _finalist(explorer: Explorer, confirmer: Confirmer, entry: Entry) -> Finalist:
    below = max(explorer.history.consent.tier(entry.trial.config) - 1, Tier.LOSSLESS)
    rival = explorer.history.best(Tier(below))
    trimmed = confirmer.trim(entry.trial.config, rival.trial.config if rival else None)
    if explorer.prover.check(trimmed.config).passed:
        return trimmed
    return Finalist(entry.trial.config, entry.trial.peak_bytes)


def _choose(explorer: Explorer, finalists: list[Finalist], confirmer: Confirmer) -> Decision:
    decision = Decision(baseline_ms=confirmer.baseline_ms, notes=confirmer.notes)
    must_change, tier_of = _baseline_is_out(explorer), explorer.history.consent.tier
    winners: dict[Tier, Finalist] = {}
    for finalist in sorted(finalists, key=lambda each: tier_of(each.config)):
        tier, ratio, config = tier_of(finalist.config), finalist.ratio, finalist.config
        if not (must_change or wins(finalist)):
            if ratio:
                decision.notes.append(
                    f"Fresh runs did not confirm a gain from {format_config(config)}: its speed-up "
                    f"lies between {format_speedup(ratio.low)} and {format_speedup(ratio.high)}."
                )
        elif winners:
            if MIN_LOSSY_GAIN * (finalist.step_ms or 0) <= (winners[max(winners)].step_ms or 0):
                winners[tier] = finalist
        elif tier > Tier.LOSSLESS and ratio and not must_change and ratio.estimate < MIN_LOSSY_GAIN:
            decision.notes.append(
                f"{format_config(config)} is {format_speedup(ratio.estimate)} faster, "
                "which is too little for a change that needs consent."
            )
        else:
            winners[tier] = finalist
    decision.offered = winners.get(Tier.OFFERED)
    decision.winner = winners.get(Tier.RECOMMENDED) or winners.get(Tier.LOSSLESS)
    decision.exact = winners.get(Tier.LOSSLESS) if Tier.RECOMMENDED in winners else None
    return decision
