"""Chooses what to recommend: only what is verified, and confirmed by fresh blocks."""

from dataclasses import dataclass, field

from ..reports.units import format_config, format_speedup
from .blocks import Unusable
from .confirming import Confirmer
from .consent import Tier
from .exploring import Explorer
from .finalist import Finalist
from .journal import Entry
from .space import MIN_GAIN, choice_of, ruled_out_values
from .trial_runner import Config
from .trimming import Trimmer

_ATTEMPTS = 4
# Nobody has asked for an offer, and it costs a launch.
_MIN_OFFERED_GAIN = 1.05


@dataclass
class Decision:
    """It holds only what has been verified, and so may be written at any time."""

    winners: dict[Tier, Finalist] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    # False if it was stopped, or has left something out for lack of time.
    complete: bool = False

    @property
    def winner(self) -> Finalist | None:
        """None to keep the script's own settings."""
        return self.winners.get(Tier.RECOMMENDED) or self.winners.get(Tier.LOSSLESS)

    @property
    def exact(self) -> Finalist | None:
        """Beside a lossy winner."""
        return self.winners.get(Tier.LOSSLESS) if Tier.RECOMMENDED in self.winners else None

    @property
    def offered(self) -> Finalist | None:
        """Faster than the winner, and in need of the user's consent."""
        return self.winners.get(Tier.OFFERED)


class Decider:
    def __init__(self, explorer: Explorer) -> None:
        self._explorer, self._history, self._space = explorer, explorer.history, explorer.space
        self._trimmer, self._confirmer = Trimmer(explorer), Confirmer(explorer)
        self._finalists: list[Finalist] = []
        # Those that have been verified and confirmed, or passed over for good.
        self._closed: list[Finalist] = []
        self.decision = Decision(notes=self._confirmer.notes)

    def decide(self) -> None:
        """Again from the trials on, whenever a finalist falls."""
        for _ in range(_ATTEMPTS):
            self._explore()
            self._settle({})
            for best in self._history.bests():
                self._settle(self._space.fixed_part(best.trial.config))
            self._look_again()
            if self._choose():
                break
        else:
            self.decision.notes.append("The fastest configs failed when they were checked again.")
        self.decision.complete = not self._explorer.budget.ran_out

    def _explore(self) -> None:
        for fixed in self._explorer.explore():
            self._settle(fixed)
        if self._has_nothing():
            self._explorer.blocks.crashes.check_trials()
        if self._explorer.excuse_trials():
            self._explore()

    def _settle(self, fixed: Config) -> None:
        """Trim and confirm each tier's best, where a launch with these keys can run it."""
        while fresh := self._contenders(fixed):
            self._confirm(fresh, fixed)

    def _confirm(self, fresh: list[Finalist], fixed: Config) -> None:
        current = None
        try:
            for index, current in enumerate(fresh):
                self._trim(current, [*self._finalists, *fresh[:index]])
            known = [{}, *(each.config for each in self._finalists)]
            configs = [each.config for each in fresh]
            new = [f for i, f in enumerate(fresh) if f.config not in [*known, *configs[:i]]]
            self._closed += [each for each in fresh if each not in new]
            if new and not fixed and not self._explorer.baseline.environment.config:
                self._confirmer.in_pairs(new)
            self._finalists += fresh
        except Unusable as error:
            failed = next((each for each in fresh if each.config == error.config), current)
            self._explorer.rule_out(error, failed.source if failed else None)

    def _contenders(self, fixed: Config) -> list[Finalist]:
        taken = [each.source.run for each in self._finalists]
        sources = [each.source.trial.config for each in self._finalists]

        def among(config: Config) -> bool:
            # Whatever needs a launch must beat the best that needs none.
            runs = bool(fixed) or self._space.is_live(config)
            return runs and (config in sources or self._explorer.has_time_to_compile(config))

        fresh = [
            Finalist(best, best.trial.config, best.trial.peak_bytes)
            for best in self._history.bests(among)
            if best.trial.config and best.run not in taken
            if self._space.fixed_part(best.trial.config) == fixed
        ]
        forecast, budget = self._explorer.forecast, self._explorer.budget
        if len(self._finalists) + len(fresh) > 1 and not budget.allows(forecast.closing_s()):
            # One that is verified is worth more than two that are not.
            taken_up = [each for each in fresh if self._tier(each) < Tier.OFFERED]
            return [] if self._finalists else taken_up[-1:] or fresh[:1]
        return fresh

    def _look_again(self) -> None:
        """If there is nothing to verify: at what an earlier run chose, and then at runners-up."""
        if self._has_nothing():
            self._confirm(self._earlier_winners(), {})
        if not self._has_nothing() or any(each.runner_up for each in self._finalists):
            return
        runners_up = self._confirmer.runners_up(self._finalists)
        self._confirm(runners_up, {})
        for each in runners_up:
            if each.wins and each.ratio:
                # Its trial's figure was the unlucky one.
                own_ms = self._history.entries[0].trial.step_ms or 0
                each.source.retime(own_ms / each.ratio.estimate)
                self._explorer.amend(each.source)
            else:
                self._closed.append(each)
        # One that fails ends the rounds of all, and a winner among them starts again.
        self._settle({})

    def _has_nothing(self) -> bool:
        return all(each.ratio and not each.wins for each in self._finalists)

    def _earlier_winners(self) -> list[Finalist]:
        """A lucky trial may stand above them in the journal."""
        taken = [each.config for each in self._finalists]
        return [
            Finalist(entry, entry.trial.config, entry.trial.peak_bytes)
            for entry in self._history.ranked()
            if entry.verification and entry.trial.config not in taken
            if self._space.is_live(entry.trial.config)
        ]

    def _trim(self, finalist: Finalist, earlier: list[Finalist]) -> None:
        """It builds on the tier below. An offer is weighed only by what it adds to that."""
        tier = self._tier(finalist)
        below = [each for each in earlier if self._tier(each) < tier]
        settled: Config = {}
        if below:
            settled, choice = below[-1].config, choice_of(finalist.config)
            for name, value in choice_of(below[-1].source.trial.config).items():
                if name not in choice_of(settled) and choice.get(name) == value:
                    self._trimmer.drop(finalist, name)
            self._trimmer.rebase(finalist, settled)
        self._trimmer.trim(finalist, settled if tier is Tier.OFFERED else {})

    def _choose(self) -> bool:
        """False if a finalist has fallen, so that another trial may take its place."""
        for tier in Tier:
            rivals = [each for each in self._finalists if self._tier(each) is tier]
            for finalist in sorted(rivals, key=lambda each: each.source.trial.step_ms or 0):
                if finalist is self.decision.winners.get(tier):
                    break
                if finalist in self._closed or finalist.source.trial.state != "complete":
                    continue
                if self._is_worth_it(finalist):
                    if not self._holds(finalist):
                        return False
                    if self._is_worth_it(finalist) and self._is_measured(finalist):
                        self.decision.winners[tier] = finalist
                        break
                self._closed.append(finalist)
        return True

    def _holds(self, finalist: Finalist) -> bool:
        explorer, tier = self._explorer, self._tier(finalist)
        if failed := explorer.blocks.crashes.inherited(finalist.config):
            explorer.rule_out(Unusable(finalist.config, failed), finalist.source)
            return False
        result = explorer.prover.check(finalist.config, timed=True)
        if not result.passed or self._history.consent.ruled_out(finalist.config):
            self._reject(finalist.source, finalist.config)
            return False
        if entry := self._history.find(finalist.config):
            entry.verification = result
            explorer.amend(entry)
        # Verification may have shown that it needs consent.
        if self._tier(finalist) is not tier:
            return False
        try:
            if finalist.ratio and self._space.is_live(finalist.config):
                self._confirmer.check_cold(finalist, self._others(finalist))
            else:
                self._confirmer.across_launches(finalist, self._others(finalist))
        except Unusable as error:
            explorer.rule_out(error, finalist.source)
            return False
        return True

    def _reject(self, source: Entry, config: Config) -> None:
        """With it goes every trial that holds the value to blame."""
        result = self._explorer.prover.check(config)
        ruled_out = ruled_out_values(config, self._history.consent)
        source.trial.state, source.trial.detail = "rejected", result.detail
        source.trial.reason = ruled_out[0].reason if result.passed else result.verdict
        source.declined = ruled_out or self._explorer.prover.blame(config)
        self._explorer.amend(source)
        for entry in self._history.ranked():
            held = {**entry.trial.config, **choice_of(entry.trial.config)}
            for each in source.declined:
                if held.get(each.key) == each.value:
                    entry.trial.state, entry.trial.reason = "rejected", each.reason
                    self._explorer.amend(entry)

    def _is_measured(self, finalist: Finalist) -> bool:
        return bool(finalist.step_ms and (finalist.ratio or self._history.must_change))

    def _is_worth_it(self, finalist: Finalist) -> bool:
        """By its speed-up or, until it has one, by its trial."""
        tier, ratio, config = self._tier(finalist), finalist.ratio, format_config(finalist.config)
        below = [each for other, each in self.decision.winners.items() if other < tier]
        lower = max(below, key=self._tier, default=None)
        if ratio and not (finalist.wins or self._history.must_change):
            rival = f", and fewer changes give {format_speedup(finalist.to_beat)}"
            self.decision.notes.append(
                f"Fresh blocks did not confirm a gain from {config}: its speed-up lies between "
                f"{format_speedup(ratio.low)} and {format_speedup(ratio.high)}"
                f"{rival if finalist.to_beat > 1 else ''}."
            )
            return False
        margin = _MIN_OFFERED_GAIN if tier is Tier.OFFERED else MIN_GAIN
        if lower and ratio and lower.ratio:
            lead = ratio.estimate / lower.ratio.estimate
            evidence = self._explorer.pairing.evidence
            # An offer's gain is all that speaks for it, so the whole step must show that.
            timed = evidence.of_whole_steps if tier is Tier.OFFERED else evidence.earlier
            known = timed(lower.config, finalist.config)
            margin = margin if tier is Tier.OFFERED else known.margin
            return lead > 1 and (known.typical if known.ratios else lead) >= margin
        if lower:
            own_ms, lower_ms = (each.source.trial.step_ms or 0 for each in (finalist, lower))
            return margin * own_ms <= lower_ms
        small = ratio and ratio.estimate < margin and not self._history.must_change
        if ratio and small:
            self.decision.notes.append(
                f"{config} is {format_speedup(ratio.estimate)} faster, "
                "which is too little for a change that needs consent."
            )
            return False
        return True

    def _others(self, finalist: Finalist) -> list[Finalist]:
        standing = (each for each in self._finalists if each.source.trial.state == "complete")
        return [each for each in standing if each is not finalist]

    def _tier(self, finalist: Finalist) -> Tier:
        return self._history.consent.tier(finalist.config)
